#include "cpu/winograd/flat_search.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numbers>
#include <span>

#include "cpu/driver/cost.h"

namespace tileconv::cpu {
namespace {

// Reads a group of a tensor as bit patterns, which serves every type of one size.
template <class Bits>
class Positions {
 public:
  Positions(const View& view, Index group)
      : view_(view), first_((view.data + group * view.group_stride).data) {}

  bool contains(const Coordinates& at) const {
    const auto within = [&](int a) { return at[a] >= 0 && at[a] < view_.size[a]; };
    return within(1) && within(2) && within(kWidth);
  }
  Bits bits(Index offset) const {
    Bits value;
    std::memcpy(&value, first_ + offset * Index{sizeof(Bits)}, sizeof(Bits));
    return value;
  }
  // Without the sign, since the two zeros are equal.
  Bits magnitude(Index offset) const { return static_cast<Bits>(bits(offset) << 1); }

  // Padding is zero.
  bool is_zero(const Coordinates& at) const {
    if (!contains(at)) return true;
    for (Index c = 0, offset = dot(at, view_.stride); c < view_.channels; ++c) {
      if (magnitude(offset + c * view_.channel_stride) != 0) return false;
    }
    return true;
  }
  // Values that differ only in their signs pass too.
  bool look_equal(const Coordinates& at, const Coordinates& other) const {
    if (!contains(at) || !contains(other)) return is_zero(at) && is_zero(other);
    const Index first = dot(at, view_.stride), second = dot(other, view_.stride);
    for (Index c = 0, offset = 0; c < view_.channels; ++c, offset += view_.channel_stride) {
      if (magnitude(first + offset) != magnitude(second + offset)) return false;
    }
    return true;
  }

 private:
  const View& view_;
  const std::byte* first_;
};

template <class Visit>
auto with_bits_of(DType dtype, Visit visit) {
  if (element_bytes(dtype) == 2) return visit(std::uint16_t{});
  return element_bytes(dtype) == 4 ? visit(std::uint32_t{}) : visit(std::uint64_t{});
}

Coordinates moved(Coordinates at, const Coordinates& by) {
  for (int a = 0; a < kCoordinates; ++a) at[a] += by[a];
  return at;
}

}  // namespace

template <class Bits>
class FlatRows::Search {
 public:
  Search(const Lattice& lattice, const View& input, Index group)
      : lattice_(lattice), input_(input), positions_(input, group) {}

  bool row_may_be_flat(std::span<const Index> columns, Coordinates at) const {
    const Coordinates& strides = lattice_.strides;
    const Coordinates distances = scaled(strides, input_.stride);
    const Index deeper = distances[1], down = distances[2], across = distances[kWidth];
    // To a neighbour in the padding, a position is equal only if it is zero.
    const bool has_down = at[2] + strides[2] < input_.size[2],
               has_deeper = at[1] + strides[1] < input_.size[1];
    const Index row = dot(at, input_.stride);
    return std::ranges::any_of(columns, [&](Index column) {
      const Index offset = row + column * input_.stride[kWidth];
      const Bits own = sample(offset);
      const bool has_right = column + strides[kWidth] < input_.size[kWidth];
      bool suspect = own == 0;
      if (has_right) suspect |= sample(offset + across) == own;
      if (has_down) suspect |= sample(offset + down) == own;
      if (has_down && has_right) suspect |= sample(offset + down + across) == own;
      if (has_down && column >= strides[kWidth]) suspect |= sample(offset + down - across) == own;
      if (has_deeper) suspect |= sample(offset + deeper) == own;
      at[kWidth] = column;
      return suspect && may_be_flat(at);
    });
  }

 private:
  // Of three channels: after a ReLU, fewer are often all zero.
  Bits sample(Index offset) const {
    return static_cast<Bits>((positions_.bits(offset) + positions_.bits(offset + second_) +
                              positions_.bits(offset + third_))
                             << 1);
  }

  // Whether `holds` is true at `at`, and for a kernel's length through it along each axis.
  template <class Holds>
  bool spans_a_window(const Coordinates& at, Holds holds) const {
    if (!holds(at)) return false;
    for (int a = kWidth; a > 0; --a) {
      Index length = 1;
      for (const Index step : {lattice_.dilations[a], -lattice_.dilations[a]}) {
        for (Coordinates next = at; length < lattice_.taps[a] && (next[a] += step, holds(next));)
          ++length;
      }
      if (length < lattice_.taps[a]) return false;
    }
    return true;
  }

  bool may_be_flat(const Coordinates& at) const {
    return spans_a_window(at, [&](const Coordinates& p) { return positions_.is_zero(p); }) ||
           std::ranges::any_of(kNeighbours, [&](const Coordinates& step) {
             const Coordinates distance = scaled(step, lattice_.strides);
             return spans_a_window(at, [&](const Coordinates& p) {
               return positions_.look_equal(p, moved(p, distance));
             });
           });
  }

