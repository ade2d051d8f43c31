// One pass of one problem: random operands, and what a plain loop in float64 makes of them.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "guarded_tensor.h"
#include "random_problem.h"

namespace tileconv::test {

// Positive values make rounding errors add up. With integers, a result must be exact. Flat
// values are signed reals, with patches in which neighbours are equal or zero.
enum class Values : std::uint8_t { signed_reals, positive_reals, integers, non_finite, flat };

inline Values random_values(Random& random) {
  return random.pick({Values::signed_reals, Values::signed_reals, Values::positive_reals,
                      Values::integers, Values::non_finite});
}

// A tensor, and beside each element its value in float64: for a result, the sum of its terms.
class Operand : public GuardedTensor {
 public:
  Operand(DType dtype, const Shape& shape, bool guard_end)
      : GuardedTensor(dtype, shape, guard_end), dtype_(dtype), shape_(shape), sums_(span()) {}

  void fill(Random& random, Values values, bool with_non_finite, bool is_activation = false,
            double zeros = 0) {
    for (const Index offset : offsets()) {
      const double real = random.uniform();
      // Kept from zero, which would hide an infinity.
      const double signed_real = real + std::copysign(0.01, real);
      if (values == Values::integers) {
        set(offset, std::round(2 * real));
      } else {
        set(offset, values == Values::positive_reals ? std::abs(real) : signed_real);
      }
      if (zeros > 0 && std::abs(random.uniform()) < zeros) set(offset, 0.0 * real);
    }
    if (values == Values::flat && is_activation && span() > 0) {
      for (Index left = random.between(1, 4); left > 0; --left) paint_patch(random);
    }
    constexpr double kInfinity = std::numeric_limits<double>::infinity();
    for (Index left = random.between(1, 3); with_non_finite && span() > 0 && left > 0; --left) {
      const Index offset = offsets()[random.between(0, std::ssize(offsets()) - 1)];
      set(offset, random.pick({kInfinity, -kInfinity, std::nan("")}));
    }
    for (const Index offset : offsets()) sums_[offset - lowest()].value = get(offset);
  }

  double operator[](Index offset) const { return sums_[offset - lowest()].value; }

  void add(Index offset, double term) {
    sums_[offset - lowest()].value += term;
    sums_[offset - lowest()].size += std::abs(term);
  }

  // Calls visit(offset, channel) for each element of an activation.
  template <class Visit>
  void for_each_element(Visit visit) const {
    for (Index i = 0; i < std::ssize(offsets()); ++i) {
      visit(offsets()[i], i / volume(shape_.size) % shape_.outer_size[1]);
    }
  }

  // An error may be `bound` times the sizes of the element's terms, and one last place. Winograd's
  // error is that of its square, which may be larger than the element's own terms.
  void check(Values values, double bound, bool winograd) {
    double largest = 1;
    for (const Sum& sum : sums_) {
      if (std::isfinite(sum.size)) largest = std::max(largest, sum.size);
    }
    for (const Index offset : offsets()) {
      const Sum& sum = sums_[offset - lowest()];
      const double got = get(offset);
      const double wanted = rounded(dtype_, sum.value);
      if (got == wanted || (std::isnan(got) && std::isnan(wanted))) continue;
      if (std::isfinite(wanted) && (winograd || values != Values::integers)) {
        const double allowed = bound * (winograd ? 2 * largest : sum.size);
        if (std::abs(got - sum.value) <= allowed + last_place(dtype_, wanted)) continue;
      }
      throw std::runtime_error("offset " + std::to_string(offset) + " is " + std::to_string(got) +
                               ", not " + std::to_string(wanted));
    }
    if (!gaps_untouched()) throw std::runtime_error("a gap in the result was written");
  }

  // Where all channels of a group have the same terms as at a neighbour, `spacing` away, they must
  // have its bits. Where they have no term but zeros, they must be the bias.
  void check_flat(Index channels, const Extents& spacing, const Operand* bias) const {
    for_each_index({1, shape_.outer_size[0], shape_.outer_size[1] / channels}, [&](const Extents&
                                                                                       outer) {
      const auto in_all_channels = [&](auto holds) {
        for (Index channel = outer[2] * channels; channel < (outer[2] + 1) * channels; ++channel) {
          if (!holds(outer[1] * shape_.outer_stride[0] + channel * shape_.outer_stride[1], channel))
            return false;
        }
        return true;
      };
      for_each_index(shape_.size, [&](const Extents& at) {
        const Index own = offset_of(at, shape_.stride);
        const auto bias_of = [&](Index channel) { return bias != nullptr ? (*bias)[channel] : 0; };
        if (in_all_channels([&](Index i, Index c) {
              return sums_[i + own - lowest()].size == std::abs(bias_of(c));
            }) &&
            !in_all_channels([&](Index i, Index c) { return get(i + own) == bias_of(c); })) {
          throw std::runtime_error("a window of zeros doesn't give the bias");
        }
        for (const Extents& step :
             {Extents{0, 0, 1}, {0, 1, -1}, {0, 1, 0}, {0, 1, 1}, {1, 0, 0}}) {
          Extents next = at;
          bool inside = true;
          for (int a = 0; a < kAxes; ++a) {
            next[a] += step[a] * spacing[a];
            inside &= next[a] >= 0 && next[a] < shape_.size[a];
          }
          const Index other = offset_of(next, shape_.stride);
          if (inside && in_all_channels([&](Index i, Index) {
                return sums_[i + own - lowest()] == sums_[i + other - lowest()];
              }) &&
              !in_all_channels([&](Index i, Index) { return get(i + own) == get(i + other); })) {
            throw std::runtime_error("equal windows differ");
          }
        }
      });
    });
  }

