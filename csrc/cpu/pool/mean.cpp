// A task sums a block of neighbouring means. Where those are too few to go round, the length is cut
// into pieces, whose sums are then added in order.
#include "cpu/pool/mean.h"

#include <algorithm>
#include <array>
#include <vector>

#include "cpu/base/address.h"
#include "cpu/base/split.h"
#include "cpu/kernels/pooling.h"
#include "cpu/runtime/threads.h"
#include "cpu/runtime/trace.h"

namespace tileconv::cpu {
namespace {

constexpr Index kMostMeans = 1024;       // Of a block.
constexpr Index kBlockElements = 32768;  // What a block reads, if its means are short enough.
constexpr Index kLeastPiece = 64;

using Sums = std::array<double, kMostMeans>;

class Averaging {
 public:
  Averaging(const Kernels& kernels, const Mean& mean, const void* input, void* output)
      : kernels_(kernels), mean_(mean), input_(input, mean.dtype), output_(output, mean.dtype) {}

  void run(int threads) const {
    const Team team = Team(threads).for_bytes(bytes_);
    const Index blocks = outers_.pieces() * inners_.pieces();
    const Index wanted = wanted_tasks(static_cast<double>(bytes_) / 2);
    const Split pieces(mean_.length, kLeastPiece,
                       round_up(ceil_div(mean_.length, ceil_div(wanted, blocks)), kLeastPiece));
    if (pieces.pieces() == 1) {
      return for_each_task(blocks, team, [&](Index block) {
        Sums sums;  // NOLINT(cppcoreguidelines-pro-type-member-init): `sum` writes those in use.
        sum(block, pieces[0], sums.data());
        finish(means_of(block), sums.data());
      });
    }
    note("mean in pieces");
    const Index means = mean_.outer * mean_.inner;
    std::vector<double> sums(means * pieces.pieces());
    for_each_task(blocks * pieces.pieces(), team, [&](Index task) {
      const Index piece = take_digit(task, pieces.pieces());
      sum(task, pieces[piece], &sums[piece * means + means_of(task).begin]);
    });
    for (Index piece = 1; piece < pieces.pieces(); ++piece) {
      for (Index i = 0; i < means; ++i) sums[i] += sums[piece * means + i];
    }
    for_each_block({0, means}, kMostMeans, [&](Range block) { finish(block, &sums[block.begin]); });
  }

 private:
  // A block has several outers only if it has all inners.
  Range means_of(Index block) const {
    const Range inner = inners_[take_digit(block, inners_.pieces())], outer = outers_[block];
    return {outer.begin * mean_.inner + inner.begin, outer.size * inner.size};
  }

  void sum(Index block, Range piece, double* sums) const {
    const Range inner = inners_[take_digit(block, inners_.pieces())], outer = outers_[block];
    const Index plane = mean_.length * mean_.inner;
    const Address first = input_ + (outer.begin * plane + piece.begin * mean_.inner + inner.begin);
    const auto type = static_cast<int>(mean_.dtype);
    if (mean_.inner == 1) {
      return kernels_.pools->sum_each_row[type]({first.data, outer.size, piece.size, plane}, sums);
    }
    for (Index i = 0; i < outer.size; ++i) {
      kernels_.pools->sum_each_column[type](
          {(first + i * plane).data, piece.size, inner.size, mean_.inner}, sums + i * inner.size);
    }
  }

  template <class T>
  void divide_and_store(Range means, const double* sums) const {
    std::array<T, kMostMeans> values;  // NOLINT(cppcoreguidelines-pro-type-member-init)
    const auto length = static_cast<double>(mean_.length);
    for (Index i = 0; i < means.size; ++i) values[i] = static_cast<T>(sums[i] / length);
    const std::array<CopyAxis, kCopyAxes> axes = {{{}, {}, {}, {means.size, 1, 1}}};
    kernels_.store[static_cast<int>(mean_.dtype)].rows(values.data(), (output_ + means.begin).data,
                                                       axes.data(), {});
  }

  void finish(Range means, const double* sums) const {
    if (mean_.dtype == DType::float64) return divide_and_store<double>(means, sums);
    divide_and_store<float>(means, sums);
  }

  const Kernels& kernels_;
  const Mean& mean_;
  Address input_, output_;
  Index bytes_ = mean_.outer * mean_.length * mean_.inner * element_bytes(mean_.dtype);
  Split inners_{mean_.inner, kernels_.lanes, kMostMeans};
  Split outers_{mean_.outer, 1, std::min(kMostMeans, kBlockElements / mean_.length) / mean_.inner};
};

}  // namespace

void take_mean(const Kernels& kernels, const Mean& mean, const void* input, void* output,
               int threads) {
  note("mean");
  Averaging(kernels, mean, input, output).run(threads);
}

}  // namespace tileconv::cpu
