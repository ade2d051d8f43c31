// Drives every kind of stream over odd sizes, extreme values and interruptions, for the sanitizers.
// The distributions are tested from Python.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <limits>
#include <random>
#include <thread>
#include <vector>

#include "sampler/alias_stream.h"
#include "sampler/class_stream.h"
#include "sampler/permutation.h"
#include "sampler/race_stream.h"
#include "sampler/repeat_stream.h"

namespace tileconv::sampler {
namespace {

using Engine = std::mt19937_64;
constexpr Index kLastEpoch = std::numeric_limits<Index>::max();

void require(bool holds, const char* claim) {
  if (holds) return;
  std::fprintf(stderr, "It is not so that %s\n", claim);
  std::abort();
}

Index pick(Engine& engine, Index low, Index high) {
  return low + static_cast<Index>(engine() % static_cast<Bits>(high - low + 1));
}

std::vector<Index> draw(const Stream& stream, const Positions& positions, Index count) {
  Interrupt never;
  std::vector<Index> items(count);
  stream.draw(positions, items, never);
  return items;
}

// Zeros, ties and values over `exponent_range` powers of two, with at least one positive.
std::vector<double> random_weights(Engine& engine, Index count, Index exponent_range) {
  std::vector<double> weights(count);
  for (double& weight : weights) {
    const auto exponent = static_cast<int>(pick(engine, -exponent_range, exponent_range));
    weight = std::ldexp(static_cast<double>(pick(engine, 0, 3)) / 3, exponent);
  }
  weights[pick(engine, 0, count - 1)] = 1;
  return weights;
}

// Reads an epoch's end as a whole and as one rank, and wants items of positive weight alone.
void check_stream(const Stream& stream, const std::vector<double>& weights, Engine& engine) {
  const Index count = std::min<Index>(stream.epoch_size(), 20'000);
  const Index epoch = pick(engine, 0, 1) == 0 ? pick(engine, 0, 9) : kLastEpoch - 1;
  Positions positions{engine(), epoch, stream.epoch_size() - count, 1, pick(engine, 0, 1) == 0};
  const std::vector<Index> whole = draw(stream, positions, count + 1);
  for (const Index item : whole) require(weights.at(item) > 0, "drawn items have a weight");

  positions.step = pick(engine, 2, 9);
  const std::vector<Index> part = draw(stream, positions, count / positions.step + 1);
  for (Index i = 0; i < std::ssize(part); ++i) {
    require(part[i] == whole[i * positions.step], "a rank reads the same stream");
  }
}

void check_random_streams(Engine& engine) {
  Interrupt never;
  const Index count = pick(engine, 1, pick(engine, 0, 1) == 0 ? 5 : 600);
  const Index size = pick(engine, 0, 9) == 0 ? kLargestEpochSize : pick(engine, 1, 2000);
  const auto weights = random_weights(engine, count, pick(engine, 0, 1) * 1023);
  const AliasStream alias(weights, size, never);
  check_stream(alias, weights, engine);
  check_stream(AliasStream(alias.buckets(), size, never), weights, engine);

  const Index positive = std::ranges::count_if(weights, [](double w) { return w > 0; });
  check_stream(RaceStream(weights, pick(engine, 1, positive), never), weights, engine);

  const auto factors = random_weights(engine, count, pick(engine, 0, 9) == 0 ? 40 : 2);
  check_stream(RepeatStream(factors, never), factors, engine);

  std::vector<Index> classes(count + pick(engine, 0, 200));
  std::vector<double> share_of_item;
  for (Index item = 0; item < std::ssize(classes); ++item) {
    classes[item] = item < count ? item : pick(engine, 0, count - 1);
    share_of_item.push_back(weights[classes[item]]);
  }
  const ClassStream balanced(classes, weights, size, never);
  require(balanced.classes() == classes, "the classes come back");
  check_stream(balanced, share_of_item, engine);
}

void check_permutations() {
  for (Index size = 1; size < 300; ++size) {
    const Permutation permutation(size, Random(size));
    std::vector<bool> hit(size);
    for (Index element = 0; element < size; ++element) hit.at(permutation(element)) = true;
    require(std::ranges::count(hit, true) == size, "a permutation reaches every element");
  }
}

// Each thread evicts the segment that the other reads.
void check_threads(const Stream& stream) {
  const auto read_again_and_again = [&stream](Index epoch) {
    const auto first = draw(stream, {.epoch = epoch}, 500);
    for (int turn = 0; turn < 50; ++turn) {
      require(draw(stream, {.epoch = epoch}, 500) == first, "threads don't disturb each other");
    }
  };
  std::thread other(read_again_and_again, 1);
  read_again_and_again(2);
  other.join();
}

struct Stopped {};

template <typename Work>
void check_stops(const Work& work) {
  Interrupt stop([] { throw Stopped(); });
  bool stopped = false;
  try {
    work(stop);
  } catch (const Stopped&) {
    stopped = true;
  }
  require(stopped, "long work can be stopped");
}

// The interrupt comes inside a table's construction or a sort, and must leak nothing.
void check_interrupts(Engine& engine) {
  Interrupt never;
  const auto weights = random_weights(engine, 400'000, 2);
  check_stops([&](Interrupt& stop) { const AliasStream stream(weights, 1, stop); });
  check_stops([&](Interrupt& stop) { const RepeatStream stream(weights, stop); });
  const RaceStream race(weights, 100'000, never);
  std::vector<Index> items(3);
  check_stops([&](Interrupt& stop) { race.draw({}, items, stop); });
  require(draw(race, {}, 3) == draw(RaceStream(weights, 3, never), {}, 3), "it goes on after");
}

}  // namespace
}  // namespace tileconv::sampler

int main() {
  using namespace tileconv::sampler;
  Engine engine(1);
  Interrupt never;
  check_permutations();
  for (int trial = 0; trial < 300; ++trial) check_random_streams(engine);
  check_threads(RaceStream(std::vector<double>(1000, 1.0), 500, never));
  check_interrupts(engine);
  std::puts("The sampler streams passed.");
}
