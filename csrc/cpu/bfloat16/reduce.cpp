// The weight gradient: a product whose terms are the positions of a box, whose rows are taps and
// input channels, and whose columns are output channels.
//
// Pairs must be neighbours, so the input is staged in planes, and a few rows at a time are unfolded
// from them into L1. Then no term lies between the box's rows, where it could spread a NaN.
#include <algorithm>
#include <vector>

#include "cpu/bfloat16/bfloat16.h"
#include "cpu/driver/grid.h"
#include "cpu/driver/halo.h"
#include "cpu/driver/ordered_sums.h"
#include "cpu/runtime/trace.h"
#include "cpu/tile/prefetch.h"
#include "cpu/tile/strided_copy.h"

namespace tileconv::cpu {
namespace {

constexpr DType kType = DType::bfloat16;
constexpr Index kBytes = element_bytes(kType);
// With one tap, staging takes much of the time, and memory is faster in longer runs.
constexpr Index kInputsOfOneTap = 128;

enum Buffer : std::uint8_t { kHalo, kRows, kPanels, kOnes };

// OrderedSums lays the sums out in vectors of its job's kernels, which may be narrower than the
// unit's if that is a stand-in.
Kernels kernels_for_sums(const Job& job) {
  Kernels kernels = job.kernels;
  kernels.lanes = kSumLanes;
  kernels.add_rows = job.unit->add_rows;
  return kernels;
}

Job with_kernels(const Job& job, const Kernels& kernels) {
  Job result(kernels, job.problem, job.pass);
  result.cycles = job.cycles;
  return result;
}

class PairReduce final : public Driver {
 public:
  using Driver::Driver;

  Plan describe() const override {
    Plan plan = sums_.describe(grid_.describe() + " positions");
    plan.tiles += std::string(", on ") + unit_.name;
    return plan;
  }

  bool run(const Operands& operands, Address /*packed*/, Team team) const override;

 private:
  class Reducer;

  Reduction choose_shares() const {
    const Index outputs = std::min(job_.problem.out_channels, kMostSummedOutputs);
    const Index inputs = unit_.tile_bytes / (outputs * taps_ * job_.element_bytes());
    Reduction shares{.taps = job_.problem.extents(&Axis::kernel),
                     .groups = Split(job_.problem.groups, 1, 1)};
    split_weights(sums_job_, kPanelWidth, kMostSummedOutputs, kUnfoldedRows, inputs, shares);
    return shares;
  }

  // The budget is for so many positions of a pointwise layer. Halos leave fewer.
  Grid choose_grid() const {
    constexpr Index kOwnBytes = kMostSummedOutputs * kBytes;
    const auto halo_of = [this](const Coordinates& box) {
      return Halo::size_at_most(job_.correlation, box, true);
    };
    return Grid({.extents = job_.correlation.extents(),
                 .staged = halo_of,
                 .staged_cost = real(ic_block_ * kBytes),
                 .own_cost = kOwnBytes,
                 .budget = real(kSummedPositions * (kOwnBytes + ic_block_ * kBytes)),
                 .wanted_boxes = wanted_chunks(sums_job_, shares_),
                 .planar = true,
                 .width_unit = job_.correlation.pointwise() ? kMostDepth : 1});
  }

  // The buffers count float32 elements.
  Reduction reduction() const {
    Reduction whole = shares_;
    whole.boxes = grid_.count();
    whole.buffers = {taps_ > 1 ? planes_.elements : 0, rows_.elements,
                     ceil_div(shares_.outputs.largest(), kPanelWidth) * panel_values_, most_terms_};
    for (Index& size : whole.buffers) size = ceil_div(size * kBytes, job_.element_bytes());
    return whole;
  }

