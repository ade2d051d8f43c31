#include "cpu/runtime/trace.h"

#include <atomic>
#include <mutex>
#include <stdexcept>

namespace tileconv::cpu {
namespace {

std::atomic<Trace*> noting_trace{nullptr};
thread_local Trace* simulating_trace = nullptr;
std::mutex notes_mutex;

}  // namespace

Trace::Trace(bool simulates) {
  const std::scoped_lock lock(notes_mutex);
  if (noting() != nullptr || simulating() != nullptr) throw std::logic_error("traces don't nest");
  simulating_trace = simulates ? this : nullptr;
  noting_trace = simulates ? nullptr : this;
}

Trace::~Trace() {
  const std::scoped_lock lock(notes_mutex);
  simulating_trace = nullptr;
  if (noting() == this) noting_trace = nullptr;
}

Trace* Trace::noting() { return noting_trace.load(std::memory_order_acquire); }
Trace* Trace::simulating() { return simulating_trace; }

void note(const char* what) {
  if (Trace::noting() == nullptr) return;
  const std::scoped_lock lock(notes_mutex);
  if (Trace* trace = Trace::noting()) ++trace->seen.notes[what];
}

}  // namespace tileconv::cpu
