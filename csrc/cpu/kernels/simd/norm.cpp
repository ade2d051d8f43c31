// The kernels of kernels/norm.h.
//
// A patch is cut into strips: a few vectors that share their coefficients and their sums. The
// vectors of a strip lie far apart, so that each moves through memory as a stream of its own.
// Several streams are faster than one, and than any prefetching that we could do.
#include "cpu/kernels/norm.h"

#include "cpu/kernels/simd/activations.h"
#include "cpu/kernels/simd/lanes.h"
#include "cpu/kernels/simd/layer_norm.h"
#include "cpu/kernels/simd/multiply.h"

namespace tileconv::cpu::TILECONV_TARGET {
namespace {

// The steps of one vector wait for each other, so those of a strip's vectors are interleaved.
template <class T>
constexpr int kStripVectors = kIsSingle<T> ? 4 : 2;
constexpr Index kShortestStream = 32;  // In vectors.

template <class T>
struct Sums {
  Vector<T> sum, product;
};

template <class T, int kCount, class Lanes>
struct Strip {
  struct Vectors {
    Vector<T> each[kCount];
    TILECONV_INLINE Vector<T> operator[](int i) const { return each[i]; }
  };

  const Patch& patch;
  const Vector<T> (&coefficients)[kCoefficients];
  Index row, column, row_step, column_step;
  Lanes lanes;
  T slope;

  TILECONV_INLINE static Vectors map(auto function) {
    Vectors values;
    TILECONV_UNROLL
    for (int i = 0; i < kCount; ++i) values.each[i] = function(i);
    return values;
  }
  TILECONV_INLINE bool has(PatchTensor tensor) const {
    return patch.tensors[tensor].data != nullptr;
  }
  TILECONV_INLINE T* at(PatchTensor tensor, int i) const {
    const Rows& rows = patch.tensors[tensor];
    T* const first = static_cast<T*>(rows.data) + row * rows.stride + column;
    return first + i * (row_step * rows.stride + column_step);
  }
  TILECONV_INLINE Vectors load(PatchTensor tensor) const {
    return map([&](int i) TILECONV_INLINED { return lanes.load(at(tensor, i)); });
  }
  TILECONV_INLINE void store(PatchTensor tensor, const Vectors& values) const {
    if (kCount > 1 && kStreamsLines<T> && patch.tensors[tensor].streams) {
      TILECONV_UNROLL
      for (int i = 0; i < kCount; ++i) stream(at(tensor, i), values[i]);
      return;
    }
    TILECONV_UNROLL
    for (int i = 0; i < kCount; ++i) lanes.store(at(tensor, i), values[i]);
  }

