// The stencil kernels of one instruction set. kernels/stencil.h has the contract.
#include "cpu/kernels/stencil.h"

#include "cpu/kernels/simd/lane_mask.h"
#include "cpu/kernels/simd/multiply.h"
#include "cpu/kernels/simd/padded_stencil.h"
#include "cpu/kernels/simd/stencil_walk.h"

namespace tileconv::cpu::TILECONV_TARGET {
namespace {

// The other half of the registers holds a run's weights, and the input that passes by.
constexpr int kLongestRibbon = kVectorRegisters / 2;
constexpr int kLongestRun = kVectorRegisters > 16 ? 11 : kLongestPlainRun;

constexpr int kLongestWalk = kVectorRegisters > 16 ? 0 : 30;  // Each input has a bit of `inside`.

enum class Lanes : std::uint8_t { all_groups, some_groups, positions };

template <class T>
constexpr bool is_common(Lanes kind) {
  return sizeof(T) == sizeof(float) &&
         (kind == Lanes::all_groups || (kind == Lanes::positions && kMasksLanes));
}

// The ribbons of one block. Its pointers begin at the ribbon in hand.
template <class T, int kOutputs, Lanes kKind>
struct Ribbon {
  using V = Vector<T>;

  const Stencil& stencil;
  const T* in;
  T *weights, *out, *bias;
  Index block, block_lanes;

  TILECONV_INLINE static V load_lanes(const T* from, decltype(lane_mask<T>(0)) mask) {
    return kKind == Lanes::all_groups ? load(from) : load_masked(from, mask);
  }
  TILECONV_INLINE static V load_factor(const T* from) {
    return kKind == Lanes::positions ? splat(*from) : load(from);
  }
  TILECONV_INLINE Index out_lanes(const StencilRow& row) const {
    return kKind == Lanes::positions ? row.lanes : block_lanes;
  }

  // Adds a run's terms to `outputs`, or to `taps` if it reduces. The inputs `kKnown` lie inside.
  template <bool kReduces, std::uint32_t kKnown, int kChains, int kTaps>
  TILECONV_INLINE void add_terms(const StencilRow& row, const TapRun& run, V (&outputs)[kOutputs],
                                 V (&taps)[kChains][kTaps]) const {
    const auto mask = lane_mask<T>(kKind == Lanes::positions ? row.columns >> run.column
                                                             : (1U << block_lanes) - 1);
    const Index step = stencil.in.step;
    const std::uint32_t inside = run.inside | kKnown;
    const T* from = in + (row.in + run.in);
    TILECONV_UNROLL
    for (int i = 0; i < kOutputs + kTaps - 1; ++i, from = pinned(from + step)) {
      if (__builtin_expect((inside & (1U << i)) == 0, 0)) continue;
      const V input = loaded_once<kTaps>(load_lanes(from, mask));
      TILECONV_UNROLL
      for (int k = 0; k < kTaps; ++k) {
        const int r = i - k;
        if (r < 0 || r >= kOutputs) continue;
        if constexpr (kReduces) {
          taps[r % kChains][k] = fma(input, outputs[r], taps[r % kChains][k]);
        } else {
          outputs[r] = fma(input, taps[0][k], outputs[r]);
        }
      }
    }
  }

  template <bool kReduces, int kTaps, int... kOthers>
  TILECONV_INLINE void take_run(const StencilRow& row, const TapRun& run,
                                V (&outputs)[kOutputs]) const {
    if constexpr (sizeof...(kOthers) > 0) {
      if (kTaps > kLongestRun || run.taps != kTaps)
        return take_run<kReduces, kOthers...>(row, run, outputs);
    }
    constexpr int kChains = kReduces && kTaps <= 3 ? 2 : 1;  // Hides the latency of an FMA.
    V taps[kChains][kTaps] = {};
    const Index step = stencil.weights.step;
    T* at = weights + run.weights;
    if constexpr (!kReduces) {
      TILECONV_UNROLL
      for (int k = 0; k < kTaps; ++k, at = pinned(at + step))
        taps[0][k] = loaded_once<kOutputs>(load_factor(at));
    }
    // Under the usual padding, these need no test.
    constexpr std::uint32_t kMiddle = ((1U << kOutputs) - 1) << kTaps / 2;
    if (is_common<T>(kKind) && kTaps == 3 && (run.inside & kMiddle) == kMiddle) {
      add_terms<kReduces, kMiddle>(row, run, outputs, taps);
    } else {
      add_terms<kReduces, 0>(row, run, outputs, taps);
    }
    if constexpr (kReduces) {
      TILECONV_UNROLL
      for (int k = 0; k < kTaps; ++k, at = pinned(at + step))
        store(at, load(at) + (kChains > 1 ? taps[0][k] + taps[kChains - 1][k] : taps[0][k]));
    }
  }

  TILECONV_INLINE void load_outputs(const StencilRow& row, V (&outputs)[kOutputs]) const {
    const auto mask = lane_mask<T>((1U << out_lanes(row)) - 1);
    const T* from = out + row.out;
    V totals[2] = {};
    TILECONV_UNROLL
    for (int r = 0; r < kOutputs; ++r, from = pinned(from + stencil.out.step)) {
      outputs[r] = __builtin_expect(r < stencil.outputs, 1) ? load_lanes(from, mask) : V{};
      totals[r % 2] += outputs[r];
    }
    store(bias, load(bias) + (totals[0] + totals[1]));
  }

