// A task makes a box of the result for a block of channels. It works in the tensors themselves if
// they are channels-last and have the compute type, and else on copies that are.
#include "cpu/pool/pool.h"

#include <vector>

#include "cpu/pool/windows.h"
#include "cpu/runtime/scratch.h"
#include "cpu/runtime/threads.h"
#include "cpu/runtime/trace.h"
#include "cpu/tile/strided_copy.h"

namespace tileconv::cpu {
namespace {

constexpr Index kBoxBytes = 192 << 10;  // Of its source and its result, which share L2.
constexpr Index kMostInterleavedChannels = 512;
constexpr Index kMostPlanarVectors = 4;  // More planes would leave each too short a run.
constexpr Index kTapsInByte = 256;

enum Buffer : std::uint8_t { kSource, kResult };

Extents dense_strides(const Extents& size, Index unit) {
  return {size[1] * size[2] * unit, size[2] * unit, unit};
}

Index bytes_of_tap(const Pool& pool) {
  return volume(pool.extents(&Axis::kernel)) <= kTapsInByte ? 1 : sizeof(std::int32_t);
}

// The planes of a contiguous batch count as the channels of one image. The taps lie as
// [image][block][output][channel of the block].
struct ChannelBlocks {
  ChannelBlocks(const Kernels& kernels, const Pool& pool)
      : images(pool.channels_last ? pool.batch : 1),
        channels(pool.batch * pool.channels / images),
        split(channels, kernels.lanes,
              pool.channels_last ? kMostInterleavedChannels : kMostPlanarVectors * kernels.lanes) {}

  Index images, channels;
  Split split;
};

// Some channels of a box, in a tensor or in a copy.
struct Part {
  Address first;
  Extents size, stride;
  Index channel_stride;
};

class Gathering {
 public:
  Gathering(const Kernels& kernels, const Pool& pool, bool gradient, const void* source,
            const void* taps, void* result)
      : kernels_(kernels),
        pool_(pool),
        gradient_(gradient),
        source_(source, pool.dtype),
        result_(result, pool.dtype),
        taps_(Address(taps, pool.dtype).data) {
    for (int a = 0; a < kAxes; ++a) {
      results_[a] = axes_[a].results();
      sources_[a] = axes_[a].sources();
    }
    choose_box();
  }

  void run(int threads) const;

 private:
  class Worker;

  Index source_elements(const Extents& box) const {
    Index elements = blocks_.split.largest();
    for (int a = 0; a < kAxes; ++a) elements *= axes_[a].most_sources_of(box[a]);
    return elements;
  }
  Index result_elements(const Extents& box) const { return blocks_.split.largest() * volume(box); }
  Index bytes_of(const Extents& box) const {
    return (source_elements(box) + result_elements(box)) * element_bytes(kernels_.dtype);
  }

  // Rows stay whole for as long as they can. No cut makes a box that is mostly overlap.
  void choose_box() {
    box_ = results_;
    for (int a = 0; a < kAxes; ++a) {
      while (bytes_of(box_) > kBoxBytes) {
        Extents half = box_;
        half[a] = ceil_div(box_[a], 2);
        if (10 * bytes_of(half) > 7 * bytes_of(box_)) break;
        box_ = half;
      }
    }
  }

  PoolKernels::Gather kernel() const {
    const PoolKernels& pools = *kernels_.pools;
    if (pool_.kind != PoolKind::maximum) return gradient_ ? pools.average_gradient : pools.average;
    return (gradient_ ? pools.maximum_gradient : pools.maximum)[bytes_of_tap(pool_) > 1 ? 1 : 0];
  }

  const Kernels& kernels_;
  const Pool& pool_;
  bool gradient_;
  Address source_, result_;
  std::byte* taps_;
  std::array<WindowAxis, kAxes> axes_ = {
      {{pool_, 0, gradient_}, {pool_, 1, gradient_}, {pool_, 2, gradient_}}};
  ChannelBlocks blocks_{kernels_, pool_};
  bool in_place_ = pool_.dtype == kernels_.dtype && (pool_.channels_last || blocks_.channels == 1);
  Extents results_{}, sources_{}, box_{};
};

class Gathering::Worker {
 public:
  explicit Worker(const Gathering& plan) : plan_(plan) {}