  TILECONV_INLINE Vectors plus(PatchTensor optional, const Vectors& values) const {
    if (!has(optional)) return values;
    const Vectors terms = load(optional);
    return map([&](int i) TILECONV_INLINED { return values[i] + terms[i]; });
  }
  TILECONV_INLINE Vectors deviations() const {
    const Vectors x = load(kPatchX);
    return map([&](int i) TILECONV_INLINED { return x[i] - coefficients[kCenter]; });
  }
  TILECONV_INLINE Vectors affine(const Vectors& d) const {
    return map([&](int i) TILECONV_INLINED {
      return fma(d[i], coefficients[kScale], coefficients[kShift]);
    });
  }
  template <class F>
  TILECONV_INLINE Vectors gated(const Vectors& d) const {
    const Vectors grad = plus(kPatchResidual, load(kPatchGrad));
    if constexpr (requires { F::gate_by_result(grad[0], grad[0]); }) {
      if (has(kPatchResult)) {
        const Vectors result = load(kPatchResult);
        return map([&](int i) TILECONV_INLINED { return F::gate_by_result(grad[i], result[i]); });
      }
    }
    const Vectors z = affine(d);
    return map([&](int i) TILECONV_INLINED { return F::gate(grad[i], z[i], slope); });
  }
  TILECONV_INLINE void add_to(Sums<T>& sums, const Vectors& terms, const Vectors& factors) const {
    Vector<T> sum = lanes.only(terms[0]), product = lanes.only(terms[0] * factors[0]);
    TILECONV_UNROLL
    for (int i = 1; i < kCount; ++i) {
      sum += lanes.only(terms[i]);
      product = fma(lanes.only(terms[i]), lanes.only(factors[i]), product);
    }
    sums.sum += sum;
    sums.product += product;
  }
};

// A rule says what happens to a strip. It uses the first kUsed coefficients.
template <class T>
struct Moments {
  static constexpr int kUsed = kCenter + 1;
  static constexpr bool kSums = true;
  TILECONV_INLINE static void run(const auto& strip, Sums<T>& sums) {
    const auto d = strip.deviations();
    strip.add_to(sums, d, d);
  }
};

template <class T, class F, bool kNormalizes>
struct Apply {
  static constexpr int kUsed = kNormalizes ? kShift + 1 : 0;
  static constexpr bool kSums = false;
  TILECONV_INLINE static void run(const auto& strip, Sums<T>& /*sums*/) {
    const auto z = strip.plus(kPatchResidual,
                              kNormalizes ? strip.affine(strip.deviations()) : strip.load(kPatchX));
    strip.store(kPatchResult,
                strip.map([&](int i) TILECONV_INLINED { return F::value(z[i], strip.slope); }));
  }
};

template <class T, class F>
struct Gate {
  static constexpr int kUsed = kShift + 1;
  static constexpr bool kSums = true;
  TILECONV_INLINE static void run(const auto& strip, Sums<T>& sums) {
    const auto d = strip.deviations(), gated = strip.template gated<F>(d);
    strip.add_to(sums, gated, d);
    if (strip.has(kPatchGated)) strip.store(kPatchGated, gated);
    if (!strip.has(kPatchXGrad)) return;
    strip.store(kPatchXGrad, strip.map([&](int i) TILECONV_INLINED {
      return gated[i] * strip.coefficients[kScale];
    }));
  }
};

template <class T, class F>
struct Correct {
  static constexpr int kUsed = kCoefficients;
  static constexpr bool kSums = false;
  TILECONV_INLINE static void run(const auto& strip, Sums<T>& /*sums*/) {
    const auto d = strip.deviations(), gated = strip.template gated<F>(d);
    const Vector<T>* c = strip.coefficients;
    const auto corrected = strip.map([&](int i) TILECONV_INLINED {
      return fma(gated[i], c[kScale], fma(d[i], c[kTilt], c[kOffset]));
    });
    strip.store(kPatchXGrad, strip.plus(kPatchAddend, corrected));
  }
};

template <class T, class Rule>
TILECONV_INLINE void run_planar(const Patch& patch) {
  constexpr int kCount = kStripVectors<T>;
  const auto slope = static_cast<T>(patch.slope);
  const Index strips = patch.length / (kCount * kLanes<T>);
  const Index step = (strips < kShortestStream ? 1 : strips) * kLanes<T>;
  const Index advance = (strips < kShortestStream ? kCount : 1) * kLanes<T>;
  for (Index row = 0; row < patch.rows; ++row) {
    Vector<T> coefficients[kCoefficients];
    TILECONV_UNROLL
    for (int i = 0; i < Rule::kUsed; ++i) {
      coefficients[i] = splat(static_cast<const T*>(patch.coefficients[i])[row]);
    }
    Sums<T> sums{};
    for (Index strip = 0; strip < strips; ++strip) {
      Rule::run(
          Strip<T, kCount, AllLanes<T>>{
              patch, coefficients, row, strip * advance, 0, step, {}, slope},
          sums);
    }
    for (Index column = strips * kCount * kLanes<T>; column < patch.length; column += kLanes<T>) {
      Rule::run(
          Strip<T, 1, FirstLanes<T>>{
              patch, coefficients, row, column, 0, 0, {patch.length - column}, slope},
          sums);
    }
    if (Rule::kSums && patch.sums != nullptr) {
      patch.sums[row] += sum_of_lanes<T>(sums.sum);
      patch.products[row] += sum_of_lanes<T>(sums.product);
    }
  }
}

template <class T, class Rule, int kCount, class Lanes>
TILECONV_INLINE void run_column(const Patch& patch, Index row, Index row_step, Index vector,
                                Lanes lanes, T slope, Sums<T>* sums) {
  const Index column = vector * kLanes<T>;
  Vector<T> coefficients[kCoefficients];
  TILECONV_UNROLL
  for (int i = 0; i < Rule::kUsed; ++i) {
    coefficients[i] = load(static_cast<const T*>(patch.coefficients[i]) + column);
  }
  Rule::run(Strip<T, kCount, Lanes>{patch, coefficients, row, column, row_step, 0, lanes, slope},
            sums[Rule::kSums ? vector : 0]);
}

template <class T, class Rule>
TILECONV_INLINE void run_across_channels(const Patch& patch) {
  constexpr int kCount = kStripVectors<T>;
  const auto slope = static_cast<T>(patch.slope);
  const Index whole = patch.length / kLanes<T>,
              vectors = (patch.length + kLanes<T> - 1) / kLanes<T>;
  const Index strips = patch.rows / kCount;
  Sums<T> sums[Rule::kSums ? kMostPatchChannels / kLanes<T> : 1];
  for (Index v = 0; Rule::kSums && v < vectors; ++v) sums[v] = Sums<T>{};
  for (Index row = 0; row < strips; ++row) {
    prefetch_ahead(patch.prefetch, whole * kCount * kFmasOfNorm);
    for (Index v = 0; v < whole; ++v)
      run_column<T, Rule, kCount>(patch, row, strips, v, AllLanes<T>{}, slope, sums);
  }
  // What is left: the last rows, and the last lanes of the others.
  for (Index row = whole < vectors ? 0 : strips * kCount; row < patch.rows; ++row) {
    for (Index v = row < strips * kCount ? whole : 0; v < vectors; ++v) {
      run_column<T, Rule, 1>(patch, row, 0, v, FirstLanes<T>{patch.length - v * kLanes<T>}, slope,
                             sums);
    }
  }
  if (!Rule::kSums || patch.sums == nullptr) return;
  for (Index c = 0; c < patch.length; ++c) {
    patch.sums[c] += sums[c / kLanes<T>].sum[c % kLanes<T>];
    patch.products[c] += sums[c / kLanes<T>].product[c % kLanes<T>];
  }
}

template <class T, class Rule>
void run_patch(const Patch& given) {
  const Patch patch = given;  // No store can reach a copy, so it may stay in registers.
  patch.planar ? run_planar<T, Rule>(patch) : run_across_channels<T, Rule>(patch);
}

template <class T, int kKind = 0>
constexpr NormKernels with_activations(NormKernels kernels) {
  if constexpr (kKind == kActivationKinds) {
    return kernels;
  } else {
    using F = Function<T, static_cast<ActivationKind>(kKind)>;
    kernels.activations[kKind] = {run_patch<T, Apply<T, F, true>>, run_patch<T, Apply<T, F, false>>,
                                  run_patch<T, Gate<T, F>>, run_patch<T, Correct<T, F>>};
    return with_activations<T, kKind + 1>(kernels);
  }
}

template <class T>
constexpr NormKernels kKernels =
    with_activations<T>({run_patch<T, Moments<T>>, {}, layer_forward<T>, layer_backward<T>});

}  // namespace

extern const NormKernels kNormKernels[2];
constinit const NormKernels kNormKernels[2] = {kKernels<float>, kKernels<double>};

}  // namespace tileconv::cpu::TILECONV_TARGET