  const UnitKernels& unit_ = *job_.unit;
  const Kernels sums_kernels_ = kernels_for_sums(job_);
  const Job sums_job_ = with_kernels(job_, sums_kernels_);
  const Index taps_ = job_.correlation.taps();
  const Index ic_block_ =
      std::min(job_.problem.in_channels, taps_ > 1 ? kUnfoldedRows : kInputsOfOneTap);
  const Index taps_at_once_ = std::clamp<Index>(kUnfoldedRows / ic_block_, 1, taps_);
  const Reduction shares_ = choose_shares();
  const Grid grid_ = choose_grid();
  const Halo halo_{job_.correlation, grid_.largest(), true};
  const Halo prefetched_{job_.correlation, grid_.largest(), false};  // It has fewer regions.
  const TileLayout planes_{{}, 1, ic_block_, halo_.size(), kType};
  const std::vector<Step> tap_offsets_ = halo_.tap_offsets(job_.correlation, {}, planes_, {});
  const Index most_terms_ = round_up(volume(grid_.largest()), kMostDepth);
  const TileLayout rows_{{}, 1, ic_block_ * taps_at_once_, {1, 1, 1, most_terms_}, kType};
  const Index panel_values_ = most_terms_ * kPanelWidth;
  const OrderedSums sums_{sums_job_, reduction()};
};

class PairReduce::Reducer final : public BoxReducer {
 public:
  Reducer(const PairReduce& plan, const Views& views, const Scratch& scratch)
      : plan_(plan), views_(views), scratch_(scratch) {
    constexpr std::uint16_t kOne = 0x3f80;
    std::fill_n(reinterpret_cast<std::uint16_t*>(buffer(kOnes).data), plan.most_terms_, kOne);
  }

  bool add(Index box_index, const WeightShare& share, Start start) override {
    const Box box = plan_.grid_[box_index];
    if (box.size != size_) fit_to(box.size);
    if (start == Start::previous) note("pairs of several boxes");
    stage_gradient(share, box);
    if (share.bias.data) {  // The bias is a weight whose inputs are all one.
      const Line row{};
      multiply({.a = buffer(kOnes).data, .rows = &row, .row_count = 1, .start = Start::previous},
               share, share.bias);
    }
    for_each_block(share.inputs, plan_.ic_block_, [&](Range inputs) {
      const Tile planes = plan_.taps_ > 1 ? Tile{plan_.planes_, buffer(kHalo)} : rows_;
      Prefetch* const prefetch = prefetch_next(box_index, share, inputs);
      plan_.halo_.for_each_region(share.groups, inputs, box, [&](const Region& region) {
        load_tile(*unit_.moves, views_.input, region, planes, {prefetch});
      });
      for_each_block({0, plan_.taps_}, plan_.taps_at_once_, [&](Range taps) {
        if (plan_.taps_ > 1) unfold(inputs.size, taps);
        list_rows(inputs.size, taps, share.weights.layout);
        multiply({.a = rows_.data.data,
                  .rows = lines_.data(),
                  .row_count = std::ssize(lines_),
                  .start = start,
                  .prefetch = prefetch},
                 share, share.weights.from(0, 0, {inputs.begin - share.inputs.begin}));
      });
    });
    return true;
  }

 private:
  Address buffer(Buffer which) const { return {scratch_[which].data, kType}; }

  // The last step ends with zeros, on both sides.
  void fit_to(const Coordinates& size) {
    size_ = size;
    depth_ = std::min(round_up(volume(size), 2), kMostDepth);
    steps_.clear();
    for (Index k = 0; k < volume(size); k += depth_) steps_.push_back({k, k * kPanelWidth});
    rows_.layout.resize(size);
    for (Index row = 0; row < plan_.ic_block_ * plan_.taps_at_once_; ++row) {
      zero_elements(rows_.at(0, row) + volume(size), terms() - volume(size));
    }
  }
  Index terms() const { return std::ssize(steps_) * depth_; }

  void stage_gradient(const WeightShare& share, const Box& box) const {
    Tile panel{{{.width = kPanelWidth}, 1, kPanelWidth, size_, kType}, buffer(kPanels)};
    for_each_block(share.outputs, kPanelWidth, [&](Range outputs) {
      load_tile(*unit_.moves, views_.output, box_region(share.groups, outputs, box), panel);
      zero_elements(panel.data + volume(size_) * kPanelWidth,
                    (terms() - volume(size_)) * kPanelWidth);
      unit_.interleave(panel.data.data, terms());
      panel.data = panel.data + plan_.panel_values_;
    });
  }

