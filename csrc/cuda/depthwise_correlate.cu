// The depthwise family's correlate: a thread keeps two strips of outputs, and visits every tap.
#include <vector>

#include "cuda/depthwise_window.h"
#include "cuda/launch.h"

namespace tileconv::cuda {
namespace {

template <class T>
struct Correlate : DepthwiseTraits<T, 3> {
  using Arguments = DepthwiseCorrelation;
  using S = Sum<T>;
  using Sums = S[kStripsPerThread][kStripLength];
  static constexpr int kLoadRegisters = 16;  // Of 80.

  static TILECONV_DEVICE void load_weights(const Arguments& plan, const Groups& groups) {
    const int per_lane = plan.in_channels.value() * plan.lines.value() * plan.line_pitch.value();
    const int count = groups.count * plan.out_channels.value() * per_lane;
    TILECONV_NO_UNROLL
    for (int i = thread_index(); i < count; i += kDepthwiseThreads) {
      int rest = i;
      const int tap = plan.line_pitch.take_digit(rest);
      const Line line = load_shared(shared_at<Line>(plan.lines_at) + plan.lines.take_digit(rest));
      Index offset =
          line.tap_offset + tap * tap_stride(plan) + plan.in_channels.take_digit(rest) * plan.w_in;
      S* target = shared_at<S>(plan.weights_at) + i + rest * (plan.lane_pitch - per_lane);
      offset += plan.out_channels.take_digit(rest) * plan.w_out;
      offset += (groups.first + rest) * plan.w_group;
      const T* source = advance(static_cast<const T*>(plan.w), offset);
      store_shared(target, widen(load_global(source, tap < line.taps)));
    }
  }

  static TILECONV_DEVICE void add_line(Sums& sums, const S* inputs,
                                       const int (&slots)[kStripsPerThread], const S* weights,
                                       int taps) {
    Window<S> windows[kStripsPerThread];
    TILECONV_UNROLL
    for (int s = 0; s < kStripsPerThread; ++s) windows[s].load_front(inputs + slots[s]);
    TILECONV_NO_UNROLL
    for (;; taps -= kRunLength, inputs += kRunLength, weights += kRunLength) {
      TILECONV_UNROLL
      for (int s = 0; s < kStripsPerThread; ++s) windows[s].load_back(inputs + slots[s], taps);
      S factors[4];
      TILECONV_UNROLL
      for (int tap = 0; tap < kRunLength; ++tap) {
        if (tap >= taps) return;
        if (tap % 4 == 0) load_values<4>(factors, weights + tap);
        TILECONV_UNROLL
        for (int s = 0; s < kStripsPerThread; ++s) {
          TILECONV_UNROLL
          for (int i = 0; i < kStripLength; ++i) {
            sums[s][i] += factors[tap % 4] * windows[s].at[i + tap];
          }
        }
      }
      // A whole run has loaded all of the back, so it is the next run's front.
      TILECONV_UNROLL
      for (int s = 0; s < kStripsPerThread; ++s) windows[s].slide();
    }
  }

  static TILECONV_DEVICE void add_tile(Sums& sums, const Arguments& plan, const Seat& seat) {
    int slots[kStripsPerThread];
    TILECONV_UNROLL
    for (int s = 0; s < kStripsPerThread; ++s) {
      slots[s] = input_slot(plan, clamp_count(seat.slot * kStripsPerThread + s, plan.strips - 1));
    }
    const S* weights = shared_at<S>(plan.weights_at) + seat.lane * plan.lane_pitch;
    TILECONV_NO_UNROLL
    for (int c = 0; c < plan.in_channels.value(); ++c) {
      const S* plane = shared_at<S>(plan.x.planes_at) + plan.x.plane(seat.first_input + c);
      TILECONV_NO_UNROLL
      for (int i = 0; i < plan.lines.value(); ++i, weights += plan.line_pitch.value()) {
        const Line line = load_shared(shared_at<Line>(plan.lines_at) + i);
        if (line.taps > 0) add_line(sums, plane + line.slot, slots, weights, line.taps);
      }
    }
  }

  static TILECONV_DEVICE void run(const Arguments& plan, Index block) {
    int tile = static_cast<int>(block);
    const Groups groups = take_group_tile(plan, tile);
    const Seat seat = take_seat(plan, groups);
    const bool works = seat.has_channel && seat.slot * kStripsPerThread < plan.strips;
    const T* bias = advance(static_cast<const T*>(plan.bias),
                            groups.first * plan.out_channels.value() + seat.lane);
    const S start = widen(load_global(bias, plan.bias && works));
    Sums sums;
    TILECONV_UNROLL
    for (int i = 0; i < kStripsPerThread * kStripLength; ++i) {
      sums[i / kStripLength][i % kStripLength] = start;
    }

    TILECONV_NO_UNROLL
    for (int tap_tile = 0; tap_tile < plan.tap_tiles; ++tap_tile) {
      int digits = tap_tile;
      const FirstTaps taps = take_tap_tile(plan, digits);
      fill_table<T, true>(plan, tile, taps, groups);
      if (tap_tile == 0) fill_table<T, false>(plan, tile, taps, groups);
      TILECONV_NO_UNROLL
      for (int i = thread_index(); i < plan.lines.value(); i += kDepthwiseThreads) {
        store_shared(shared_at<Line>(plan.lines_at) + i, describe_line(plan, taps, i));
      }
      barrier();
      load_planes<T, kLoadRegisters>(plan.x);
      load_weights(plan, groups);
      barrier();
      if (works) add_tile(sums, plan, seat);
      barrier();
    }

    // The result leaves through shared memory, so that its stores suit y's layout.
    TILECONV_UNROLL
    for (int s = 0; s < kStripsPerThread; ++s) {
      const int strip = seat.slot * kStripsPerThread + s;
      if (!works || strip >= plan.strips) break;
      S* target =
          shared_at<S>(plan.y.planes_at) + plan.y.plane(seat.lane) + output_slot(plan, strip);
      TILECONV_UNROLL
      for (int i = 0; i < kStripLength; i += kChunkSize<S>) {
        Chunk<S> chunk;
        TILECONV_UNROLL
        for (int j = 0; j < kChunkSize<S>; ++j) chunk.at[j] = sums[s][i + j];
        store_shared(reinterpret_cast<Chunk<S>*>(target + i), chunk);
      }
    }
    barrier();
    store_planes<T>(plan.y);
  }
};

}  // namespace

bool correlate_depthwise(std::span<const Correlation> phases, const Options& options) {
  std::vector<DepthwiseCorrelation> plans;
  int shared_bytes = 0;
  for (const Correlation& phase : phases) {
    auto plan = plan_depthwise_correlation(phase.problem, phase.x, phase.y);
    if (!plan) return false;
    plan->w = phase.w;
    plan->bias = phase.bias;
    shared_bytes = std::max(shared_bytes, plan->shared_bytes);
    plans.push_back(*plan);
  }
  visit_element_type(phases[0].problem.dtype, [&]<class T>(T) {
    launch_phases<Correlate<T>>(plans, shared_bytes, options);
  });
  return true;
}

}  // namespace tileconv::cuda
