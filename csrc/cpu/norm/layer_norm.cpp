#include "cpu/norm/layer_norm.h"

#include <algorithm>

#include "cpu/kernels/isa.h"
#include "cpu/norm/values.h"
#include "cpu/runtime/scratch.h"
#include "cpu/runtime/threads.h"
#include "cpu/runtime/trace.h"

namespace tileconv::cpu {
namespace {

enum Buffer : std::uint8_t { kX, kGrad, kResult, kSums };

constexpr Index kPatchElements = 2048;  // They stay in L1 between the passes over them.
constexpr Index kMostCells = 64, kLeastCellElements = 16 << 10;
constexpr Index kLeastSummedRows = 8;  // So that the cells' sums are smaller than the tensor.
constexpr Index kRowsInSum = 64;       // In the compute type, before they are added in double.

// What the threads of one pass share. Cells of rows depend on the shape alone.
struct LayerPass {
  LayerPass(const LayerNorm& norm, const Execution& execution, const void* x, const void* grad,
            void* result)
      : norm(norm),
        kernels(kernels_for(execution.isa, norm.dtype)),
        x(x, norm.dtype),
        grad(grad, norm.dtype),
        result(result, norm.dtype),
        cells(norm.rows, 1,
              std::max({ceil_div(norm.rows, kMostCells), kLeastCellElements / norm.length,
                        grad != nullptr ? kLeastSummedRows : 1})),
        parameters(2 * norm.length * element_bytes(kernels.dtype)),
        cell_sums(grad != nullptr ? cells.pieces() * 2 * norm.length : 0) {
    write_values(read_values(norm.weight, norm.length, 1), parameter(0));
    write_values(read_values(norm.bias, norm.length), parameter(1));
  }

  Address parameter(Index which) const {
    return Address(parameters.data(), kernels.dtype) + which * norm.length;
  }

  const LayerNorm& norm;
  const Kernels& kernels;
  const Address x, grad, result;  // With `grad`, it is the backward pass.
  const Split cells;
  std::vector<std::byte> parameters;
  std::vector<double> cell_sums;  // For each cell: the weight's, and then the bias's.
};

class LayerWorker {
 public:
  explicit LayerWorker(LayerPass& pass) : pass_(pass) {}

  void run(Index cell) {
    for_each_block(pass_.cells[cell], kRowsInSum, [&](Range summed) {
      if (pass_.grad) std::fill(sums(0).data, sums(2).data, std::byte{0});
      for_each_block(summed, patch_rows_, [&](Range rows) { run_patch(rows); });
      for (Index which = 0; which < 2 && pass_.grad; ++which) {
        double* total = &pass_.cell_sums[(cell * 2 + which) * length_];
        for (const double value : read_values(sums(which), length_)) *total++ += value;
      }
    });
  }

 private:
  Address sums(Index which) const { return scratch_[kSums] + which * padded_length_; }

  void run_patch(Range rows) const {
    const auto rows_of = [&](Address whole, Buffer buffer) {
      return StagedRows{kernels_, whole ? whole + rows.begin * length_ : whole,
                        length_,  rows.size,
                        length_,  scratch_[buffer]};
    };
    const StagedRows result = rows_of(pass_.result, kResult);
    const Address statistics(pass_.norm.statistics, kernels_.dtype);
    const auto kernel = pass_.grad ? norms_.layer_backward : norms_.layer_forward;
    kernel({.rows = rows.size,
            .length = length_,
            .x = rows_of(pass_.x, kX).load(),
            .grad = rows_of(pass_.grad, kGrad).load(),
            .result = result.place(),
            .weight = pass_.parameter(0).data,
            .bias = pass_.parameter(1).data,
            .eps = pass_.norm.eps,
            .statistics = (statistics + rows.begin * kLayerStatistics).data,
            .weight_sums = sums(0).data,
            .bias_sums = sums(1).data});
    result.store();
  }

  LayerPass& pass_;
  const Kernels& kernels_ = pass_.kernels;
  const NormKernels& norms_ = norm_kernels_for(kernels_);
  const Index length_ = pass_.norm.length, padded_length_ = round_up(length_, kernels_.lanes);
  const Index patch_rows_ = std::max<Index>(1, kPatchElements / length_);
  const Index staged_ = pass_.norm.dtype == kernels_.dtype ? 0 : patch_rows_ * length_;
  const Scratch scratch_{
      Scratch::Kind::thread, {staged_, staged_, staged_, 2 * padded_length_}, kernels_.dtype};
};

void run_cells(LayerPass& pass, int threads) {
  const Index bytes = pass.norm.rows * pass.norm.length * element_bytes(pass.kernels.dtype);
  run_tasks<LayerWorker>(pass.cells.pieces(), Team(threads).for_bytes(bytes / 2), pass);
}

}  // namespace

void LayerNorm::forward(const void* x, void* result, const Execution& execution) const {
  note("layer norm forward");
  LayerPass pass(*this, execution, x, nullptr, result);
  run_cells(pass, execution.threads);
}

void LayerNorm::backward(const void* x, const void* grad, void* x_grad, Address weight_grad,
                         Address bias_grad, const Execution& execution) const {
  note("layer norm backward");
  LayerPass pass(*this, execution, x, grad, x_grad);
  run_cells(pass, execution.threads);
  const std::vector<double> sums = sum_of_rows(pass.cell_sums, 2 * length);
  write_values(std::span(sums).first(length), weight_grad);
  write_values(std::span(sums).last(length), bias_grad);
}

}  // namespace tileconv::cpu
