// Max, average and adaptive average pooling of dense tensors, and their gradients, as torch defines
// them. No result depends on the number of threads.
#pragma once

#include <cstdint>

#include "core/problem.h"
#include "cpu/kernels/kernels.h"

namespace tileconv::cpu {

enum class PoolKind : std::uint8_t { maximum, average, adaptive_average };

// Every size, and the number of taps of a window, lies between 1 and this.
inline constexpr Index kMaxPoolSize = INT32_MAX;

struct Pool {
  PoolKind kind = PoolKind::maximum;
  DType dtype = DType::float32;
  bool channels_last = false;  // Of all tensors. They are contiguous otherwise.
  Index batch = 1, channels = 1;
  // `pad` lies at both ends. Only a maximum is dilated. An adaptive pool reads the two lengths.
  std::array<Axis, kAxes> axes{};
  bool counts_padding = true;  // Towards the divisor of an average,
  Index divisor = 0;           // unless that is given here.

  Extents extents(Index Axis::* field) const {
    return {axes[0].*field, axes[1].*field, axes[2].*field};
  }
};

// What max pooling keeps for its gradient: each maximum's place in its window, in a byte if that
// has up to 256 places. Their order is private to the pool and the instruction set.
Index tap_bytes(const Pool& pool);

// `taps` may be null. A window that lies wholly in the padding gives -inf, and passes no gradient.
void pool_forward(const Kernels& kernels, const Pool& pool, const void* input, void* output,
                  void* taps, int threads);
void pool_backward(const Kernels& kernels, const Pool& pool, const void* output_gradient,
                   const void* taps, void* input_gradient, int threads);

// Writes each maximum's position within its plane of the input, as [batch][channel][output]. That
// of an empty window is the size of the plane.
void locate_maxima(const Kernels& kernels, const Pool& pool, const void* taps, Index* positions);

}  // namespace tileconv::cpu
