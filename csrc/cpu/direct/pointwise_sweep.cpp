// Both gradients of a thin pointwise layer in one sweep, which reads the output's gradient once.
// The weights in hand, and their sums, stay in L2.
//
// The job's vectors are those of the input gradient. The weight gradient's run across the channels
// of one side, and the other side is broadcast from wherever it lies.
#include <algorithm>
#include <vector>

#include "cpu/direct/direct.h"
#include "cpu/direct/sparsity.h"
#include "cpu/driver/fusing_driver.h"
#include "cpu/driver/grid.h"
#include "cpu/driver/halo.h"
#include "cpu/driver/ordered_sums.h"
#include "cpu/runtime/trace.h"
#include "cpu/tile/prefetch.h"

namespace tileconv::cpu {
namespace {

// A box of all three tensors. They share L2 with those of the next box.
constexpr Index kTileBytes = 256 << 10;
constexpr Index kMostWeightBytes = 128 << 10;
// Beyond that a sweep is no faster than two passes, but a correction still spares a third.
constexpr Index kMostCorrectedWeightBytes = 288 << 10;
constexpr Index kLeastSlice = 128;  // Of the input channels.
constexpr Index kMostListed = 2048;

constexpr Rate kFma{"fma", 1};

enum Buffer : std::uint8_t { kX, kY, kYChannels, kXGradient, kWeights, kSums, kBiasSums };

bool has_vectors(const Job& job, const TensorLayout& tensor, VectorAxis vectors) {
  const bool by_position = vectors == VectorAxis::positions;
  return job.has_compute_type() &&
         (by_position ? tensor.stride[kWidth] : tensor.channel_stride) == 1 &&
         (by_position ? tensor.size[kWidth] : tensor.channels) % job.kernels.lanes == 0;
}

Sparsity sparsity_of_sums(const Job& job) {
  return sparsity_of(job, Zeros::along_rows, job.correlation.output, job.densities.x,
                     job.correlation.input);
}

// For one position of the weight gradient, with vectors across the channels of x or of y.
Cost cost_of_sums(Job job, bool across_inputs) {
  const Sparsity sparsity = across_inputs ? Sparsity() : sparsity_of_sums(job);
  job.vectors = VectorAxis::channels;
  const TensorLayout &x = job.correlation.output, &y = job.correlation.input;
  const TensorLayout& tensor = across_inputs ? x : y;
  const double rows = real((across_inputs ? y : x).channels), columns = channel_blocks(job, tensor);
  const Cost products =
      rows * columns *
      sparsity.fma_or(fma_slowdown(job, rows, columns, broadcast_load(job, columns)) * kFma);
  return has_vectors(job, tensor, job.vectors) ? products : products + move_blocks(job, tensor, 1);
}

bool sums_across_inputs(const Job& job) {
  return cost_of_sums(job, true).cycles() < cost_of_sums(job, false).cycles();
}

// The input gradient sums over all output channels, so only the input channels are shared out.
Reduction shares_of(const Job& job) {
  const Problem& problem = job.problem;
  // A correction of a thin output is cheap to repeat, so a wide input may then go in slices.
  const Index slice =
      fitted_to_cache(job, kMostWeightBytes) / (problem.out_channels * job.element_bytes());
  const bool slices =
      job.corrects && problem.in_channels > problem.out_channels && slice >= kLeastSlice;
  return {.taps = {1, 1, 1},
          .groups = Split(1, 1),
          .outputs = Split(problem.out_channels, problem.out_channels),
          .inputs = slices ? Split(problem.in_channels, job.kernels.lanes, slice)
                           : Split(problem.in_channels, job.kernels.lanes)};
}

// How a product sees one of the large tensors.
struct Access {
  Buffer buffer;
  bool in_place;
  TileLayout layout;
};

class PointwiseSweep final : public FusingDriver {
 public:
  using FusingDriver::FusingDriver;

  Plan describe() const override { return sums_.describe(grid_.describe() + " positions"); }
  Fusible fusible() const override {
    return {.prologue = can_mirror(x_, x_tensor_) && x_gradient_.in_place,
            .correction = job_.corrects && can_mirror(y_, y_tensor_)};
  }
  bool run_fused(const Fusion& fusion, const Operands& operands, Address /*packed*/,
                 Team team) const override;

 private:
  class Reducer;

