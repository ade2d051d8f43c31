#include "cpu/driver/ordered_sums.h"

#include <algorithm>
#include <atomic>
#include <bit>

#include "cpu/runtime/trace.h"

namespace tileconv::cpu {
namespace {

// The sums of one task.
constexpr Index kShareBytes = 5 << 19;
// Up to here, partial sums cost less than the restaging that finer shares would need.
constexpr Index kCheapPartialBytes = 5 << 18;
// A long pass affords more: a byte for so many of its cycles slows one thread by about 2%.
constexpr double kCyclesForPartialByte = 18;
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

// With its shares cut finer, so that they keep these threads busy in so many chunks.
Reduction shared_out(Reduction r, const Job& job, Index threads, Index chunks) {
  constexpr Index kMostOfAxis = 4;
  Index input_cost = 1;  // The positions that staging reads for each of the output's.
  for (const Axis& axis : job.problem.axes) {
    const Index read = job.correlation.planar() ? axis.input : axis.kernel;
    input_cost *= std::min({kMostOfAxis, axis.stride, read});
  }
  share_out(threads, chunks * r.outputs.pieces() * r.inputs.pieces(), {&r.groups});
  share_out_product(threads, r.inputs, input_cost, r.outputs, [&](const Split& inputs) {
    return std::pair(chunks * r.groups.pieces() * inputs.pieces(), inputs.largest());
  });
  return r;
}

Index count_shares(const Reduction& r) {
  return r.groups.pieces() * r.outputs.pieces() * r.inputs.pieces();
}

// Leaves the chunk in `task`.
WeightShare take_share(const Reduction& r, Index& task) {
  WeightShare share{.inputs = r.inputs[take_digit(task, r.inputs.pieces())]};
  share.outputs = r.outputs[take_digit(task, r.outputs.pieces())];
  share.groups = r.groups[take_digit(task, r.groups.pieces())];
  return share;
}

}  // namespace

void split_weights(const Job& job, Index output_unit, Index most_outputs, Index input_unit,
                   Index most_inputs, Reduction& reduction) {
  const Correlation& correlation = job.correlation;
  const Blocking blocks = job.blocking();
  const Index pair_bytes = round_up(reduction.groups.largest(), blocks.group_unit()) *
                           tileconv::volume(reduction.taps) * job.element_bytes();
  reduction.outputs = Split(correlation.output.channels, output_unit,
                            std::min(most_outputs, kShareBytes / (pair_bytes * input_unit)));
  const Index outputs = round_up(reduction.outputs.largest(), blocks.channel_unit());
  reduction.inputs = Split(correlation.input.channels, input_unit,
                           std::min(most_inputs, kShareBytes / (pair_bytes * outputs)));
}

Index wanted_chunks(const Job& job, const Reduction& reduction) {
  // The finest shares stage the most, so only half of them are counted on.
  const Index shares = reduction.groups.finest_pieces() * reduction.outputs.finest_pieces() *
                       ceil_div(reduction.inputs.finest_pieces(), 2);
  return std::min(power_above(ceil_div(wanted_tasks(job.cycles), shares)),
                  power_below(volume(job.correlation.extents()) / kShortestChunk));
}

OrderedSums::OrderedSums(const Job& job, const Reduction& reduction)
    : job_(job),
      reduction_(reduction),
      whole_(lay_out(job.problem.groups, job.problem.out_channels, job.problem.in_channels)) {
  const Index positions = volume(job.correlation.extents());
  const Index bytes = whole_.elements * job.element_bytes();
  const Index weight_bytes = job.correlation.weights.elements() * job.element_bytes();
  // Cutting interleaved groups would leave each task short runs of memory.
  const Split& groups = reduction.groups;
  const Index for_groups_alone =
      ceil_div(wanted_tasks(job.cycles),
               job.correlation.planar() ? groups.finest_pieces() : groups.pieces());
  const auto affordable = static_cast<Index>(job.cycles / kCyclesForPartialByte) / bytes;
  // Chunks of one box and of two would leave threads idle.
  const Index even = std::max(reduction.boxes & -reduction.boxes, reduction.boxes / 4);
  const Index cheap =
      std::min(power_below(std::max(kCheapPartialBytes / bytes, std::min(affordable, even))),
               power_above(for_groups_alone));
  const Index accurate = power_below(positions / kAccurateChunk);
  const Index most =
      std::min({reduction.boxes, positions / kShortestChunk,
                std::max(kMostPartialBytes, kMostPartialWeights * weight_bytes) / bytes});
  chunks_ = std::min(std::max({cheap, accurate, wanted_chunks(job, reduction)}), power_below(most));
  fit_to_shares(reduction_);
}

OrderedSums::Sums OrderedSums::lay_out(Index groups, Index outputs, Index inputs) const {
  const DType dtype = job_.kernels.dtype;
  const TileLayout all{job_.blocking(), groups, outputs, with_batch(inputs, reduction_.taps),
                       dtype};
  const TileLayout bias{job_.blocking(), groups, outputs, {1, 1, 1, 1}, dtype};
  return {all, bias, staggered(all.elements + bias.elements, dtype)};
}

// Finer shares take less scratch, which lets a large team keep it.
OrderedSums::Sums OrderedSums::fit_to_shares(Reduction& r) const {
  if (r.buffers_for) r.buffers = r.buffers_for(r.inputs.largest(), r.outputs.largest());
  if (chunks_ > 1) return whole_;
  const Sums sums = lay_out(r.groups.largest(), r.outputs.largest(), r.inputs.largest());
  r.buffers[kSumsBuffer] = sums.elements;
  return sums;
}

Plan OrderedSums::describe(const std::string& boxes) const {
  const Reduction& r = reduction_;
  return {.tiles = boxes + ", " + std::to_string(r.inputs.largest()) + " channels in, " +
                   std::to_string(r.outputs.largest()) + " out, summed in " +
                   (chunks_ == 1 ? "one chunk" : std::to_string(chunks_) + " chunks"),
          .tasks = chunks_ * r.groups.finest_pieces() * r.outputs.finest_pieces() *
                   r.inputs.finest_pieces(),
          .thread_bytes = thread_bytes(),
          .shared_bytes = scratch_bytes(shared_sizes(), job_.kernels.dtype)};
}

struct OrderedSums::Run {
  // Points a share at its part of a chunk's sums.
  void locate(Index chunk, WeightShare& share) const {
    const Address first = partial_sums + chunk * sums.elements;
    const Index group = share.groups.begin;
    share.weights =
        Tile{sums.weights, first}.from(group, share.outputs.begin, {share.inputs.begin});
    share.bias = Tile{sums.bias, first + sums.weights.elements}.from(group, share.outputs.begin);
  }

