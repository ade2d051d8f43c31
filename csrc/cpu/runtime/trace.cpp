#include "cpu/runtime/trace.h"

#include <atomic>
#include <mutex>
#include <stdexcept>

namespace tileconv::cpu {
namespace {

std::atomic<Trace*> the_trace{nullptr};
std::mutex notes_mutex;

}  // namespace

Trace::Trace(bool simulates) : simulates(simulates) {
  Trace* none = nullptr;
  if (!the_trace.compare_exchange_strong(none, this)) throw std::logic_error("traces don't nest");
}

Trace::~Trace() {
  const std::scoped_lock lock(notes_mutex);
  the_trace = nullptr;
}

Trace* Trace::current() { return the_trace.load(std::memory_order_acquire); }

void note(const char* what) {
  if (Trace::current() == nullptr) return;
  const std::scoped_lock lock(notes_mutex);
  if (Trace* trace = Trace::current()) ++trace->seen.notes[what];
}

}  // namespace tileconv::cpu