  // For a weight gradient: a tap without a term in any channel must be zero.
  void check_unreached_taps() const {
    const Index taps = volume(shape_.size);
    for (Index tap = 0; tap < taps; ++tap) {
      bool reached = false, zero = true;
      for (Index i = tap; i < std::ssize(offsets()); i += taps) {
        reached |= sums_[offsets()[i] - lowest()].size > 0;
        zero &= get(offsets()[i]) == 0;
      }
      if (!reached && !zero) throw std::runtime_error("a tap without terms isn't zero");
    }
  }

 private:
  struct Sum {
    double value = 0, size = 0;
    bool operator==(const Sum&) const = default;
  };

  // In a box, each position copies a neighbour, or becomes a zero of either sign.
  void paint_patch(Random& random) {
    const Extents step =
        random.pick<Extents>({{}, {}, {0, 0, 1}, {0, 1, 0}, {0, 1, 1}, {0, 1, -1}, {1, 0, 0}});
    const bool everywhere = random.one_in(8);
    Extents begin{}, end = shape_.size;
    for (int a = 0; a < kAxes && !everywhere; ++a) {
      begin[a] = std::max<Index>(0, random.between(-3, shape_.size[a] - 1));
      end[a] = begin[a] + random.between(1, 12);
    }
    const Index spared = everywhere ? random.between(0, volume(shape_.size) - 1) : -1;
    for (Index plane = 0; plane < std::ssize(offsets()); plane += volume(shape_.size)) {
      Index position = 0;
      for_each_index(shape_.size, [&](const Extents& at) {
        const Index offset = offsets()[plane + position];
        bool inside = position++ != spared;
        for (int a = 0; a < kAxes; ++a) {
          inside &= at[a] >= begin[a] && at[a] < end[a] && at[a] >= step[a] &&
                    at[a] - step[a] < shape_.size[a];
        }
        if (inside)
          set(offset,
              step == Extents{} ? 0.0 * get(offset) : get(offset - offset_of(step, shape_.stride)));
      });
    }
  }

  DType dtype_;
  Shape shape_;
  std::vector<Sum> sums_;
};

struct PassCase {
  // `zeros` is their share in x and y.
  PassCase(Random& random, const Problem& p, Pass pass, Values values, double zeros = 0)
      : pass(pass),
        values(values),
        bound(p.dtype == DType::float64 ? 1e-13 : 1e-5),
        x(p.dtype, shape_of_x(p), !random.one_in(4)),
        w(p.dtype, shape_of_w(p), !random.one_in(4)),
        y(p.dtype, shape_of_y(p), !random.one_in(4)),
        bias(p.dtype,
             shape_of_bias(p.groups *
                           (pass == Pass::input_gradient ? p.in_channels : p.out_channels)),
             true),
        has_bias(random.one_in(2)) {
    // Padding counts as real zeros, which the reference skips, so nothing infinite may meet it.
    const bool non_finite = values == Values::non_finite;
    if (&result() != &x) x.fill(random, values, non_finite, true, zeros);
    if (&result() != &y)
      y.fill(random, values, non_finite && (!reduces() || !reads_padding(p)), true, zeros);
    if (reduces()) {
      for_each_term(p, [&](Index i, Index j, Index k) { w.add(j, x[i] * y[k]); });
      y.for_each_element([&](Index offset, Index channel) { bias.add(channel, y[offset]); });
      return;
    }
    const bool pointwise = std::ranges::all_of(p.axes, [](const Axis& axis) {
      return axis.kernel == 1 && axis.stride == 1 && axis.pad == 0 && axis.input == axis.output;
    });
    w.fill(random, values, non_finite && zeros > 0 && pointwise);
    bias.fill(random, values, false);
    if (pass == Pass::forward) {
      for_each_term(p, [&](Index i, Index j, Index k) { y.add(k, x[i] * w[j]); });
    } else {
      for_each_term(p, [&](Index i, Index j, Index k) { x.add(i, y[k] * w[j]); });
    }
    if (!has_bias) return;
    result().for_each_element(
        [&](Index offset, Index channel) { result().add(offset, bias[channel]); });
  }

  bool reduces() const { return pass == Pass::weight_gradient; }
  Operand& result() { return reduces() ? w : (pass == Pass::forward ? y : x); }

  // Throws std::runtime_error. A weight gradient's case wants the bias gradient too, whether or not
  // `has_bias` lets the pass itself write it.
  void check(bool winograd = false, bool tf32 = false) {
    constexpr double kTwoTf32Roundings = 0x1p-10;
    result().check(values, bound + (tf32 ? kTwoTf32Roundings : 0), winograd);
    if (reduces()) bias.check(values, bound, false);
  }

  Pass pass;
  Values values;
  double bound;
  Operand x, w, y, bias;
  bool has_bias;
};

}  // namespace tileconv::test
