// Loads a frozen TorchScript model without Python, and classifies some images with it.
#include <torch/script.h>

#include <chrono>
#include <exception>
#include <iostream>

namespace {

constexpr int kImages = 20;

void serve(torch::jit::Module& model) {
  torch::manual_seed(0);
  const c10::InferenceMode inference;
  for (int request = 0; request < kImages; ++request) {
    const torch::Tensor image = torch::randn({1, 3, 224, 224});
    const auto start = std::chrono::steady_clock::now();
    const torch::Tensor scores = model.forward({image}).toTensor();
    const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;
    std::cout << "class " << scores.argmax().item<std::int64_t>() << " score "
              << scores.max().item<double>() << " in " << time.count() << " ms\n";
  }
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) {
    std::cerr << "usage: serve FROZEN.pt\n";
    return 2;
  }
  torch::jit::Module model = torch::jit::load(argv[1]);
  serve(model);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
