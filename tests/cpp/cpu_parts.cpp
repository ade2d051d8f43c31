// Promises of the CPU code's parts that no result of a pass would show.
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <random>
#include <vector>

#include "cpu/driver/tasks.h"
#include "cpu/runtime/pages.h"

namespace {

using namespace tileconv;
using namespace tileconv::cpu;

void require(bool holds, const char* promise, Index seed = 0) {
  if (holds) return;
  std::printf("FAILED with seed %ld: %s\n", static_cast<long>(seed), promise);
  std::exit(1);
}

GridRequest random_request(Index seed) {
  std::mt19937_64 random(seed);
  const auto up_to = [&random](Index most) { return 1 + static_cast<Index>(random() % most); };
  const Index halo = up_to(3) - 1;
  return {.extents = {up_to(20), up_to(up_to(4)), up_to(up_to(30)), up_to(up_to(70))},
          .staged =
              [halo](const Coordinates& size) {
                return Coordinates{size[0], size[1], size[2] + halo, size[3] + halo};
              },
          .staged_cost = 1,
          .own_cost = 1,
          .budget = static_cast<double>(up_to(up_to(8000))),
          .wanted_boxes = up_to(up_to(4)),
          .planar = up_to(2) == 1,
          .width_unit = up_to(3) == 1 ? 8 : 1,
          .least_cell = up_to(24)};
}

// For each position, the box that holds it.
std::vector<Index> owners_of(const Grid& grid, const GridRequest& request, Index seed) {
  const Coordinates& all = request.extents;
  const Coordinates stride{all[1] * all[2] * all[3], all[2] * all[3], all[3], 1};
  std::vector<Index> owners(volume(all), -1);
  for (Index number = 0; number < grid.count(); ++number) {
    const Box box = grid[number];
    require(volume(box.size) > 0, "no box is empty", seed);
    require(part_of(box, {.size = all}).size == box.size, "boxes lie within the extents", seed);
    require(part_of({.size = box.size}, {.size = grid.largest()}).size == box.size,
            "no box outgrows the largest", seed);
    require(box.origin[kWidth] % request.width_unit == 0, "boxes begin at whole units", seed);
    for_each_position(box.size, [&](const Coordinates& at) {
      Index& owner = owners[dot(box.origin, stride) + dot(at, stride)];
      require(owner < 0, "boxes don't overlap", seed);
      owner = number;
    });
  }
  require(std::ranges::min(owners) >= 0, "boxes cover all positions", seed);
  return owners;
}

// The cells are the boxes of the finest grid.
void check_cells() {
  constexpr Index kSeeds = 1500;
  Index divided = 0, with_several_large_images = 0;
  for (Index seed = 0; seed < kSeeds; ++seed) {
    const GridRequest request = random_request(seed);
    std::vector<Grid> grids{Grid(request)};
    while (grids.back().divisible()) {
      grids.push_back(grids.back());
      grids.back().divide();
    }
    const Grid cells = grids.back();
    const Coordinates planned = grids[0].largest();
    divided += cells.count() > grids[0].count() ? 1 : 0;
    if (volume(request.extents) / request.extents[0] >= request.least_cell) {
      require(cells.largest()[0] == 1, "on a large map, no cell spans images", seed);
      with_several_large_images += planned[0] > 1 ? 1 : 0;
    }
    for (const Index threads : {2, 3, 7, 64}) {
      grids.push_back(Tasks{grids[0], Split(1, 1), Split(40, 16)}.shared_out(threads).grid);
    }
    const std::vector<Index> cell_of = owners_of(cells, request, seed);
    for (const Grid& grid : grids) {
      require(part_of({.size = grid.largest()}, {.size = planned}).size == grid.largest(),
              "boxes fit the planned tile", seed);
      const std::vector<Index> box_of = owners_of(grid, request, seed);
      std::vector<Index> box_of_cell(cells.count(), -1);
      for (std::size_t position = 0; position < box_of.size(); ++position) {
        Index& box = box_of_cell[cell_of[position]];
        require(box < 0 || box == box_of[position], "boxes are made of whole cells", seed);
        box = box_of[position];
      }
    }
  }
  require(std::min(divided, with_several_large_images) > kSeeds / 10, "the requests vary enough");
  std::printf("The cells of %ld grids are in order.\n", static_cast<long>(kSeeds));
}

Index count_mappings() {
  std::ifstream lines("/proc/self/maps");
  return std::count(std::istreambuf_iterator(lines), {}, '\n');
}

// Results that alternate with other memory. None of it is touched, so it takes only addresses.
void check_mappings() {
  constexpr std::size_t kResults = 20'000, kResultBytes = 2 * kHugePage;
  constexpr std::size_t kPitch = kResultBytes + kHugePage, kBytes = (kResults + 1) * kPitch;
  void* memory = mmap(nullptr, kBytes, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0);
  require(memory != MAP_FAILED, "there are addresses for the results");
  const Index before = count_mappings();
  for (std::size_t i = 0; i < kResults; ++i) {
    advise_huge_pages(static_cast<std::byte*>(memory) + kHugePage + i * kPitch, kResultBytes);
  }
  const Index added = count_mappings() - before;
  munmap(memory, kBytes);
  constexpr Index kLimitOfLinux = 65'530;
  require(added < kLimitOfLinux / 5, "advice adds a bounded number of mappings");
  std::printf("%zu results added %ld mappings.\n", kResults, static_cast<long>(added));
}

}  // namespace

int main() {
  check_cells();
  check_mappings();
}
