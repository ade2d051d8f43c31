#include "cpu/reduce.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <optional>

#include "cpu/parallel.h"

namespace tileconv::cpu {
namespace {

// The sums of one task.
constexpr Index kPieceBytes = 5 << 19;
// Up to here, partial sums cost less than the restaging that finer pieces would need.
constexpr Index kCheapPartialBytes = 5 << 18;
// Their limit: these bytes, or so many times the weights.
constexpr Index kMostPartialBytes = 6 << 20;
constexpr Index kMostPartialWeights = 4;
// In positions. A shorter chunk isn't worth its partial sums.
constexpr Index kShortestChunk = 512;
// Rounding errors grow with the length of a chunk, so this is aimed at as far as those bytes allow.
constexpr Index kAccurateChunk = 1 << 18;
constexpr int kSumsBuffer = std::tuple_size_v<BufferSizes> - 1;

// Chunks come in powers of two, which divide evenly among most numbers of threads.
Index power_below(Index n) {
  return static_cast<Index>(std::bit_floor(static_cast<std::uint64_t>(std::max<Index>(1, n))));
}
Index power_above(Index n) { return power_below(2 * n - 1); }

// A tile of weights, followed by one of biases.
struct Sums {
  Sums(const Job& job, const Extents& taps, Index groups, Index outputs, Index inputs)
      : weights(job.blocking(), groups, outputs, with_batch(inputs, taps), job.kernels.dtype),
        bias(job.blocking(), groups, outputs, {1, 1, 1, 1}, job.kernels.dtype),
        elements(staggered(weights.elements + bias.elements, job.kernels.dtype)) {}

  TileLayout weights, bias;
  Index elements;
};

struct Schedule {
  Schedule(const Job& job, const Reduction& reduction);
  Index pieces() const {
    return reduction.groups.pieces() * reduction.outputs.pieces() * reduction.inputs.pieces();
  }
  Index finest_pieces() const {
    return reduction.groups.finest_pieces() * reduction.outputs.finest_pieces() *
           reduction.inputs.finest_pieces();
  }
  BufferSizes shared_sizes() const { return {chunks > 1 ? chunks * sums.elements : 0}; }

  const Job& job;
  Reduction reduction;
  Sums sums;  // Each chunk has all of them. With one chunk, a thread has those of its piece.
  Index chunks = 1;
};

Schedule::Schedule(const Job& job, const Reduction& given)
    : job(job),
      reduction(given),
      sums(job, given.taps, job.correlation.weights.groups, job.correlation.weights.channels,
           job.correlation.input.channels) {
  const Index positions = volume(job.correlation.extents());
  const Index bytes = sums.elements * job.element_bytes();
  const View& weights = job.correlation.weights;
  const Index weight_bytes =
      weights.groups * weights.channels * volume(weights.size) * job.element_bytes();
  const Index for_groups_alone =
      ceil_div(wanted_tasks(job.cycles), reduction.groups.finest_pieces());
  const Index cheap =
      std::min(power_below(kCheapPartialBytes / bytes), power_above(for_groups_alone));
  const Index accurate = power_below(positions / kAccurateChunk);
  const Index most =
      std::min({reduction.boxes, positions / kShortestChunk,
                std::max(kMostPartialBytes, kMostPartialWeights * weight_bytes) / bytes});
  chunks = std::min(std::max({cheap, accurate, wanted_chunks(job, reduction)}), power_below(most));
  if (chunks == 1) {
    sums = Sums(job, reduction.taps, reduction.groups.largest(), reduction.outputs.largest(),
                reduction.inputs.largest());
    reduction.buffers[kSumsBuffer] = sums.elements;
  }
}

// The part of a chunk's sums that a piece owns.
void locate_piece(const Sums& sums, Address chunk, WeightPiece& piece) {
  piece.weights =
      Tile{sums.weights, chunk}.from(piece.groups.begin, piece.outputs.begin, {piece.inputs.begin});
  piece.bias =
      Tile{sums.bias, chunk + sums.weights.elements}.from(piece.groups.begin, piece.outputs.begin);
}

void store_piece(const Job& job, const WeightPiece& piece) {
  const View& weights = job.correlation.weights;
  store_tile(job.kernels, weights,
             weight_region(weights, piece.groups, piece.outputs, piece.inputs), piece.weights);
  if (!piece.bias.data) return;
  store_tile(job.kernels, job.correlation.bias, box_region(piece.groups, piece.outputs),
             piece.bias);
}

struct Shared {
  Schedule schedule;
  const MakeReducer& make;
  Address partial_sums;
  std::atomic<bool> finite{true};
};

class Worker {
 public:
  explicit Worker(Shared& shared)
      : shared_(shared),
        scratch_(Scratch::Kind::thread, shared.schedule.reduction.buffers,
                 shared.schedule.job.kernels.dtype),
        reducer_(shared.make(scratch_)) {}

