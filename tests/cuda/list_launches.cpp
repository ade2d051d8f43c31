// Prints the launches of one pass of a layer as lines of JSON, for benchmarks/gpu_counts.py. It
// needs no GPU.
#include <cstdio>
#include <string>
#include <vector>

#include "trial.h"

namespace {

void print(const tileconv::cuda::Launch& launch) {
  std::printf(R"({"kernel": "%s", "first_block": %ld, "blocks": %ld, "threads": %d, )"
              R"("shared_bytes": %d, "arguments": ")",
              launch.kernel, launch.first_block, launch.blocks, launch.threads,
              launch.shared_bytes);
  for (const std::byte byte : launch.arguments) std::printf("%02x", static_cast<unsigned>(byte));
  std::puts("\"}");
}

}  // namespace

int main(int argc, char** argv) {
  using namespace tileconv;
  if (argc != 15) {
    std::fputs(
        "usage: list_launches PASS GENERAL DTYPE CHANNELS_LAST BATCH GROUPS IN OUT HEIGHT WIDTH "
        "KERNEL_HEIGHT KERNEL_WIDTH STRIDE PAD, all as numbers\n",
        stderr);
    return 2;
  }
  std::vector<Index> n;
  for (int i = 1; i < argc; ++i) n.push_back(std::stoll(argv[i]));
  const test::Layer layer{static_cast<DType>(n[2]), n[3] != 0,         n[4],  n[5], n[6], n[7],
                          {1, n[8], n[9]},          {1, n[10], n[11]}, n[12], 1,    n[13]};
  const test::Trial trial{
      layer.problem(), static_cast<Pass>(n[0]), {.architecture = 90, .general_only = n[1] != 0}};
  test::for_each_launch(trial, print);
}
