#include "cpu/norm/channel_passes.h"

#include <algorithm>
#include <bitset>
#include <utility>

#include "cpu/kernels/isa.h"
#include "cpu/norm/values.h"
#include "cpu/runtime/scratch.h"
#include "cpu/runtime/threads.h"
#include "cpu/runtime/trace.h"
#include "cpu/tile/prefetch.h"
#include "cpu/tile/tile.h"

namespace tileconv::cpu {
namespace {

constexpr Index kWantedCells = 256, kLeastCellElements = 16 << 10;
// A cell sums at least this many values of a channel, so that adding the cells' sums takes no time.
constexpr Index kLeastCellValues = 128;
constexpr Index kMostPlanarLength = 4096;  // For the same reason as kMostPatchRows.
// Of each 16-bit tensor, converted at a time.
constexpr Index kStagedElements = 4096;
constexpr Index kWidestVector = 16;

// The same elements, with rows that are as long and as many as can be.
ChannelShape simplified(ChannelShape shape) {
  if (shape.positions == 1) shape.channels_last = true;
  if (!shape.per_sample && (shape.channels_last || shape.channels == 1)) {
    shape.positions *= std::exchange(shape.batch, 1);
  }
  if (shape.channels == 1) shape.channels_last = false;
  return shape;
}

}  // namespace

struct ChannelPasses::Pass {
  void (*kernel)(const Patch&);
  double slope;
  Tensors named;
  bool writes_result = false, sums = false, small_residual = false;
  double* cell_sums = nullptr;  // The sums, and then the products, of each row of cells.
  std::array<const void*, kPatchTensors> tensors = {named.x,     named.residual,    named.result,
                                                    named.grad,  named.addend.data, named.gated,
                                                    named.x_grad};
};

class ChannelPasses::Worker {
 public:
  Worker(const ChannelPasses& passes, const Pass& pass) : passes_(passes), pass_(pass) {
    for (int i = 0; i < kPatchTensors; ++i)
      streams_[i] = is_written(i) && may_stream(pass.tensors[i]);
  }

  // A pass that sums goes backwards: it begins with what the last pass left in the cache, and ends
  // with what the next one will need first.
  void run(Index task) {
    Index cell = pass_.sums ? passes_.cells() - 1 - task : task;
    const Range channels = passes_.channels_[take_digit(cell, passes_.channels_.pieces())];
    double* const sums = pass_.sums ? pass_.cell_sums + cell * 2 * shape_.channels : nullptr;
    const Range positions = passes_.positions_[take_digit(cell, passes_.positions_.pieces())];
    const Range samples = passes_.samples_[cell];

    const bool planar = !shape_.channels_last;
    const Index length = planar ? std::min(positions.size, kMostPlanarLength) : channels.size;
    const Index rows =
        staged_ ? std::min(kMostPatchRows, kStagedElements / length) : kMostPatchRows;
    for (Index sample = samples.begin; sample < samples.end(); ++sample) {
      for_each_block(channels, planar ? rows : length, [&](Range some_channels) {
        for (Range some{positions.begin, 0}; some.end() < positions.end();) {
          some = {some.end(), std::min(planar ? length : rows, positions.end() - some.end())};
          const Index period = passes_.sample_positions_;
          if (pass_.small_residual) some.size = std::min(some.size, period - some.begin % period);
          run_patch(sample, some_channels, some, sums);
        }
      });
    }
    if (streams_.any()) finish_streaming();
  }

 private:
  bool is_written(int tensor) const {
    return tensor == kPatchResult ? pass_.writes_result : tensor >= kPatchGated;
  }

  // A tensor that is also read is in the cache by then.
  bool may_stream(const void* tensor) const {
    const TensorLayout layout{.dtype = shape_.dtype,
                              .groups = 1,
                              .channels = shape_.channels,
                              .channel_stride = 1,
                              .size = {1, 1, 1, shape_.batch * shape_.positions},
                              .stride = {0, 0, 0, shape_.channels}};
    return tensor != nullptr && shape_.channels_last &&
           std::ranges::count(pass_.tensors, tensor) == 1 &&
           worth_streaming(passes_.kernels_, {layout, tensor});
  }

  void run_patch(Index sample, Range channels, Range positions, double* sums) {
    const bool planar = !shape_.channels_last;
    Patch patch{.rows = planar ? channels.size : positions.size,
                .length = planar ? positions.size : channels.size,
                .planar = planar,
                .slope = pass_.slope};
    const Index entry = (shape_.per_sample ? sample * shape_.channels : 0) + channels.begin;
    for (int i = 0; i < kCoefficients; ++i) {
      patch.coefficients[i] = (passes_.coefficients(static_cast<Coefficient>(i)) + entry).data;
    }
    if (sums != nullptr) {
      patch.sums = sums + channels.begin;
      patch.products = patch.sums + shape_.channels;
    }
    const Index offset = shape_.offset(sample, channels.begin, positions.begin);
    const auto rows_of = [&](int tensor) {
      const Address whole(pass_.tensors[tensor], shape_.dtype);
      Index first = offset, stride = planar ? shape_.positions : shape_.channels;
      if (tensor == kPatchResidual && pass_.small_residual) {
        stride = 0;
        first = (sample + positions.begin / passes_.sample_positions_) * shape_.channels +
                channels.begin;
      } else if (tensor == kPatchAddend) {
        stride = pass_.named.addend.stride;
        first = (sample * shape_.positions + positions.begin) * stride + channels.begin;
      }
      return StagedRows{passes_.kernels_, whole ? whole + first : whole,
                        stride,           patch.rows,
                        patch.length,     scratch_[tensor]};
    };
    if (staged_ && !planar && channels.size == shape_.channels)
      patch.prefetch = prefetch_after(offset, patch.rows * patch.length);
    for (int i = 0; i < kPatchTensors; ++i) {
      patch.tensors[i] = is_written(i) ? rows_of(i).place() : rows_of(i).load(patch.prefetch);
      patch.tensors[i].streams = streams_[i];
    }
    pass_.kernel(patch);
    for (int i = 0; i < kPatchTensors && staged_; ++i) {
      if (is_written(i)) rows_of(i).store();
    }
  }