  bool can_mirror(const Access& access, const TensorLayout& tensor) const {
    return access.in_place && !job_.by_position() && TileNorm::suits(job_.kernels, tensor) &&
           mirrored_elements(tensor, grid_.largest()) > 0;
  }
  Grid choose_grid() const {
    // A correction reads two tensors, and writes a tile.
    const Index bytes = (2 * inputs_ + (job_.corrects ? 3 : 1) * outputs_) * job_.element_bytes();
    return Grid({.extents = job_.correlation.extents(),
                 .staged = [](const Coordinates& box) { return box; },
                 .own_cost = real(std::max(bytes, kTileBytes / kMostListed)),
                 .budget = real(fitted_to_cache(job_, kTileBytes)),
                 .wanted_boxes = wanted_chunks(job_, shares_of(job_)),
                 .planar = job_.correlation.planar(),
                 .width_unit = lanes_});
  }
  // Across positions, the input gradient takes rows of whole vectors.
  Coordinates filled_up(Coordinates size) const {
    if (job_.by_position()) size[kWidth] = round_up(size[kWidth], lanes_);
    return size;
  }
  Access vectors_of(const TensorLayout& tensor, VectorAxis vectors, Buffer buffer) const {
    const Blocking blocking = blocking_for(vectors, lanes_);
    if (has_vectors(job_, tensor, vectors)) return {buffer, true, {blocking, tensor}};
    return {buffer,
            false,
            {blocking, 1, tensor.channels, filled_up(grid_.largest()), job_.kernels.dtype}};
  }
  Reduction reduction() const {
    Reduction whole = shares_of(job_);
    whole.boxes = grid_.count();
    whole.buffers = {
        fusible().prologue ? mirrored_elements(x_tensor_, grid_.largest()) : x_.layout.elements,
        fusible().correction ? mirrored_elements(y_tensor_, grid_.largest()) : y_.layout.elements,
        y_of_sums_.buffer == kY ? 0 : y_of_sums_.layout.elements,
        x_gradient_.layout.elements,
        weights_.elements,
        (across_inputs_ ? outputs_ : inputs_) * sum_stride_,
        outputs_ * lanes_};
    return whole;
  }

  const Index lanes_ = job_.kernels.lanes;
  const TensorLayout &x_tensor_ = job_.correlation.output, &y_tensor_ = job_.correlation.input;
  const Index inputs_ = shares_of(job_).inputs.largest(), outputs_ = y_tensor_.channels;
  const bool across_inputs_ = sums_across_inputs(job_);
  const Zeros zeros_of_x_ = across_inputs_ ? Zeros::multiplied : sparsity_of_sums(job_).zeros;
  const Zeros zeros_of_y_ = sparsity_of(job_).zeros;
  const Grid grid_ = choose_grid();
  const Access x_ = !across_inputs_ && job_.has_compute_type()
                        ? Access{kX, true, {{}, x_tensor_}}
                        : vectors_of(x_tensor_, VectorAxis::channels, kX);
  const Access y_ = vectors_of(y_tensor_, job_.vectors, kY);
  const Access y_of_sums_ = across_inputs_ || !job_.by_position()
                                ? y_
                                : vectors_of(y_tensor_, VectorAxis::channels, kYChannels);
  const Access x_gradient_ =
      vectors_of(x_layout(job_.problem, job_.problem.x_gradient), job_.vectors, kXGradient);
  const TileLayout weights_{job_.blocking(), 1, inputs_, {outputs_, 1, 1, 1}, job_.kernels.dtype};
  // Until a chunk's last box, its sums lie in a row for each channel that is broadcast.
  const Index sum_stride_ = staggered(across_inputs_ ? inputs_ : outputs_, job_.kernels.dtype);
  const Step sum_steps_ = across_inputs_ ? Step{1, sum_stride_} : Step{sum_stride_, 1};
  const OrderedSums sums_{job_, reduction()};
};

class PointwiseSweep::Reducer final : public BoxReducer {
 public:
  Reducer(const PointwiseSweep& plan, const Fusion& fusion, const Operands& operands,
          const Scratch& scratch)
      : plan_(plan),
        prologue_(fusion.prologue),
        correction_(fusion.correction),
        views_(job_.views(operands)),
        x_(plan.x_tensor_, operands.read.x),
        scratch_(scratch) {
    note(plan.y_.in_place ? "sweep in place" : "sweep staged");
    note(plan.across_inputs_ ? "sums across inputs" : "sums across outputs");
  }

  bool add(Index box_index, const WeightShare& share, Start start) override {
    const Box box = plan_.grid_[box_index];
    const Box filled{box.origin, plan_.filled_up(box.size)};
    const Region of_x = box_region(kGroup, share.inputs, box);
    if (start == Start::zero) begin_chunk(share);
    if (box.size != listed_size_) list_box(listed_size_ = box.size);
    traffic_.prefetch = prefetch_next(box_index, share, of_x);

    const Tile y =
        stage(views_.input, box_region(kGroup, share.outputs, filled), plan_.y_, correction_);
    const Tile y_of_sums =
        plan_.y_of_sums_.buffer == kY
            ? y
            : stage(views_.input, box_region(kGroup, share.outputs, box), plan_.y_of_sums_);
    multiply(sums_, stage(x_, of_x, plan_.x_, prologue_).data, y_of_sums.data, scratch_[kSums],
             start);
    if (share.bias.data) add_bias(y, filled.size, share);
    if (box_index + 1 == share.boxes.end()) end_chunk(share);

    Tile result = tile_of(views_.output, of_x, plan_.x_gradient_);
    if (prologue_ != nullptr && streams_) result.data = scratch_[kX];  // The gate streams it.
    multiply(gradient_, y.data, weights_.data, result.data, Start::zero);
    if (!plan_.x_gradient_.in_place) store_tile(kernels_, views_.output, of_x, result, traffic_);
    if (prologue_ != nullptr) {
      prologue_->gate(x_, of_x, {result.data, result.layout.stride, views_.output.data},
                      share.boxes.begin, {traffic_.prefetch, streams_});
    }
    if (streams_) finish_streaming();
    return true;
  }