  void store(const WeightShare& share) const {
    store_tile(kernels, weights, weight_region(weights, share.groups, share.outputs, share.inputs),
               share.weights);
    if (!bias.data || share.inputs.begin > 0) return;
    store_tile(kernels, bias, box_region(share.groups, share.outputs), share.bias);
  }

  const Kernels& kernels;
  const View &weights, &bias;
  const MakeReducer& make;
  const Reduction& reduction;  // With its shares cut for the threads.
  Sums sums;
  Address partial_sums;
  std::atomic<bool> finite{true};
};

class OrderedSums::Worker {
 public:
  Worker(Index chunks, Run& run) : chunks_(chunks), run_(run) {}

  void run(Index task) {
    const Reduction& reduction = run_.reduction;
    WeightShare share = take_share(reduction, task);
    const Index chunk = task;
    if (chunks_ > 1) {
      run_.locate(chunk, share);
    } else {
      share.weights = {run_.sums.weights, scratch_[kSumsBuffer]};
      share.bias = {run_.sums.bias, scratch_[kSumsBuffer] + run_.sums.weights.elements};
    }
    if (run_.bias.data && share.inputs.begin == 0) {
      zero_planes(share.bias, share.groups.size, share.outputs.size, 1);
    } else {
      share.bias.data = {};
    }
    const Range boxes = share.boxes = even_piece(reduction.boxes, chunks_, chunk);
    for (Index box = boxes.begin; box < boxes.end() && run_.finite; ++box) {
      const Start start = box == boxes.begin ? Start::zero : Start::previous;
      if (!reducer_->add(box, share, start)) run_.finite = false;
    }
    if (chunks_ == 1 && run_.finite) run_.store(share);
  }

 private:
  const Index chunks_;
  Run& run_;
  const Scratch scratch_{Scratch::Kind::thread, run_.reduction.buffers, run_.kernels.dtype};
  const std::unique_ptr<BoxReducer> reducer_ = run_.make(scratch_, run_.reduction);
};

// Adds all chunks to the first, and stores that.
void OrderedSums::merge_chunks(const Run& run, Team team) const {
  note("several chunks");
  const Index lanes = job_.kernels.lanes, elements = whole_.elements;
  constexpr Index kVectorsInTask = 256;  // Their sums stay in L1.
  Split vectors(elements / lanes, 1, kVectorsInTask);
  const Team adding = team.for_bytes(chunks_ * elements * job_.element_bytes());
  share_out(adding.working, 1, {&vectors});
  for_each_task(vectors.pieces(), adding, [&](Index task) {
    const Address first = run.partial_sums + vectors[task].begin * lanes;
    // A few chunks at a time, because prefetchers follow only so many streams.
    constexpr Index kChunksAtOnce = 8;
    for_each_block({1, chunks_ - 1}, kChunksAtOnce, [&](Range chunks) {
      job_.kernels.add_rows((first + chunks.begin * elements).data, chunks.size, elements,
                            first.data, vectors[task].size);
    });
  });
  const Team storing = team.for_bytes(elements * job_.element_bytes());
  const Reduction stores = shared_out(reduction_, job_, storing.working, 1);
  for_each_task(count_shares(stores), storing, [&](Index task) {
    WeightShare share = take_share(stores, task);
    run.locate(0, share);
    run.store(share);
  });
}

bool OrderedSums::run(const View& weights, const View& bias, Team team,
                      const MakeReducer& make) const {
  const Scratch shared(Scratch::Kind::shared, shared_sizes(), job_.kernels.dtype);
  Reduction r = shared_out(reduction_, job_, team.working, chunks_);
  Run run{job_.kernels, weights, bias, make, r, fit_to_shares(r), shared[0]};
  run_tasks<Worker>(chunks_ * count_shares(r), team, chunks_, run);
  if (run.finite && chunks_ > 1) merge_chunks(run, team);
  return run.finite;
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
