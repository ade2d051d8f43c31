// The host's stand-in for csrc/cuda/device.h, which says what each function means.
#pragma once

#include <cstring>

#include "../../numbers.h"
#include "../machine.h"
#include "../matrix_instructions.h"

#define TILECONV_DEVICE inline
#define TILECONV_UNROLL
#define TILECONV_NO_UNROLL

namespace tileconv::cuda {

using emulator::Access;
using emulator::Where;

inline constexpr Index kMaxGridBlocks = (Index{1} << 31) - 1;

inline unsigned thread_index() { return emulator::running_thread; }
inline void barrier(Where where = Where::current()) { emulator::barrier(where); }
inline std::byte* shared_memory() { return emulator::shared_base; }

template <class V>
V pinned(V value) {
  return value;
}

template <class V>
V* pinned_shared(V* address) {
  return address;
}

template <class V>
V load_shared(const V* source, Where where = Where::current()) {
  emulator::check_shared(Access::read, source, sizeof(V), where);
  return *source;
}

template <class V>
void store_shared(V* target, const V& value, Where where = Where::current()) {
  emulator::check_shared(Access::write, target, sizeof(V), where);
  *target = value;
}

template <class V>
V load_global(const V* source, bool valid = true, Where where = Where::current()) {
  emulator::check_global(source, sizeof(V), valid, where);
  return valid ? *source : V{};
}

template <class V>
void store_global(V* target, const V& value, bool valid = true, Where where = Where::current()) {
  emulator::check_global(target, sizeof(V), valid, where);
  if (valid) *target = value;
}

template <class S>
void add_to_global(S* target, S value, Where where = Where::current()) {
  store_global(target, load_global(target, true, where) + value, true, where);
}

template <class T, int kCount>
void copy_async(Pack<T, kCount>* target, const T* source, bool valid,
                Where where = Where::current()) {
  using Piece = Pack<T, kCount>;
  // The manual makes no exception for a copy that reads nothing.
  if (reinterpret_cast<std::uintptr_t>(source) % sizeof(Piece) != 0) {
    emulator::fail("misaligned access", where);
  }
  const Piece piece = load_global(reinterpret_cast<const Piece*>(source), valid, where);
  emulator::check_shared(Access::copy, target, sizeof(Piece), where);
  emulator::start_copy(target, &piece, sizeof(Piece));
}

inline void commit_copies() { emulator::commit_copies(); }

template <int kPending>
void wait_copies() {
  emulator::wait_copies(kPending);
}

template <bool kTransposed>
void load_matrices(std::uint32_t (&registers)[4], const void* row, Where where = Where::current()) {
  emulator::check_shared(Access::read, row, kChunkBytes, where);
  emulator::LoadOperands operands{registers, row, kTransposed};
  emulator::join_warp(emulator::load_matrices, &operands, where);
}

template <class T>
void multiply_matrices(float (&c)[4], const std::uint32_t (&a)[4], std::uint32_t b0,
                       std::uint32_t b1, Where where = Where::current()) {
  if (emulator::settings.architecture < 80 && !std::is_same_v<T, Float16>) {
    emulator::fail("an mma that sm_75 lacks", where);
  }
  emulator::MultiplyOperands operands{test::kDTypeOf<T>, c, a, {b0, b1}};
  emulator::join_warp(emulator::multiply_matrices, &operands, where);
}

inline std::uint32_t round_to_tf32(std::uint32_t bits) {
  const bool finite = (bits & 0x7f800000U) != 0x7f800000U;
  return finite ? (bits + 0x1000U) & 0xffffe000U : bits;
}

template <class T>
Sum<T> widen(T value) {
  return test::decode(value);
}

template <class T>
T narrow(Sum<T> value) {
  return test::encode<T>(value);
}

template <class T>
void widen_word(std::uint32_t word, float* values) {
  for (const T value : std::bit_cast<std::array<T, sizeof(word) / sizeof(T)>>(word)) {
    *values++ = widen(value);
  }
}

template <class T>
std::uint32_t narrow_word(const float* values) {
  std::array<T, sizeof(std::uint32_t) / sizeof(T)> word;
  for (T& value : word) value = narrow<T>(*values++);
  return std::bit_cast<std::uint32_t>(word);
}

template <class Kernel>
void launch_grid(const typename Kernel::Arguments& arguments, Index first_block, Index blocks,
                 int shared_bytes, void* /*stream*/) {
  emulator::run_grid({blocks, Kernel::kThreads, shared_bytes, Kernel::kMaxSharedBytes},
                     [&](Index block) { Kernel::run(arguments, first_block + block); });
}

}  // namespace tileconv::cuda
