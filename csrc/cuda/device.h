// Everything that kernels ask of the hardware.
//
// The tests compile the same kernels against tests/cuda/emulator/cuda/device.h, which shadows this
// file. So no other header may use a CUDA built-in, and kernels reach memory only through the loads
// and stores here: that is how the emulator sees their bounds, alignment, banks and sectors.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>

#include "cuda/elements.h"

#define TILECONV_DEVICE __device__ __forceinline__
#define TILECONV_UNROLL _Pragma("unroll")
#define TILECONV_NO_UNROLL _Pragma("unroll 1")

namespace tileconv::cuda {

inline constexpr Index kMaxGridBlocks = (Index{1} << 31) - 1;

TILECONV_DEVICE unsigned thread_index() { return threadIdx.x; }
TILECONV_DEVICE void barrier() { __syncthreads(); }

TILECONV_DEVICE std::byte* shared_memory() {
  extern __shared__ uint4 dynamic_shared[];
  return reinterpret_cast<std::byte*>(dynamic_shared);
}

namespace detail {

// Moving a pack as this type keeps the compiler from splitting the access.
template <class V>
using Word = std::conditional_t<
    sizeof(V) == 16, uint4,
    std::conditional_t<sizeof(V) == 8, uint2,
                       std::conditional_t<sizeof(V) == 4, std::uint32_t, std::uint16_t>>>;

// By value: nvcc turns a memcpy that reads memory itself into loads of single bytes.
template <class To, class From>
TILECONV_DEVICE To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

TILECONV_DEVICE unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

template <class Kernel>
__global__ __launch_bounds__(Kernel::kThreads, Kernel::kResidentBlocks) void kernel(
    const __grid_constant__ typename Kernel::Arguments arguments, Index first_block) {
  Kernel::run(arguments, first_block + blockIdx.x);
}

}  // namespace detail

// Returns its argument, but hides where that came from. nvcc would sooner compute a value anew in
// each round of a loop than give it a register.
template <class V>
TILECONV_DEVICE V pinned(V value) {
  if constexpr (sizeof(V) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
  return value;
}

template <class V>
TILECONV_DEVICE V* pinned_shared(V* address) {
  return static_cast<V*>(__cvta_shared_to_generic(pinned(detail::shared_address(address))));
}

// Each access is of 2, 4, 8 or 16 bytes, and aligned to its size.
template <class V>
TILECONV_DEVICE V load_shared(const V* source) {
  return detail::same_bits<V>(*reinterpret_cast<const detail::Word<V>*>(source));
}

template <class V>
TILECONV_DEVICE void store_shared(V* target, const V& value) {
  *reinterpret_cast<detail::Word<V>*>(target) = detail::same_bits<detail::Word<V>>(value);
}

// Gives zeros unless `valid`. The running kernel must not write the source.
template <class V>
TILECONV_DEVICE V load_global(const V* source, bool valid = true) {
  detail::Word<V> word{};
  if (valid) word = __ldg(reinterpret_cast<const detail::Word<V>*>(source));
  return detail::same_bits<V>(word);
}

#define TILECONV_STORE(form, ...)                                                               \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p st.global." form "; }" ::"l"(address), \
               "r"(int{valid}), __VA_ARGS__                                                     \
               : "memory")

// In PTX, since nvcc splits a store into words if its address comes from integer arithmetic.
template <class V>
TILECONV_DEVICE void store_global(V* target, const V& value, bool valid = true) {
  const auto word = detail::same_bits<detail::Word<V>>(value);
  const std::size_t address = __cvta_generic_to_global(target);
  if constexpr (sizeof(V) == 16) {
    TILECONV_STORE("v4.b32 [%0], {%2,%3,%4,%5}", "r"(word.x), "r"(word.y), "r"(word.z),
                   "r"(word.w));
  } else if constexpr (sizeof(V) == 8) {
    TILECONV_STORE("v2.b32 [%0], {%2,%3}", "r"(word.x), "r"(word.y));
  } else if constexpr (sizeof(V) == 4) {
    TILECONV_STORE("b32 [%0], %2", "r"(word));
  } else {
    TILECONV_STORE("b16 [%0], %2", "h"(word));
  }
}

#undef TILECONV_STORE

// It is not atomic: no other thread of the running kernel may touch the target.
template <class S>
TILECONV_DEVICE void add_to_global(S* target, S value) {
  *target += value;
}

// Starts a copy from global to shared memory, of zeros unless `valid`. The block may read the
// target after this thread's commit_copies() and wait_copies(), and then a barrier. Before sm_80,
// and for two bytes, it goes through a register.
template <class T, int kCount>
TILECONV_DEVICE void copy_async(Pack<T, kCount>* target, const T* source, bool valid) {
#if __CUDA_ARCH__ >= 800
  if constexpr (constexpr int kBytes = sizeof(*target); kBytes > 2) {
    // .ca keeps the line in L1, where the next tap finds it.
    asm volatile(
        "cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(detail::shared_address(target)),
        "l"(__cvta_generic_to_global(source)), "n"(kBytes), "r"(valid ? kBytes : 0));
    return;
  }
#endif
  store_shared(target, load_global(reinterpret_cast<const Pack<T, kCount>*>(source), valid));
}

// Closes a group of copies, which may be empty.
TILECONV_DEVICE void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all of this thread's groups but the newest kPending.
template <int kPending>
TILECONV_DEVICE void wait_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

// ldmatrix, by a whole warp: four 8x8 matrices of 16-bit elements. Lane 8m + r points to row r of
// matrix m. Lane 4g + t gets, in registers[m], elements 2t and 2t + 1 of row g, or of column g if
// transposed.
template <bool kTransposed>
TILECONV_DEVICE void load_matrices(std::uint32_t (&registers)[4], const void* row) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(registers[0]), "=r"(registers[1]), "=r"(registers[2]), "=r"(registers[3])
                 : "r"(detail::shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(registers[0]), "=r"(registers[1]), "=r"(registers[2]), "=r"(registers[3])
                 : "r"(detail::shared_address(row))
                 : "memory");
  }
}

