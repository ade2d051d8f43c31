// Promises of the CPU code's parts that no result of a pass would show.
#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <functional>
#include <iterator>
#include <random>
#include <vector>

#include "cpu/driver/tasks.h"
#include "cpu/kernels/isa.h"
#include "cpu/plan/planner.h"
#include "cpu/runtime/pages.h"

// As the library compiles them, so these share its tile registers.
#define TILECONV_TARGET stand_ins
#define TILECONV_VECTOR_BYTES 64
#define TILECONV_VECTOR_REGISTERS 32
#include "cpu/kernels/simd/units/instructions.h"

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

Job layer(DType dtype, Index groups) {
  constexpr Index kChannels = 256, kPositions = 1000;
  const Index each = kChannels / groups;
  Problem p{.dtype = dtype,
            .groups = groups,
            .in_channels = each,
            .out_channels = each,
            .x = {0, 1, {0, 0, kChannels}},
            .w = {each * each, each, 1},
            .y = {0, 1, {0, 0, kChannels}}};
  p.axes[2] = {.input = kPositions, .output = kPositions};
  return {kernels_for("", dtype), p, Pass::forward};
}

void check_choice_of_unit() {
  static int requests = 0, products = 0;
  static const UnitKernels &amx = unit_for("amx_stand_in")->kernels,
                           &dots = unit_for("avx512_bf16_stand_in")->kernels;
  const auto grant = [] { return ++requests > 0; };
  const auto refuse = [] { return ++requests < 0; };
  const Job dense = layer(DType::bfloat16, 1);
  const auto chosen = [](const Job& job, const Unit& unit) {
    return rank_methods(job, {}, &unit).front().estimate.unit;
  };
  UnitKernels counted = amx, wrong = amx;
  counted.multiply = [](const PairProduct& product) {
    ++products;
    amx.multiply(product);
  };
  wrong.multiply = [](const PairProduct& product) {  // In the last bit of the last result.
    amx.multiply(product);
    const Index last = product.rows[product.row_count - 1].out + product.columns - 1;
    static_cast<std::uint16_t*>(product.c)[last] ^= 1;
  };

  const Unit next(dots), refused(counted, refuse, &next), granted(counted, grant, &next);
  require(chosen(layer(DType::bfloat16, 256), granted) == nullptr && requests == 0,
          "nothing is asked for a layer that has no use for the unit");
  require(chosen(dense, refused) == &dots && chosen(dense, refused) == &dots,
          "a unit that is refused gives way to the next");
  require(requests == 1 && products == 0, "it is asked for once, and never runs");
  require(chosen(dense, granted) == &counted && chosen(dense, granted) == &counted,
          "a unit that is granted and exact is used");
  require(requests == 2 && products == 1, "it is asked for and checked once");
  require(chosen(dense, Unit(wrong, grant, &next)) == &dots, "a wrong unit gives way to the next");
  require(chosen(dense, Unit(wrong)) == nullptr, "the last unit gives way to float32");
  for (const DType dtype : {DType::float32, DType::float64, DType::float16}) {
    for (const Candidate& candidate : rank_methods(layer(dtype, 1), {.isa = "amx_stand_in"})) {
      require(candidate.estimate.unit == nullptr, "the units are for bfloat16 alone");
    }
  }
  for (const std::string& isa : available_isas()) {
    const Unit* unit = unit_for(isa);
    require((unit != nullptr) == (isa == "amx" || isa == "avx512_bf16"),
            "just two sets have units");
    for (; unit != nullptr; unit = unit->next) {
      require(&unit->kernels != &amx && &unit->kernels != &dots, "a stand-in must be named");
    }
  }
  std::puts("A bfloat16 unit is used only if it is granted and exact.");
}

// Planning runs no kernel, so any host can plan for vectors as wide as AVX-512's.
void check_units_against_winograd() {
  Kernels wide = kernels_for("", DType::float32);
  wide.lanes = kSumLanes;
  wide.tile_rows = 6;
  wide.tile_columns = 4;
  constexpr Index kChannels = 128, kLength = 28;
  const Axis axis{.input = kLength, .output = kLength, .kernel = 3, .pad = 1};
  const ActivationStrides strides{
      kChannels * kLength * kLength, 1, {0, kChannels * kLength, kChannels}};
  const Problem dense{.dtype = DType::bfloat16,
                      .batch = 16,
                      .in_channels = kChannels,
                      .out_channels = kChannels,
                      .axes = {Axis{}, axis, axis},
                      .x = strides,
                      .w = {0, 9 * kChannels, 1, {0, 3 * kChannels, kChannels}},
                      .y = strides};
  for (const Pass pass : {Pass::forward, Pass::input_gradient, Pass::weight_gradient}) {
    const auto best = [&](const char* isa, Algorithm algorithm) {
      return rank_methods({wide, dense, pass}, {.algorithm = algorithm, .isa = isa}).front();
    };
    require(best("amx_stand_in", Algorithm::automatic).estimate.unit != nullptr,
            "AMX beats Winograd's method");
    require(best("avx512_bf16_stand_in", Algorithm::automatic).method->family == Family::winograd,
            "Winograd's method beats AVX512-BF16");
    require(best("avx512_bf16_stand_in", Algorithm::direct).estimate.unit != nullptr,
            "AVX512-BF16 beats the direct method in float32");
  }
}