  // Staging reads one tensor at a time, which is too few streams to keep the memory busy.
  Prefetch* prefetch_after(Index offset, Index elements) {
    const Index next = offset + elements, left = shape_.offset(shape_.batch, 0, 0) - next;
    Index fmas = kFmasOfNorm;
    queue_.clear();
    for (int i = 0; i < kPatchTensors; ++i) {
      const bool is_dense = i != kPatchAddend && (i != kPatchResidual || !pass_.small_residual);
      if (pass_.tensors[i] == nullptr || !is_dense) continue;
      queue_.add(Address(pass_.tensors[i], shape_.dtype) + next, std::min(elements, left));
      fmas += is_written(i) ? 0 : kFmasOfCopy;
    }
    return queue_.spread_over(elements / passes_.kernels_.lanes * fmas);
  }

  BufferSizes buffers() const {
    BufferSizes sizes{};
    std::fill_n(sizes.begin(), kPatchTensors, staged_ ? kStagedElements : 0);
    return sizes;
  }

  const ChannelPasses& passes_;
  const Pass& pass_;
  const ChannelShape& shape_ = passes_.shape_;
  const bool staged_ = shape_.dtype != passes_.kernels_.dtype;
  const Scratch scratch_{Scratch::Kind::thread, buffers(), passes_.kernels_.dtype};
  std::bitset<kPatchTensors> streams_;
  PrefetchQueue queue_;
};

ChannelPasses::ChannelPasses(const ChannelShape& given, const Execution& execution)
    : kernels_(kernels_for(execution.isa, given.dtype)),
      threads_(execution.threads),
      shape_(simplified(given)),
      sample_positions_(given.positions),
      coefficients_(kCoefficients * coefficient_stride_ * element_bytes(kernels_.dtype)) {
  const auto [dtype, batch, channels, positions, channels_last, per_sample] = shape_;
  const Index elements = std::max(kLeastCellElements, batch * channels * positions / kWantedCells);
  if (channels_last) {
    samples_ = Split(batch, 1, 1);
    channels_ = Split(channels, kWidestVector, kMostPatchChannels);
    positions_ = Split(positions, 1, std::max(kLeastCellValues, elements / channels_.largest()));
  } else {
    samples_ = Split(batch, 1, per_sample ? 1 : ceil_div(kLeastCellValues, positions));
    positions_ = Split(positions, kWidestVector, elements);
    channels_ = Split(channels, 1, elements / (samples_.largest() * positions_.largest()));
  }
  set(kScale, std::vector(shape_.entries(), 1.0));
  set(kShift, std::vector(shape_.entries(), -0.0));  // Adding 0 would change a negative zero.
}

void ChannelPasses::set(Coefficient which, const std::vector<double>& values) {
  write_values(values, coefficients(which));
}

TileNorm::Coefficients ChannelPasses::coefficients() const {
  TileNorm::Coefficients all{{}, shape_.channels, shape_.sets(), shape_.values_of_entry()};
  for (int i = 0; i < kCoefficients; ++i) all.first[i] = coefficients(static_cast<Coefficient>(i));
  return all;
}

ChannelSums ChannelPasses::moments(const void* x) const {
  note("norm moments");
  return run({norm_kernels_for(kernels_).moments, 0, {x}, false, true});
}

void ChannelPasses::apply(Activation activation, const Tensors& tensors) const {
  note("norm apply");
  run({kernels_of(activation).apply, activation.slope, tensors, true, false});
}

ChannelSums ChannelPasses::gate(Activation activation, const Tensors& tensors, bool sums,
                                bool small_residual) const {
  note("norm gate");
  return run({kernels_of(activation).gate, activation.slope, tensors, false, sums, small_residual});
}

void ChannelPasses::correct(Activation activation, const Tensors& tensors,
                            bool small_residual) const {
  note("norm correct");
  run({kernels_of(activation).correct, activation.slope, tensors, false, false, small_residual});
}

ChannelSums ChannelPasses::run(Pass pass) const {
  const Index channels = shape_.channels, cell_rows = pass.sums ? cells() / channels_.pieces() : 0;
  std::vector<double> cell_sums(cell_rows * 2 * channels);
  pass.cell_sums = cell_sums.data();
  const Index bytes = shape_.batch * channels * shape_.positions * element_bytes(kernels_.dtype);
  run_tasks<Worker>(cells(), Team(threads_).for_bytes(bytes / 4), *this, pass);
  if (!pass.sums) return {};

  ChannelSums total{std::vector(shape_.entries(), 0.0), std::vector(shape_.entries(), 0.0)};
  for (Index row = 0; row < cell_rows; ++row) {
    const Index first = row / (cell_rows / shape_.sets()) * channels;
    const double* sums = &cell_sums[row * 2 * channels];
    for (Index c = 0; c < channels; ++c) total.sums[first + c] += sums[c];
    for (Index c = 0; c < channels; ++c) total.products[first + c] += sums[channels + c];
  }
  return total;
}

}  // namespace tileconv::cpu
