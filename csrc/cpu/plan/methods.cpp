#include "cpu/plan/methods.h"

#include "cpu/bfloat16/bfloat16.h"
#include "cpu/depthwise/depthwise.h"
#include "cpu/direct/direct.h"
#include "cpu/winograd/winograd.h"

namespace tileconv::cpu {

std::span<const Method> methods() {
  using enum Family;
  using enum Primitive;
  using enum VectorAxis;
  constexpr bool kLeaks = true, kSpreads = true;
  // clang-format off
  static const Method kMethods[] = {
      {"direct across channels",           direct,    correlate, channels,  kDirectCorrelate},
      {"direct across positions",          direct,    correlate, positions, kDirectCorrelate},
      {"direct sums across channels",      direct,    reduce,    channels,  kDirectReduce},
      {"direct sums across positions",     direct,    reduce,    positions, kDirectReduce, !kLeaks, kSpreads},
      {"direct across weights",            direct,    correlate, weights,   kUnfolded},
      {"direct sums across weights",       direct,    reduce,    weights,   kUnfolded},
      {"direct in pairs",                  direct,    correlate, channels,  kPairCorrelate},
      {"direct sums in pairs",             direct,    reduce,    channels,  kPairReduce},
      {"pointwise panels",                 direct,    correlate, channels,  kWidePointwise},
      {"pointwise sweep across channels",  direct,    sweep,     channels,  kPointwiseSweep},
      {"pointwise sweep across positions", direct,    sweep,     positions, kPointwiseSweep},
      {"depthwise products",               depthwise, correlate, groups,    kDirectCorrelate},
      {"depthwise sums of products",       depthwise, reduce,    groups,    kDirectReduce},
      {"depthwise across groups",          depthwise, correlate, groups,    kStencilCorrelate, !kLeaks, kSpreads},
      {"depthwise across positions",       depthwise, correlate, positions, kStencilCorrelate, !kLeaks, kSpreads},
      {"depthwise sums across groups",     depthwise, reduce,    groups,    kStencilReduce, !kLeaks, kSpreads},
      {"depthwise sums across positions",  depthwise, reduce,    positions, kStencilReduce, !kLeaks, kSpreads},
      {"depthwise sweep across groups",    depthwise, sweep,     groups,    kStencilReduce, !kLeaks, kSpreads},
      {"depthwise sweep across positions", depthwise, sweep,     positions, kStencilReduce, !kLeaks, kSpreads},
      {"winograd",                         winograd,  correlate, channels,  kWinogradCorrelate, kLeaks, kSpreads},
      {"winograd sums",                    winograd,  reduce,    channels,  kWinogradReduce, kLeaks, kSpreads},
  };
  // clang-format on
  return kMethods;
}

}  // namespace tileconv::cpu