  void unfold(Index channels, Range taps) const {
    note(taps.size > 1 ? "pairs of several unfolded taps" : "pairs of an unfolded tap");
    const TileLayout &from = plan_.planes_, &to = rows_.layout;
    TransferAxes axes;
    axes.fill({1, 0, 0});
    for (int a = 0; a < kCoordinates; ++a) axes[a] = {size_[a], from.stride[a], to.stride[a]};
    axes.back() = {channels, from.channel_stride, to.channel_stride};
    for (Index tap = 0; tap < taps.size; ++tap) {
      strided_copy(*unit_.moves, Direction::load,
                   buffer(kHalo) + plan_.tap_offsets_[taps.begin + tap].a,
                   rows_.at(0, tap * channels), axes);
    }
  }

  void list_rows(Index channels, Range taps, const TileLayout& sums) {
    lines_.clear();
    for (Index tap = taps.begin; tap < taps.end(); ++tap) {
      for (Index channel = 0; channel < channels; ++channel) {
        lines_.push_back({std::ssize(lines_) * rows_.layout.channel_stride,
                          channel * sums.stride[0] + tap * sums.stride[kWidth]});
      }
    }
  }

  // Fills in what all products of a box have in common.
  void multiply(PairProduct product, const WeightShare& share, const Tile& sums) const {
    product.row_stride = rows_.layout.channel_stride;
    product.b = buffer(kPanels).data;
    product.columns = share.outputs.size;
    product.panel_stride = plan_.panel_values_;
    product.steps = steps_.data();
    product.step_count = std::ssize(steps_);
    product.depth = depth_;
    product.c = sums.data.data;
    product.vector_stride = sums.layout.channel_stride;
    unit_.multiply(product);
  }

  // Queues the next input to be staged, and a part of the next box of the gradient.
  Prefetch* prefetch_next(Index box_index, const WeightShare& share, Range inputs) {
    const Index block = plan_.ic_block_;
    const Box next = plan_.grid_[std::min(box_index + 1, share.boxes.end() - 1)];
    prefetch_.clear();
    plan_.prefetched_.for_each_region(
        share.groups, next_block(inputs, block, share.inputs, share.inputs),
        inputs.end() == share.inputs.end() ? next : plan_.grid_[box_index],
        [&](const Region& region) { prefetch_.add(views_.input, region); });
    Range part = even_piece(share.outputs.size, ceil_div(share.inputs.size, block),
                            (inputs.begin - share.inputs.begin) / block);
    part.begin += share.outputs.begin;
    prefetch_.add(views_.output, box_region(share.groups, part, next));
    const Index values = inputs.size * terms();
    return prefetch_.spread_over(values / kPanelWidth * kFmasOfCopy +
                                 values * plan_.taps_ * ceil_div(share.outputs.size, kSumLanes) /
                                     unit_.terms_in_fma);
  }

  const PairReduce& plan_;
  const Views& views_;
  const Scratch& scratch_;
  const UnitKernels& unit_ = plan_.unit_;
  Tile rows_{plan_.rows_, buffer(kRows)};
  Coordinates size_{};
  Index depth_ = 0;
  std::vector<Step> steps_;
  std::vector<Line> lines_;
  PrefetchQueue prefetch_;
};

bool PairReduce::run(const Operands& operands, Address /*packed*/, Team team) const {
  const Views views = job_.views(operands);
  return sums_.run(views.weights, views.bias, team, [&](const Scratch& scratch, const Reduction&) {
    return std::make_unique<Reducer>(*this, views, scratch);
  });
}

}  // namespace

const Implementation kPairReduce = {estimate_pairs, make_driver<PairReduce>};

}  // namespace tileconv::cpu