  void run(Index task) {
    for (int a = kAxes - 1; a >= 0; --a) {
      const Index length = plan_.results_[a], box = plan_.box_[a];
      const Range results = block_at(take_digit(task, ceil_div(length, box)), box, length);
      if (results != tables_[a].results) plan_.axes_[a].list(results, tables_[a]);
    }
    channels_ = plan_.blocks_.split[take_digit(task, plan_.blocks_.split.pieces())];
    image_ = task;
    const Part source = part_of(plan_.source_, plan_.sources_, &WindowTable::sources);
    const Part result = part_of(plan_.result_, plan_.results_, &WindowTable::results);
    if (plan_.in_place_) return gather(source, result);
    const Part staged_source = staged(source, kSource), staged_result = staged(result, kResult);
    if (volume(source.size) > 0) copy(Direction::load, source, staged_source);
    gather(staged_source, staged_result);
    copy(Direction::store, result, staged_result);
  }

 private:
  Part part_of(Address tensor, const Extents& size, Range WindowTable::* range) const {
    const Index channels = plan_.blocks_.channels;
    const bool interleaved = plan_.pool_.channels_last;
    Part part{.stride = dense_strides(size, interleaved ? channels : 1),
              .channel_stride = interleaved ? 1 : volume(size)};
    Index offset = image_ * channels * volume(size) + channels_.begin * part.channel_stride;
    for (int a = 0; a < kAxes; ++a) {
      part.size[a] = (tables_[a].*range).size;
      offset += (tables_[a].*range).begin * part.stride[a];
    }
    part.first = tensor + offset;
    return part;
  }

  Part staged(const Part& part, Buffer buffer) const {
    return {scratch_[buffer], part.size, dense_strides(part.size, channels_.size), 1};
  }

  void copy(Direction direction, const Part& tensor, const Part& tile) const {
    TransferAxes axes;
    axes.fill({1, 0, 0});
    for (int a = 0; a < kAxes; ++a) axes[a] = {tensor.size[a], tensor.stride[a], tile.stride[a]};
    // Memory keeps up with only a few planes at a time.
    const Index together = tensor.channel_stride == 1 ? channels_.size : plan_.kernels_.lanes;
    for_each_block({0, channels_.size}, together, [&](Range some) {
      axes[kAxes] = {some.size, tensor.channel_stride, 1};
      strided_copy(plan_.kernels_, direction, tensor.first + some.begin * tensor.channel_stride,
                   tile.first + some.begin, axes);
    });
  }

  // Those of the first output that the task deals with, plus an offset.
  std::byte* taps_at(Index offset) const {
    if (plan_.taps_ == nullptr) return nullptr;
    offset += (image_ * plan_.blocks_.channels + channels_.begin) * volume(outputs_);
    const Extents stride = dense_strides(outputs_, channels_.size);
    for (int a = 0; a < kAxes; ++a) {
      offset += (plan_.gradient_ ? tables_[a].sources : tables_[a].results).begin * stride[a];
    }
    return plan_.taps_ + offset * bytes_of_tap(plan_.pool_);
  }

  void list_rows(Index depth, Index height, const Extents& stride, const Extents& tap_stride) {
    const Window &deep = tables_[0].windows[depth], &high = tables_[1].windows[height];
    const Extents kernel = plan_.pool_.extents(&Axis::kernel);
    const bool shares = plan_.gradient_ && averages_;
    rows_.clear();
    for (Index i = 0; i < deep.count; ++i) {
      for (Index j = 0; j < high.count; ++j) {
        const Index d = deep.first + i * plan_.axes_[0].step();
        const Index h = high.first + j * plan_.axes_[1].step();
        const Index tap = (deep.tap + i * tap_steps_[0]) * kernel[1] + high.tap + j * tap_steps_[1];
        rows_.push_back({d * stride[0] + h * stride[1], d * tap_stride[0] + h * tap_stride[1],
                         tap * kernel[2],
                         shares ? tables_[0].factors[d] * tables_[1].factors[h] : 1});
      }
    }
  }