  void run(Index task) {
    const Schedule& schedule = shared_.schedule;
    const Reduction& reduction = schedule.reduction;
    const Sums& sums = schedule.sums;
    WeightPiece piece;
    piece.inputs = reduction.inputs[take_digit(task, reduction.inputs.pieces())];
    piece.outputs = reduction.outputs[take_digit(task, reduction.outputs.pieces())];
    piece.groups = reduction.groups[take_digit(task, reduction.groups.pieces())];
    if (schedule.chunks > 1) {
      locate_piece(sums, shared_.partial_sums + task * sums.elements, piece);
    } else {
      piece.weights = {sums.weights, scratch_[kSumsBuffer]};
      piece.bias = {sums.bias, scratch_[kSumsBuffer] + sums.weights.elements};
    }
    if (schedule.job.correlation.bias.data && piece.inputs.begin == 0) {
      zero_planes(piece.bias, piece.groups.size, piece.outputs.size, 1);
    } else {
      piece.bias.data = {};
    }
    const Range boxes = even_piece(reduction.boxes, schedule.chunks, task);
    for (Index box = boxes.begin; box < boxes.end() && shared_.finite; ++box) {
      const Start start = box == boxes.begin ? Start::zero : Start::previous;
      if (!reducer_->add(box, piece, start)) shared_.finite = false;
    }
    if (schedule.chunks == 1 && shared_.finite) store_piece(schedule.job, piece);
  }