#define TILECONV_MMA(shape, type)                                           \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type      \
               ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])             \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// mma.sync, by a whole warp: C (16x8) += A (16 x two chunks) * B (two chunks x 8). With T = float,
// the factors are TF32. Lane 4g + t holds word t of a chunk in each register:
//
//   a[0], a[1]  rows g and g + 8 of A, first chunk     b0  column g of B, first chunk
//   a[2], a[3]  the same rows, second chunk            b1  the same column, second chunk
//   c[0], c[1]  columns 2t and 2t + 1 of row g         c[2], c[3]  those of row g + 8
template <class T>
TILECONV_DEVICE void multiply_matrices(float (&c)[4], const std::uint32_t (&a)[4], std::uint32_t b0,
                                       std::uint32_t b1) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<T, float>) TILECONV_MMA("m16n8k8", "tf32");
  if constexpr (std::is_same_v<T, BFloat16>) TILECONV_MMA("m16n8k16", "bf16");
  if constexpr (std::is_same_v<T, Float16>) TILECONV_MMA("m16n8k16", "f16");
#else
  // sm_75 multiplies float16 alone, a chunk at a time. The planner asks it for nothing else.
  if constexpr (!std::is_same_v<T, Float16>) __trap();
  TILECONV_UNROLL
  for (int half = 0; half < 2; ++half) {
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, "
        "{%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half == 0 ? b0 : b1));
  }
#endif
}

#undef TILECONV_MMA

// To nearest, ties away from zero. Tensor cores would truncate, which shrinks every product.
TILECONV_DEVICE std::uint32_t round_to_tf32(std::uint32_t bits) {
#if __CUDA_ARCH__ >= 800
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#endif
  return bits;
}

template <class T>
TILECONV_DEVICE Sum<T> widen(T value) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return __uint_as_float(static_cast<unsigned>(value.bits) << 16);
  } else if constexpr (std::is_same_v<T, Float16>) {
    return __half2float(__ushort_as_half(value.bits));
  } else {
    return value;
  }
}

// To nearest, ties to even.
template <class T>
TILECONV_DEVICE T narrow(Sum<T> value) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return {__bfloat16_as_ushort(__float2bfloat16_rn(value))};
  } else if constexpr (std::is_same_v<T, Float16>) {
    return {__half_as_ushort(__float2half_rn(value))};
  } else {
    return value;
  }
}

// The same for the elements that fill a word: one float, or two halves.
template <class T>
TILECONV_DEVICE void widen_word(std::uint32_t word, float* values) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    values[0] = __uint_as_float(word << 16);
    values[1] = __uint_as_float(word & 0xffff0000U);
  } else if constexpr (std::is_same_v<T, Float16>) {
    values[0] = __low2float(detail::same_bits<__half2>(word));
    values[1] = __high2float(detail::same_bits<__half2>(word));
  } else {
    values[0] = __uint_as_float(word);
  }
}

template <class T>
TILECONV_DEVICE std::uint32_t narrow_word(const float* values) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return detail::same_bits<std::uint32_t>(__floats2bfloat162_rn(values[0], values[1]));
  } else if constexpr (std::is_same_v<T, Float16>) {
    return detail::same_bits<std::uint32_t>(__floats2half2_rn(values[0], values[1]));
  } else {
    return __float_as_uint(values[0]);
  }
}

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next launch would report it again.
  throw std::runtime_error(std::string("tileconv: CUDA could not ") + action + ": " +
                           cudaGetErrorString(status));
}

// Queues Kernel::run(arguments, block) for `blocks` blocks from `first_block` on.
template <class Kernel>
void launch_grid(const typename Kernel::Arguments& arguments, Index first_block, Index blocks,
                 int shared_bytes, void* stream) {
  constexpr int kSharedBytesWithoutAsking = 48 * 1024;
  if (shared_bytes > kSharedBytesWithoutAsking) {
    // Always the same value, so that host threads can't lower it under each other.
    check(cudaFuncSetAttribute(detail::kernel<Kernel>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               Kernel::kMaxSharedBytes),
          "reserve shared memory");
  }
  detail::kernel<Kernel><<<static_cast<unsigned>(blocks), Kernel::kThreads, shared_bytes,
                           static_cast<cudaStream_t>(stream)>>>(arguments, first_block);
  check(cudaGetLastError(), "launch a kernel");
}

}  // namespace tileconv::cuda