  TILECONV_INLINE void store_outputs(const StencilRow& row, const V (&outputs)[kOutputs]) const {
    const Index count = stencil.outputs, step = stencil.out.step, lanes = out_lanes(row);
    const auto finish = [&](auto put) __attribute__((always_inline)) {
      T* to = out + row.out;
      TILECONV_UNROLL
      for (int r = 0; r < kOutputs; ++r, to = pinned(to + step)) {
        if (r < count) put(to, outputs[r]);
      }
    };
    if (kKind != Lanes::all_groups && lanes < kLanes<T>) {
      finish([lanes](T* to, V value) { store_first(to, value, lanes); });
    } else if (kKind == Lanes::all_groups && stencil.traffic.streams) {
      finish([](T* to, V value) { stream(to, value); });
    } else {
      finish([](T* to, V value) { store(to, value); });
    }
    if (kKind == Lanes::positions || stencil.moments == nullptr) return;
    VectorMoments<T> moments;
    TILECONV_UNROLL
    for (int r = 0; r < kOutputs; ++r) {
      if (r < count) moments.take(outputs[r]);
    }
    moments.add_to(stencil.moments, block);
  }

  // Not inlined: GCC would keep the outer loops' state in vector registers, behind the FMAs.
  template <bool kReduces>
  [[gnu::noinline]] void take_row(const StencilRow& row) const {
    const V start = kReduces ? V{} : load_factor(bias);
    V outputs[kOutputs];
    TILECONV_UNROLL
    for (int r = 0; r < kOutputs; ++r) outputs[r] = start;
    if constexpr (kReduces) load_outputs(row, outputs);
    for (const TapRun* run = stencil.runs; run != stencil.runs_end; ++run) {
      if ((row.tap_rows >> run->tap_row & 1) == 0) continue;
      take_run<kReduces, 3, 1, 2, 5, 7, 11, 9, 4, 6>(row, *run, outputs);  // The usual first.
    }
    if constexpr (!kReduces) store_outputs(row, outputs);
  }
};

// The rows come last, since each finds most of its inputs in L1.
template <class T, bool kReduces, int kOutputs, Lanes kKind>
void run_block(const Stencil& stencil, Index block, Index lanes) {
  const auto at = [block](const StencilOperand& operand) {
    return static_cast<T*>(operand.data) + block * operand.block_stride;
  };
  Ribbon<T, kOutputs, kKind> ribbon{
      stencil, at(stencil.in), at(stencil.weights), at(stencil.out), at(stencil.bias),
      block,   lanes};
  for (Index i = 0; i < stencil.ribbons; ++i) {
    for (const StencilRow* row = stencil.rows; row != stencil.rows_end; ++row) {
      prefetch_ahead(stencil.traffic.prefetch, stencil.ribbon_fmas);
      ribbon.template take_row<kReduces>(*row);
    }
    ribbon.in += stencil.outputs * stencil.in.step;
    ribbon.out += stencil.outputs * stencil.out.step;
  }
}

// Most maps are 7 or 8 times a power of two long. Spare outputs cost only a few terms, so rare
// kinds of ribbon have just one length.
template <class T, bool kReduces, Lanes kKind>
void run_fitting(const Stencil& stencil, Index block, Index lanes) {
  constexpr int kShort = kLongestRibbon / 2, kMiddle = kLongestRibbon * 7 / 8;
  if constexpr (is_common<T>(kKind)) {
    if (stencil.outputs <= kShort)
      return run_block<T, kReduces, kShort, kKind>(stencil, block, lanes);
    if (stencil.outputs <= kMiddle)
      return run_block<T, kReduces, kMiddle, kKind>(stencil, block, lanes);
  }
  run_block<T, kReduces, kLongestRibbon, kKind>(stencil, block, lanes);
}

template <class T, bool kReduces>
void run_stencil(const Stencil& stencil) {
  const Index unit = stencil.across_positions ? 1 : kLanes<T>;
  for (Index block = 0; block * unit < stencil.groups; ++block) {
    const Index lanes = smaller(unit, stencil.groups - block * unit);
    if constexpr (kLongestWalk > 0) {
      if (stencil.walks) {
        lanes == unit || !kMasksLanes
            ? walk_block<T, kReduces>(stencil, block, AllLanes<T>{})
            : walk_block<T, kReduces>(stencil, block, FirstLanes<T>{lanes});
        continue;
      }
    }
    if (stencil.across_positions) {
      run_fitting<T, kReduces, Lanes::positions>(stencil, block, lanes);
    } else if (lanes == unit || !kMasksLanes) {
      run_fitting<T, kReduces, Lanes::all_groups>(stencil, block, lanes);
    } else if constexpr (kMasksLanes) {
      run_fitting<T, kReduces, Lanes::some_groups>(stencil, block, lanes);
    }
  }
}

template <class T>
constexpr StencilKernels kKernels = {kLongestRibbon,
                                     kLongestRun,
                                     kLongestWalk,
                                     kMasksLanes,
                                     run_stencil<T, false>,
                                     run_stencil<T, true>,
                                     {{run_padded_stencil<3, 1>, run_padded_stencil<3, 2>},
                                      {run_padded_stencil<5, 1>, run_padded_stencil<5, 2>},
                                      {run_padded_stencil<7, 1>, run_padded_stencil<7, 2>}}};

}  // namespace

extern const StencilKernels kFloatStencils, kDoubleStencils;
constinit const StencilKernels kFloatStencils = kKernels<float>, kDoubleStencils = kKernels<double>;

}  // namespace tileconv::cpu::TILECONV_TARGET
