#include "cpu/plan/methods.h"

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
      {"direct across channels",         direct,    correlate, channels,  kDirectCorrelate},
      {"direct across positions",        direct,    correlate, positions, kDirectCorrelate},
      {"direct sums across channels",    direct,    reduce,    channels,  kDirectReduce},
      {"direct sums across positions",   direct,    reduce,    positions, kDirectReduce, !kLeaks, kSpreads},
      {"direct across weights",          direct,    correlate, weights,   kUnfolded},
      {"direct sums across weights",     direct,    reduce,    weights,   kUnfolded},
      {"depthwise",                      depthwise, correlate, groups,    kDirectCorrelate},
      {"depthwise sums",                 depthwise, reduce,    groups,    kDirectReduce},
      {"depthwise sweep",                depthwise, sweep,     groups,    kDepthwiseSweep, !kLeaks, kSpreads},
      {"winograd across channels",       winograd,  correlate, channels,  kWinogradCorrelate, kLeaks, kSpreads},
      {"winograd across groups",         winograd,  correlate, groups,    kWinogradCorrelate, kLeaks, kSpreads},
      {"winograd sums across channels",  winograd,  reduce,    channels,  kWinogradReduce, kLeaks, kSpreads},
      {"winograd sums across groups",    winograd,  reduce,    groups,    kWinogradReduce, kLeaks, kSpreads},
  };
  // clang-format on
  return kMethods;
}

}  // namespace tileconv::cpu
