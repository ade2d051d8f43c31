// The depthwise family's reduce: a thread keeps one run of weights, and visits many strips.
#include "cuda/depthwise_window.h"
#include "cuda/launch.h"

namespace tileconv::cuda {
namespace {

template <class T>
struct Reduce : DepthwiseTraits<T, 2> {
  using Arguments = DepthwiseReduction;
  using S = Sum<T>;
  using Sums = S[kRunLength + 1];            // The run's taps, and then the bias.
  static constexpr int kLoadRegisters = 24;  // Of 128.

  // What a thread adds up.
  struct Job {
    Seat seat;
    int channel;  // Of the input, in its group.
    Line run;     // The part of a line.
    int share;
    bool works, sums_bias;
  };

  static TILECONV_DEVICE Job take_job(const Arguments& plan, const Groups& groups, int job_tile,
                                      const FirstTaps& first) {
    const Seat seat = take_seat(plan, groups);
    int share = seat.slot;
    int job = job_tile * plan.jobs_per_block.value() + plan.jobs_per_block.take_digit(share);
    const bool works = seat.has_channel && job < plan.jobs && share < plan.shares;
    const bool sums_bias = job == 0 && (first.at[0] | first.at[1] | first.at[2]) == 0;
    const int first_tap = plan.runs.take_digit(job) * kRunLength;
    const Line line = describe_line(plan, first, plan.lines.take_digit(job));
    const Line run{line.tap_offset + first_tap * tap_stride(plan), line.slot + first_tap,
                   clamp_count(line.taps - first_tap, kRunLength)};
    return {seat, job, run, share, works, sums_bias};
  }

  // How many of a strip's outputs exist: those that do come first.
  static TILECONV_DEVICE int count_steps(const Arguments& plan, int strip) {
    const TableEntry* table = shared_at<TableEntry>(plan.y.table_at);
    const int step = plan.strips_per_segment.take_digit(strip) * kStripLength;
    const int residue = plan.residues.take_digit(strip);
    const bool by_step = plan.y.along_channels;  // The table's order.
    const int pitch = by_step ? 1 : plan.residues.value();
    const int first = residue * (by_step ? plan.y.segment.value() : 1);
    const TableEntry* column = table + plan.y.down + first;
    // Neighbouring strips start at different entries, which lie in different banks.
    const unsigned turn = (first + step) / kStripLength;
    int count = 0;
    TILECONV_UNROLL
    for (int i = 0; i < kStripLength; ++i) {
      count += load_shared(&column[(step + (turn + i) % kStripLength) * pitch].channels) > 0;
    }
    return load_shared(&table[strip].channels) > 0 ? count : 0;
  }

  static TILECONV_DEVICE void add_tile(Sums& sums, const Arguments& plan, const Job& job) {
    const S* inputs = shared_at<S>(plan.x.planes_at) +
                      plan.x.plane(job.seat.first_input + job.channel) + job.run.slot;
    const S* outputs = shared_at<S>(plan.y.planes_at) + plan.y.plane(job.seat.lane);
    const int taps = job.run.taps;
    TILECONV_NO_UNROLL
    for (int index = job.share; index < plan.strips; index += plan.shares) {
      const Strip strip = load_shared(shared_at<Strip>(plan.strips_at) + index);
      S factors[kStripLength];
      load_values<kStripLength>(factors, outputs + strip.output);
      Window<S> window;
      window.load_front(inputs + strip.input);
      window.load_back(inputs + strip.input, taps);
      TILECONV_UNROLL
      for (int tap = 0; tap < kRunLength; ++tap) {
        if (tap >= taps) break;
        TILECONV_UNROLL
        for (int i = 0; i < kStripLength; ++i) {
          if (i < strip.steps) sums[tap] += factors[i] * window.at[i + tap];
        }
      }
      if (!job.sums_bias) continue;
      TILECONV_UNROLL
      for (int i = 0; i < kStripLength; ++i) sums[kRunLength] += factors[i];
    }
  }

  static TILECONV_DEVICE void run(const Arguments& plan, Index block) {
    int split = static_cast<int>(block);
    const Groups groups = take_group_tile(plan, split);
    const int job_tile = plan.job_tiles.take_digit(split);
    const FirstTaps first = take_tap_tile(plan, split);
    const Job job = take_job(plan, groups, job_tile, first);

    Sums sums = {};
    // The splits take turns, so blocks that run together read neighbouring tiles, and share halos.
    TILECONV_NO_UNROLL
    for (int tile = split; tile < plan.tiles; tile += static_cast<int>(plan.sums.splits)) {
      // The slowest warps may still be adding the last tile, but they read no table.
      fill_table<T, true>(plan, tile, first, groups);
      fill_table<T, false>(plan, tile, first, groups);
      barrier();
      const int strip = kDepthwiseThreads - 1 - thread_index();
      if (strip < plan.strips) {
        store_shared(
            shared_at<Strip>(plan.strips_at) + strip,
            {static_cast<std::uint16_t>(input_slot(plan, strip)),
             static_cast<std::uint16_t>(output_slot(plan, strip)), count_steps(plan, strip)});
      }
      load_planes<T, kLoadRegisters>(plan.x);
      load_planes<T, kLoadRegisters>(plan.y);
      barrier();
      if (job.works) add_tile(sums, plan, job);
    }

    barrier();
    S* exchange = shared_at<S>(0) + thread_index();
    TILECONV_UNROLL
    for (int i = 0; i <= kRunLength; ++i) store_shared(exchange + i * kDepthwiseThreads, sums[i]);
    barrier();
    if (!job.works || job.share > 0) return;
    TILECONV_NO_UNROLL
    for (int other = 1; other < plan.shares; ++other) {
      exchange += plan.jobs_per_block.value() * plan.lanes.value();
      TILECONV_UNROLL
      for (int i = 0; i <= kRunLength; ++i)
        sums[i] += load_shared(exchange + i * kDepthwiseThreads);
    }
    S* row = static_cast<S*>(plan.sums.data) +
             (split - plan.sums.first_split) * plan.sums.split_pitch +
             (groups.first * plan.out_channels.value() + job.seat.lane) * plan.sums.row_pitch;
    TILECONV_UNROLL
    for (int tap = 0; tap < kRunLength; ++tap) {
      const Index column = job.run.tap_offset + tap * tap_stride(plan) + job.channel;
      store_global(advance(row, column), sums[tap], tap < job.run.taps);
    }
    store_global(row + plan.sums.bias_column, sums[kRunLength], job.sums_bias);
  }
};

}  // namespace

std::optional<PartialSums> reduce_depthwise(const Problem& problem, const void* x, const void* y,
                                            const Options& options) {
  const auto plan = plan_depthwise_reduction(problem, x, y);
  if (!plan) return std::nullopt;
  PartialSums sums;
  visit_element_type(problem.dtype, [&]<class T>(T) {
    sums = launch_splits<Reduce<T>>(*plan, problem.dtype, plan->shared_bytes, options);
  });
  return sums;
}

}  // namespace tileconv::cuda