 private:
  static constexpr Range kGroup{0, 1};

  // Of a product. The first factor is broadcast, unless the two are exchanged.
  struct Tables {
    bool exchanged;
    Zeros zeros;
    std::vector<Line> first, second;
    std::vector<Step> steps;
  };

  Tile tile_of(const View& view, const Region& region, const Access& access) const {
    if (!access.in_place) return {access.layout, scratch_[access.buffer]};
    const auto [n, d, h, w] = region.runs;
    return Tile{access.layout, view.data}.from(0, region.channels.begin,
                                               {n.first, d.first, h.first, w.first});
  }
  Tile stage(const View& view, const Region& region, const Access& access,
             const TileNorm* norm = nullptr) const {
    if (norm != nullptr) {
      norm->load(view, region, scratch_[access.buffer], view.stride, traffic_.prefetch);
      return {access.layout, scratch_[access.buffer]};
    }
    const Tile tile = tile_of(view, region, access);
    if (!access.in_place) load_tile(kernels_, view, region, tile, traffic_);
    return tile;
  }

  void begin_chunk(const WeightShare& share) {
    load_tile(kernels_, views_.weights,
              weight_region(views_.weights, kGroup, share.inputs, share.outputs), weights_);
    zero_elements(scratch_[kBiasSums], plan_.outputs_ * lanes_);
    const auto list = [](auto& table, Range channels, Index step, auto entry) {
      table.clear();
      for (Index i = 0; i < channels.size; i += step) table.push_back(entry(i));
    };
    list(sums_.first, share.inputs, sums_.exchanged ? lanes_ : 1,
         [&](Index i) { return Line{plan_.x_.layout.offset(0, i), i * plan_.sum_steps_.a}; });
    list(sums_.second, share.outputs, sums_.exchanged ? 1 : lanes_, [&](Index o) {
      return Line{plan_.y_of_sums_.layout.offset(0, o), o * plan_.sum_steps_.b};
    });
    const Index unit = job_.blocking().channel_unit();
    list(gradient_.second, share.inputs, unit, [&](Index i) {
      return Line{weights_.layout.offset(0, i), plan_.x_gradient_.layout.offset(0, i)};
    });
    list(gradient_.steps, share.outputs, 1, [&](Index o) {
      const Index in_y = plan_.y_.layout.offset(0, o);
      return gradient_.exchanged ? Step{o, in_y} : Step{in_y, o * unit};
    });
  }

  void list_box(const Coordinates& size) {
    const Coordinates &x = plan_.x_.layout.stride, &y = plan_.y_of_sums_.layout.stride;
    list_positions(size, sums_.exchanged ? y : x, sums_.exchanged ? x : y, 1, sums_.steps);
    list_positions(plan_.filled_up(size), plan_.y_.layout.stride, plan_.x_gradient_.layout.stride,
                   job_.by_position() ? lanes_ : 1, gradient_.first);
  }

  void multiply(const Tables& tables, Address first, Address second, Address result,
                Start start) const {
    const std::vector<Line>& rows = tables.exchanged ? tables.second : tables.first;
    const std::vector<Line>& columns = tables.exchanged ? tables.first : tables.second;
    kernels_.multiply({.a = (tables.exchanged ? second : first).data,
                       .b = (tables.exchanged ? first : second).data,
                       .c = result.data,
                       .rows = rows.data(),
                       .row_count = std::ssize(rows),
                       .columns = columns.data(),
                       .column_count = std::ssize(columns),
                       .steps = tables.steps.data(),
                       .step_count = std::ssize(tables.steps),
                       .start = start,
                       .prefetch = traffic_.prefetch,
                       .streams = streams_ && prologue_ == nullptr && &tables == &gradient_,
                       .zeros = tables.zeros});
  }

