// The forward pass or the input gradient. A task takes one box of some groups.
#include <algorithm>
#include <atomic>

#include "cpu/depthwise/depthwise.h"
#include "cpu/depthwise/ribbons.h"
#include "cpu/depthwise/tiles.h"
#include "cpu/driver/fusing_driver.h"
#include "cpu/driver/tasks.h"

namespace tileconv::cpu {
namespace {

enum Buffer : std::uint8_t { kInput, kOutput, kWeights, kBias };

class StencilCorrelate final : public FusingDriver {
 public:
  using FusingDriver::FusingDriver;

  Plan describe() const override {
    return {.tiles = tasks_.grid.describe() + " positions, " +
                     std::to_string(tiling_.groups.largest()) + " groups",
            .tasks = tasks_.shared_out(wanted_tasks(job_.cycles)).count(),
            .thread_bytes = scratch_bytes(buffers(false), job_.kernels.dtype)};
  }

  Fusible fusible() const override {
    return {.prologue = input_.takes_norm(),
            .moments = !job_.by_position() && job_.has_compute_type() &&
                       tasks_.has_enough_boxes(job_.cycles)};
  }
  bool run_fused(const Fusion& fusion, const Operands& operands, Address /*packed*/,
                 Team team) const override;

 private:
  class Worker;

  BufferSizes buffers(bool with_prologue) const {
    return {with_prologue ? tiling_.normed_elements(input_, tasks_.grid)
                          : tiling_.buffer_elements(input_, tasks_.grid),
            tiling_.buffer_elements(output_, tasks_.grid), weights_.elements, bias_.elements};
  }

  const StencilTiling tiling_{job_};
  const Footprint &input_ = tiling_.footprints[0], &output_ = tiling_.footprints[1];
  const Tasks tasks_{tiling_.choose_grid(1), tiling_.groups, Split(1, 1)};
  const TileLayout weights_ = tiling_.weights_layout(job_.correlation.weights);
  const TileLayout bias_ = tiling_.weights_layout(job_.correlation.bias);
};

class StencilCorrelate::Worker {
 public:
  Worker(const StencilCorrelate& plan, const Tasks& tasks, const Views& views, const Fusion& fusion,
         std::atomic<bool>& finite)
      : plan_(plan),
        tasks_(tasks),
        views_(views),
        prologue_(fusion.prologue),
        moments_(fusion.moments),
        finite_(finite) {
    for (const Tile& tile : {weights_, bias_}) zero_elements(tile.data, tile.layout.elements);
  }

  void run(Index number) {
    const Task task = tasks_[number], following = tasks_[std::min(number + 1, tasks_.count() - 1)];
    const Portion portion{task.groups, task.box}, next{following.groups, following.box};
    if (portion.groups != loaded_groups_) load_weights(portion.groups);
    queue_.clear();
    if (!output_.streams(views_.output))
      output_.prefetch_result(views_.output, portion, next, queue_);
    input_.prefetch_input(views_.input, portion, next, queue_);
    Prefetch* const prefetch =
        queue_.spread_over(plan_.tiling_.fmas_of(portion, prologue_ != nullptr));

    const Tile input = prologue_ != nullptr
                           ? activated_.load(*prologue_, views_.input, portion, prefetch)
                           : input_.load(views_.input, portion, scratch_[kInput], prefetch);
    const Tile output = output_.tile(views_.output, portion, scratch_[kOutput]);
    void* const moments =
        moments_ != nullptr ? moments_->of(task.box_number, task.groups.begin) : nullptr;
    ribbons_.run(kernels_.stencils->correlate, job_.correlation, portion.box,
                 {input, weights_, output, bias_, portion.groups.size, moments},
                 {prefetch, output_.in_place && output_.streams(views_.output)});
    output_.store(views_.output, portion, output, prefetch);
  }

 private:
  void load_weights(Range groups) {
    loaded_groups_ = groups;
    if (!load_finite_weights(kernels_, views_.weights, groups, weights_)) finite_ = false;
    if (views_.bias.data) load_tile(kernels_, views_.bias, box_region(groups, {0, 1}), bias_);
  }

  const StencilCorrelate& plan_;
  const Tasks& tasks_;
  const Views& views_;
  const Prologue* const prologue_;
  const Moments* const moments_;
  std::atomic<bool>& finite_;
  const Job& job_ = plan_.job_;
  const Kernels& kernels_ = job_.kernels;
  const Footprint &input_ = plan_.input_, &output_ = plan_.output_;
  const Scratch scratch_{Scratch::Kind::thread, plan_.buffers(prologue_ != nullptr),
                         kernels_.dtype};
  const Tile weights_{plan_.weights_, scratch_[kWeights]}, bias_{plan_.bias_, scratch_[kBias]};
  Range loaded_groups_;
  NormedTile activated_{input_, scratch_[kInput]};
  Ribbons ribbons_{job_};
  PrefetchQueue queue_;
};

bool StencilCorrelate::run_fused(const Fusion& fusion, const Operands& operands, Address /*packed*/,
                                 Team team) const {
  const Views views = job_.views(operands);
  const Tasks tasks = begin_tasks(tasks_, fusion.moments, team);
  std::atomic<bool> finite{true};
  run_tasks<Worker>(tasks.count(), team, *this, tasks, views, fusion, finite);
  return finite;
}

}  // namespace

const Implementation kStencilCorrelate = {estimate_stencil, make_driver<StencilCorrelate>};

}  // namespace tileconv::cpu
