// A tensor for tests, whose first or last element lies against a page that can't be touched.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <new>
#include <vector>

#include "reference.h"

namespace tileconv::test {

struct Shape {
  std::array<Index, 2> outer_size, outer_stride;
  Extents size{1, 1, 1}, stride{};
};

inline Shape shape_of_x(const Problem& p) {
  return {{p.batch, p.groups * p.in_channels},
          {p.x.batch, p.x.channel},
          p.extents(&Axis::input),
          p.x.space};
}
inline Shape shape_of_y(const Problem& p) {
  return {{p.batch, p.groups * p.out_channels},
          {p.y.batch, p.y.channel},
          p.extents(&Axis::output),
          p.y.space};
}
inline Shape shape_of_w(const Problem& p) {
  return {{p.groups * p.out_channels, p.in_channels},
          {p.w.out, p.w.in},
          p.extents(&Axis::kernel),
          p.w.tap};
}
inline Shape shape_of_bias(Index channels) { return {{1, channels}, {0, 1}}; }

class GuardedTensor {
 public:
  // Each byte starts as 0xff, which is NaN in every type.
  GuardedTensor(DType dtype, const Shape& shape, bool guard_end) : dtype_(dtype) {
    for_each_index({1, shape.outer_size[0], shape.outer_size[1]}, [&](const Extents& outer) {
      const Index first = outer[1] * shape.outer_stride[0] + outer[2] * shape.outer_stride[1];
      for_each_index(shape.size, [&](const Extents& at) {
        offsets_.push_back(first + offset_of(at, shape.stride));
      });
    });
    if (!offsets_.empty()) {
      lowest_ = std::ranges::min(offsets_);
      span_ = std::ranges::max(offsets_) - lowest_ + 1;
    }
    const Index page = sysconf(_SC_PAGESIZE);
    const Index open_bytes = round_up(bytes(), page);
    mapped_bytes_ = open_bytes + 2 * page;
    void* mapping = mmap(nullptr, mapped_bytes_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) throw std::bad_alloc();
    mapping_ = static_cast<char*>(mapping);
    mprotect(mapping_ + page, open_bytes, PROT_READ | PROT_WRITE);
    // qemu's AVX2 faults on lanes that a load masks off, which no real CPU does.
    static const bool readable_end = std::getenv("READABLE_END_GUARD") != nullptr;
    for (const Index guard : {Index{0}, page + open_bytes}) {
      if (readable_end) mprotect(mapping_ + guard, page, PROT_READ);
    }
    first_ = mapping_ + page + (guard_end ? open_bytes - bytes() : 0);
    clear();
  }
  ~GuardedTensor() { munmap(mapping_, mapped_bytes_); }
  GuardedTensor(const GuardedTensor&) = delete;
  GuardedTensor& operator=(const GuardedTensor&) = delete;

  void* data() const { return first_ - lowest_ * element_bytes(dtype_); }
  const std::vector<Index>& offsets() const { return offsets_; }  // In the shape's order.
  Index lowest() const { return lowest_; }
  Index span() const { return span_; }

  double get(Index offset) const { return read_element(dtype_, data(), offset); }
  void set(Index offset, double value) { write_element(dtype_, data(), offset, value); }
  void clear() { std::memset(first_, 0xff, bytes()); }
  std::vector<char> snapshot() const { return {first_, first_ + bytes()}; }

  // Whether the gaps between the elements are as they began. Clears the elements.
  bool gaps_untouched() {
    const Index size = element_bytes(dtype_);
    for (const Index offset : offsets_) std::memset(first_ + (offset - lowest_) * size, 0xff, size);
    return std::all_of(first_, first_ + bytes(), [](char byte) { return byte == '\xff'; });
  }

 private:
  Index bytes() const { return span_ * element_bytes(dtype_); }

  DType dtype_;
  std::vector<Index> offsets_;
  Index lowest_ = 0, span_ = 0, mapped_bytes_ = 0;
  char* mapping_ = nullptr;
  char* first_ = nullptr;
};

}  // namespace tileconv::test