 private:
  Shared& shared_;
  const Scratch scratch_;
  const std::unique_ptr<BoxReducer> reducer_;
};

// Adds all chunks to the first, and stores that.
void merge_chunks(const Schedule& schedule, Address partial_sums, int threads) {
  const Job& job = schedule.job;
  const Index vector = job.kernels.lanes;
  const Index elements = schedule.sums.elements;
  threads = threads_for(static_cast<double>(schedule.chunks * elements) / 4, threads);
  constexpr Index kVectorsInTask = 256;  // Their sums stay in L1.
  const Split vectors(elements / vector, 1, kVectorsInTask);
  for_each_task(vectors.pieces(), threads, [&](Index task) {
    const Address first = partial_sums + vectors[task].begin * vector;
    // A few chunks at a time, because prefetchers follow only so many streams.
    constexpr Index kChunksAtOnce = 8;
    for_each_slice({1, schedule.chunks - 1}, kChunksAtOnce, [&](Range chunks) {
      job.kernels.add_rows((first + chunks.begin * elements).data, chunks.size, elements,
                           first.data, vectors[task].size);
    });
  });
  const View& weights = job.correlation.weights;
  Split groups(weights.groups, job.blocking().group_unit());
  Split outputs(weights.channels, job.blocking().channel_unit());
  threads = threads_for(static_cast<double>(elements) / 2, threads);
  share_out(threads, 1, {&groups, &outputs});
  for_each_task(groups.pieces() * outputs.pieces(), threads, [&](Index task) {
    const Range some_outputs = outputs[take_digit(task, outputs.pieces())];
    WeightPiece piece{groups[task], some_outputs, {0, job.correlation.input.channels}};
    locate_piece(schedule.sums, partial_sums, piece);
    if (!job.correlation.bias.data) piece.bias.data = {};
    store_piece(job, piece);
  });
}

}  // namespace

void split_weights(const Job& job, Index output_unit, Index most_outputs, Index input_unit,
                   Index most_inputs, Reduction& reduction) {
  const Correlation& correlation = job.correlation;
  const Blocking blocks = job.blocking();
  const Index pair_bytes = round_up(reduction.groups.largest(), blocks.group_unit()) *
                           tileconv::volume(reduction.taps) * job.element_bytes();
  reduction.outputs = Split(correlation.output.channels, output_unit,
                            std::min(most_outputs, kPieceBytes / (pair_bytes * input_unit)));
  const Index outputs = round_up(reduction.outputs.largest(), blocks.channel_unit());
  reduction.inputs = Split(correlation.input.channels, input_unit,
                           std::min(most_inputs, kPieceBytes / (pair_bytes * outputs)));
}

Index wanted_chunks(const Job& job, const Reduction& reduction) {
  // The finest pieces stage the most, so only half of them are counted on.
  const Index pieces = reduction.groups.finest_pieces() * reduction.outputs.finest_pieces() *
                       ceil_div(reduction.inputs.finest_pieces(), 2);
  return std::min(power_above(ceil_div(wanted_tasks(job.cycles), pieces)),
                  power_below(volume(job.correlation.extents()) / kShortestChunk));
}

Index reducer_bytes(const Job& job, const Reduction& reduction) {
  return scratch_bytes(Schedule(job, reduction).reduction.buffers, job.kernels.dtype);
}

Plan describe_reduction(const Job& job, const Reduction& reduction) {
  const Schedule schedule(job, reduction);
  return {
      .tiles = std::to_string(reduction.inputs.largest()) + " channels in, " +
               std::to_string(reduction.outputs.largest()) + " out, summed in " +
               (schedule.chunks == 1 ? "one chunk" : std::to_string(schedule.chunks) + " chunks"),
      .tasks = schedule.chunks * schedule.finest_pieces(),
      .thread_bytes = reducer_bytes(job, reduction),
      .shared_bytes = scratch_bytes(schedule.shared_sizes(), job.kernels.dtype)};
}

bool run_reduction(const Job& job, Reduction reduction, int threads, const MakeReducer& make) {
  Shared shared{Schedule(job, reduction), make};
  Schedule& schedule = shared.schedule;
  std::optional<Scratch> partial_sums;
  if (schedule.chunks > 1) {
    shared.partial_sums =
        partial_sums.emplace(Scratch::Kind::shared, schedule.shared_sizes(), job.kernels.dtype)[0];
  }
  share_out(threads, schedule.chunks,
            {&schedule.reduction.groups, &schedule.reduction.outputs, &schedule.reduction.inputs});
  run_tasks<Worker>(schedule.chunks * schedule.pieces(), threads, shared);
  if (shared.finite && schedule.chunks > 1) merge_chunks(schedule, shared.partial_sums, threads);
  return shared.finite;
}

void add_to_bias(const Kernels& kernels, const Tile& tile, const Coordinates& size, Index groups,
                 Index channels, const Tile& bias) {
  const Blocking& blocks = tile.layout.blocking;
  for (Index group = 0; group < groups; group += blocks.group_unit()) {
    for (Index channel = 0; channel < channels; channel += blocks.channel_unit()) {
      kernels.add_box(tile.at(group, channel).data, size.data(), tile.layout.stride.data(),
                      bias.at(group, channel).data);
    }
  }
}

}  // namespace tileconv::cpu
