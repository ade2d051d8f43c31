#include "aten/observation.h"

#include "cpu/runtime/scratch.h"

namespace tileconv::aten {

cpu::Observation observe(const std::function<void()>& call, bool simulates) {
  const cpu::Trace trace(simulates);
  call();
  return trace.seen;
}

Index held_scratch_bytes() { return cpu::held_scratch_bytes(); }

}  // namespace tileconv::aten