  // Across positions, each channel has a vector of sums until the chunk ends.
  void add_bias(const Tile& y, Coordinates size, const WeightShare& share) const {
    if (!job_.by_position()) return add_to_bias(kernels_, y, size, 1, plan_.outputs_, share.bias);
    size[kWidth] /= lanes_;
    const Coordinates stride = scaled(y.layout.stride, {1, 1, 1, lanes_});
    for (Index o = 0; o < plan_.outputs_; ++o)
      kernels_.add_box(y.at(0, o).data, size.data(), stride.data(),
                       (scratch_[kBiasSums] + o * lanes_).data);
  }

  void end_chunk(const WeightShare& share) const {
    const View sums({.dtype = kernels_.dtype,
                     .groups = 1,
                     .channels = plan_.outputs_,
                     .channel_stride = plan_.sum_steps_.b,
                     .size = {share.inputs.size, 1, 1, 1},
                     .stride = {plan_.sum_steps_.a}},
                    scratch_[kSums].data);
    load_tile(kernels_, sums, weight_region(sums, kGroup, share.outputs, {0, share.inputs.size}),
              share.weights);
    if (share.bias.data && job_.by_position())
      kernels_.add_lanes(scratch_[kBiasSums].data, share.bias.data.data, plan_.outputs_);
  }

  Prefetch* prefetch_next(Index box_index, const WeightShare& share, const Region& of_x) {
    const Box next = plan_.grid_[std::min(box_index + 1, plan_.grid_.count() - 1)];
    prefetch_.clear();
    if (!streams_) prefetch_.add(views_.output, of_x);
    const Region of_y = box_region(kGroup, share.outputs, next);
    prefetch_.add(views_.input, of_y);
    if (correction_ != nullptr) prefetch_.add(correction_->y(views_.input), of_y);
    prefetch_.add(x_, box_region(kGroup, share.inputs, next));
    Index fmas =
        2 * share.inputs.size * (share.outputs.size + (prologue_ != nullptr ? kFmasOfNorm : 0));
    if (correction_ != nullptr) fmas += share.outputs.size * kFmasOfNorm;
    return prefetch_.spread_over(volume(listed_size_) * fmas / lanes_);
  }

  const PointwiseSweep& plan_;
  Prologue* const prologue_;
  const Correction* const correction_;
  const Job& job_ = plan_.job_;
  const Kernels& kernels_ = job_.kernels;
  const Index lanes_ = kernels_.lanes;
  const Views views_;  // Of the input gradient.
  const View x_;
  const Scratch& scratch_;
  const Tile weights_{plan_.weights_, scratch_[kWeights]};
  // x times y, and y times the weights.
  Tables sums_{plan_.across_inputs_, plan_.zeros_of_x_},
      gradient_{job_.by_position(), plan_.zeros_of_y_};
  const bool streams_ =
      plan_.x_gradient_.in_place && stores_once(plan_.zeros_of_y_, plan_.outputs_) &&
      worth_streaming(kernels_, views_.output, prologue_ == nullptr && !job_.by_position());
  Coordinates listed_size_{};
  PrefetchQueue prefetch_;
  Traffic traffic_;
};

bool PointwiseSweep::run_fused(const Fusion& fusion, const Operands& operands, Address /*packed*/,
                               Team team) const {
  const Problem& problem = job_.problem;
  return sums_.run({weight_layout(problem, problem.w_gradient), operands.written.w},
                   {bias_layout(problem, problem.out_channels), operands.written.bias}, team,
                   [&](const Scratch& scratch, const Reduction&) {
                     return std::make_unique<Reducer>(*this, fusion, operands, scratch);
                   });
}

std::optional<Estimate> estimate(const Job& job) {
  const TensorLayout &x = job.correlation.output, &y = job.correlation.input;
  const Index lanes = job.kernels.lanes;
  const double weights =
      real(round_up(shares_of(job).inputs.largest(), lanes)) * real(round_up(y.channels, lanes));
  // On a single position, the input gradient of a larger kernel can be pointwise too.
  if (!job.correlation.pointwise() || job.problem.taps() > 1 || x.groups > 1 ||
      job.by_position() == y.channels_last() ||
      weights * real(job.element_bytes()) >
          real(job.corrects ? fitted_to_cache(job, kMostCorrectedWeightBytes) : kMostWeightBytes)) {
    return std::nullopt;
  }
  Job planned = job;
  const Cost cost = direct_products(job, false) + direct_staging(job) +
                    real(volume(x.size)) * cost_of_sums(job, sums_across_inputs(job));
  planned.cycles = cost.cycles();
  // Two passes can share out the output channels too. A correction is worth half of the tasks.
  const Reduction shares = shares_of(job);
  if ((job.corrects ? 2 : 1) * wanted_chunks(planned, shares) * shares.inputs.finest_pieces() <
      wanted_tasks(planned.cycles)) {
    return std::nullopt;
  }
  return Estimate{cost};
}

}  // namespace

const Implementation kPointwiseSweep = {estimate, make_driver<PointwiseSweep>};

}  // namespace tileconv::cpu