  void gather(const Part& source, const Part& result) {
    const Extents tap_stride = dense_strides(outputs_, channels_.size);
    PoolRow row{.source = source.first.data,
                .taps = taps_at(0),
                .channels = channels_.size,
                .source_stride = source.stride[2],
                .result_stride = result.stride[2],
                .windows = tables_[2].windows.data(),
                .positions = result.size[2],
                .step = plan_.axes_[2].step(),
                .tap_step = tap_steps_[2],
                .factors = tables_[2].factors.data()};
    for (Index d = 0; d < result.size[0]; ++d) {
      for (Index h = 0; h < result.size[1]; ++h) {
        list_rows(d, h, source.stride, tap_stride);
        row.rows = rows_.data();
        row.rows_end = rows_.data() + rows_.size();
        row.result = (result.first + (d * result.stride[0] + h * result.stride[1])).data;
        if (!plan_.gradient_) {
          row.taps = taps_at(d * tap_stride[0] + h * tap_stride[1]);
          if (averages_) row.divisor = tables_[0].factors[d] * tables_[1].factors[h];
        }
        kernel_(row);
      }
    }
  }

  const Gathering& plan_;
  const PoolKernels::Gather kernel_ = plan_.kernel();
  const bool averages_ = plan_.pool_.kind != PoolKind::maximum;
  const Extents outputs_ = plan_.pool_.extents(&Axis::output);
  const Extents tap_steps_ = {plan_.axes_[0].tap_step(), plan_.axes_[1].tap_step(),
                              plan_.axes_[2].tap_step()};
  const Scratch scratch_{Scratch::Kind::thread,
                         plan_.in_place_ ? BufferSizes{}
                                         : BufferSizes{plan_.source_elements(plan_.box_),
                                                       plan_.result_elements(plan_.box_)},
                         plan_.kernels_.dtype};
  std::array<WindowTable, kAxes> tables_;
  std::vector<SourceRow> rows_;
  Index image_ = 0;
  Range channels_;
};

void Gathering::run(int threads) const {
  note(gradient_ ? "pool gradient" : "pool");
  note(in_place_ ? "pool in place" : "pool staged");
  Index tasks = blocks_.images * blocks_.split.pieces();
  for (int a = 0; a < kAxes; ++a) tasks *= ceil_div(results_[a], box_[a]);
  run_tasks<Worker>(tasks, Team(threads).for_bytes(tasks * bytes_of(box_)), *this);
}

Index position_of_tap(const Pool& pool, Index output, Index tap) {
  Index position = 0, stride = 1;
  for (int a = kAxes - 1; a >= 0; --a) {
    const Axis& axis = pool.axes[a];
    const Index input = take_digit(output, axis.output) * axis.stride - axis.pad +
                        take_digit(tap, axis.kernel) * axis.dilation;
    if (input < 0 || input >= axis.input) return volume(pool.extents(&Axis::input));
    position += input * stride;
    stride *= axis.input;
  }
  return position;
}

}  // namespace

Index tap_bytes(const Pool& pool) {
  return pool.batch * pool.channels * volume(pool.extents(&Axis::output)) * bytes_of_tap(pool) +
         kSpareTapBytes;
}

void pool_forward(const Kernels& kernels, const Pool& pool, const void* input, void* output,
                  void* taps, int threads) {
  Gathering(kernels, pool, false, input, taps, output).run(threads);
}

void pool_backward(const Kernels& kernels, const Pool& pool, const void* output_gradient,
                   const void* taps, void* input_gradient, int threads) {
  Gathering(kernels, pool, true, output_gradient, taps, input_gradient).run(threads);
}

void locate_maxima(const Kernels& kernels, const Pool& pool, const void* taps, Index* positions) {
  const ChannelBlocks blocks(kernels, pool);
  const Index outputs = volume(pool.extents(&Axis::output));
  const bool wide = bytes_of_tap(pool) > 1;
  Index next = 0;
  for (Index image = 0; image < blocks.images; ++image) {
    for (Index block = 0; block < blocks.split.pieces(); ++block) {
      const Range channels = blocks.split[block];
      Index* to = positions + (image * blocks.channels + channels.begin) * outputs;
      for (Index output = 0; output < outputs; ++output) {
        for (Index channel = 0; channel < channels.size; ++channel, ++next) {
          const Index tap = wide ? static_cast<const std::int32_t*>(taps)[next]
                                 : static_cast<const std::uint8_t*>(taps)[next];
          to[channel * outputs + output] = position_of_tap(pool, output, tap);
        }
      }
    }
  }
}

}  // namespace tileconv::cpu