// The differential test counts on these to catch what the CPU would.
void check_stand_ins() {
  using namespace stand_ins;
  const auto faults = [](const std::function<void(TileShapes&)>& change) {
    TileShapes shapes{.palette = 1, .row_bytes = {64, 8, 64}, .rows = {3, 3, 2}};
    change(shapes);
    const Words zeros[16] = {};
    try {
      ldtilecfg(shapes);
      tileloadd<1>(zeros, sizeof(Words));
      tdpbf16ps<0, 1, 2>();
    } catch (const std::runtime_error&) {
      return true;
    }
    return false;
  };
  require(!faults([](TileShapes&) {}), "tiles that match are multiplied");
  const std::function<void(TileShapes&)> mistakes[] = {
      [](TileShapes& s) { s.palette = 0; },
      [](TileShapes& s) { s.palette = 2; },
      [](TileShapes& s) { s.reserved[13] = 1; },
      [](TileShapes& s) { s.start_row = 3; },
      [](TileShapes& s) { s.rows[0] = s.rows[1] = 17; },
      [](TileShapes& s) { s.row_bytes[0] = s.row_bytes[2] = 68; },
      [](TileShapes& s) { s.row_bytes[0] = s.row_bytes[2] = 62; },
      [](TileShapes& s) { s.row_bytes[3] = 64; },
      [](TileShapes& s) { s.row_bytes[8] = s.rows[8] = 4; },
      [](TileShapes& s) { s.rows[0] = 2; },
      [](TileShapes& s) { s.rows[2] = 3; },
      [](TileShapes& s) { s.row_bytes[2] = 32; }};
  for (const auto& mistake : mistakes) {
    require(faults(mistake), "a wrong configuration faults", &mistake - mistakes);
  }
  require(Unit(unit_for("amx_stand_in")->kernels).usable() && tile_registers.shapes.palette == 0,
          "a product releases the tiles");

  const auto dot = [](float sum, std::uint32_t a, std::uint32_t b) {
    return vdpbf16ps(splat(sum), Words{} + a, Words{} + b)[0];
  };
  require(dot(1, 0x4040'4000, 0x40a0'4080) == 1 + 3 * 5 + 2 * 4, "both terms of a pair count");
  require(dot(-0x1p24F, 0x4580'3e80, 0x4580'3f80) == 0.25F, "the second term is added first");
  require(dot(0, 0x007f, 0x7e00) == 0 && dot(0, 0x0080, 0x3f00) == 0, "subnormals are zeros");
  const auto round = [](std::uint32_t value) {
    return vcvtne2ps2bf16(Floats{}, from_bits(Words{} + value))[0];
  };
  require(round(0x3f80'8000) == 0x3f80 && round(0x3f81'8000) == 0x3f82, "ties go to even");
  require(round(0x7f80'0001) == 0x7fc0 && round(0x807f'ffff) == 0x8000,
          "NaN stays, and zero's sign");
  std::puts("The stand-ins fault and round as the manual says.");
}

// A term too many is a zero, and shows only in the order of the others. So the sums must have the
// very bits that the contract's order gives.
template <class T>
void check_sparse_product(const Kernels& kernels, Zeros zeros, Index columns, Index step_count) {
  const Index lanes = kernels.lanes, row_count = 2 * lanes, width = columns * lanes;
  const bool in_rows = zeros == Zeros::along_rows;
  std::mt19937_64 random(columns);
  const auto draw = [&](Index count, bool sparse) {
    std::vector<T> values(count);
    for (T& value : values) value = sparse && random() % 2 == 0 ? 0 : std::sin(T(random() % 9973));
    return values;
  };
  const std::vector<T> a = draw(row_count * step_count, true), b = draw(step_count * width, false);
  std::vector<T> c(row_count * width);
  std::vector<Line> rows, lines;
  std::vector<Step> steps;
  for (Index r = 0; r < row_count; ++r) rows.push_back({in_rows ? r : r * step_count, r * width});
  for (Index j = 0; j < columns; ++j) lines.push_back({j * lanes, j * lanes});
  for (Index s = 0; s < step_count; ++s) steps.push_back({in_rows ? s * row_count : s, s * width});
  kernels.multiply({.a = a.data(),
                    .b = b.data(),
                    .c = c.data(),
                    .rows = rows.data(),
                    .row_count = row_count,
                    .columns = lines.data(),
                    .column_count = columns,
                    .steps = steps.data(),
                    .step_count = step_count,
                    .zeros = zeros});
  for (Index i = 0; i < std::ssize(c); ++i) {
    const Index r = i / width;
    T sum = 0;
    for (const bool shared : {true, false}) {
      for (const Step step : steps) {
        if (shared == (in_rows && a[rows[r ^ 1].in + step.a] != 0))
          sum = std::fma(a[rows[r].in + step.a], b[step.b + i % width], sum);
      }
    }
    require(c[i] == sum, "a product that skips zeros sums in order", i);
  }
}

void check_skipped_zeros() {
  for (const std::string& isa : available_isas()) {
    for (const DType dtype : {DType::float32, DType::float64}) {
      const Kernels& kernels = kernels_for(isa, dtype);
      const auto check =
          dtype == DType::float32 ? check_sparse_product<float> : check_sparse_product<double>;
      for (Index columns = 1; columns <= kernels.sparse_columns; ++columns) {
        for (Index steps = 1; steps <= kSparseSteps; ++steps) {
          check(kernels, Zeros::along_rows, columns, steps);
          if (steps % kernels.lanes == 0) check(kernels, Zeros::along_steps, columns, steps);
        }
      }
    }
  }
  std::puts("Products that skip zeros keep their order.");
}

}  // namespace

int main() {
  check_skipped_zeros();
  check_choice_of_unit();
  check_units_against_winograd();
  check_stand_ins();
  check_cells();
  check_mappings();
}