  const Lattice& lattice_;
  const View& input_;
  const Positions<Bits> positions_;
  const Index second_ = input_.channels > 1 ? input_.channel_stride : 0;
  const Index third_ = input_.channels > 2 ? 2 * input_.channel_stride : 0;
};

FlatRows::FlatRows(const Job& job)
    : size_(job.correlation.input.size), rows_(index_of(job.problem.groups, {})) {
  for (int a = 1; a < kCoordinates; ++a) {
    const PhasedAxis& along = job.correlation.axes[a - 1];
    Index& taps = lattice_.taps[a] = along.taps;
    Index& dilation = lattice_.dilations[a] = 1;
    lattice_.strides[a] = along.stride();
    for (const AxisPhase& phase : along.phases) {
      taps = std::clamp<Index>(phase.axis.kernel, 1, taps);
      dilation = std::max(dilation, phase.axis.dilation);
    }
    // Those at the end serve the windows that reach into the padding there.
    for (Index at = 0; at < size_[a]; ++at) {
      if (at / dilation % taps == 0 || at >= size_[a] - dilation)
        lattice_.positions[a].push_back(at);
    }
  }
}

void FlatRows::search(const View& input, Range groups, const Box& box) {
  std::array<std::span<const Index>, kCoordinates> within;
  for (int a = 1; a < kCoordinates; ++a) {
    const std::vector<Index>& all = lattice_.positions[a];
    within[a] = {std::ranges::lower_bound(all, box.origin[a]),
                 std::ranges::lower_bound(all, box.origin[a] + box.size[a])};
  }
  with_bits_of(input.dtype, [&]<class Bits>(Bits) {
    for (Index group = groups.begin; group < groups.end(); ++group) {
      const Search<Bits> search(lattice_, input, group);
      for_each_position({box.size[0], std::ssize(within[1]), std::ssize(within[2]), 1},
                        [&](const Coordinates& i) {
                          const Coordinates row{box.origin[0] + i[0], within[1][i[1]],
                                                within[2][i[2]], 0};
                          if (search.row_may_be_flat(within[kWidth], row))
                            any_ = rows_[index_of(group, row)] = true;
                        });
    }
  });
}

bool FlatRows::look_common(const View& input) const {
  constexpr Index kSamples = 16, kEnough = 4;
  const std::vector<Index>&slices = lattice_.positions[1], &rows = lattice_.positions[2];
  const Index all = input.groups * size_[0] * std::ssize(slices) * std::ssize(rows);
  if (all == 0) return false;
  Index flat = 0;
  for (Index sample = 1; sample <= kSamples; ++sample) {
    // Multiples of the golden ratio fall on other rows in each image.
    auto digits = static_cast<Index>(std::fmod(std::numbers::phi * real(sample), 1) * real(all));
    Coordinates row{};
    row[2] = rows[take_digit(digits, std::ssize(rows))];
    row[1] = slices[take_digit(digits, std::ssize(slices))];
    row[0] = take_digit(digits, size_[0]);
    flat += with_bits_of(input.dtype, [&]<class Bits>(Bits) {
      return Search<Bits>(lattice_, input, digits).row_may_be_flat(lattice_.positions[kWidth], row);
    });
  }
  return flat >= kEnough;
}

bool reaches_every_tap(const Job& job, const Views& views) {
  const Problem& problem = job.problem;
  const Coordinates kernel = with_batch(1, problem.extents(&Axis::kernel));
  const Coordinates& size = views.output.size;
  const auto in_group = [&]<class Bits>(Index group, Bits) {
    const Positions<Bits> x(views.input, group), y(views.output, group);
    std::vector<Index> reached(volume(kernel));
    Index wanting = volume(kernel);
    for (Index number = 0; number < volume(size) && wanting > 0; ++number) {
      // From the middle of the first image on, since borders are often empty.
      Index digits = (number + volume(size) / size[0] / 2) % volume(size);
      Coordinates output{};
      for (int a = kWidth; a >= 0; --a) output[a] = take_digit(digits, size[a]);
      if (y.is_zero(output)) continue;
      auto count = reached.begin();
      for_each_position(kernel, [&](const Coordinates& tap) {
        Coordinates at = output;
        for (int a = 1; a < kCoordinates; ++a) {
          const Axis& axis = problem.axes[a - 1];
          at[a] = output[a] * axis.stride + shift_of(axis, tap[a]);
        }
        Index& terms = *count++;
        if (terms == kEnoughTerms || x.is_zero(at)) return;
        if (++terms == kEnoughTerms) --wanting;
      });
    }
    return wanting == 0;
  };
  for (Index group = 0; group < problem.groups; ++group) {
    if (!with_bits_of(problem.dtype, [&](auto bits) { return in_group(group, bits); }))
      return false;
  }
  return true;
}

}  // namespace tileconv::cpu
