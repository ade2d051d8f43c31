// ucontext only starts a fiber. Later switches use the compiler's own setjmp, which takes
// nanoseconds where swapcontext makes a system call, and an emulated mma switches 64 times.
// This file is compiled without AddressSanitizer, which would clear a stack's marks at each jump.
#include "fiber.h"

#include <ucontext.h>

namespace tileconv::emulator {
namespace {

constexpr std::size_t kStackBytes = std::size_t{128} << 10;

void* scheduler[5];
void** running = nullptr;

[[gnu::noinline]] void jump(void** to) { __builtin_longjmp(to, 1); }

[[gnu::noinline]] void switch_context(void** from, void** to, const ucontext_t* start = nullptr) {
  if (__builtin_setjmp(from) != 0) return;
  if (start != nullptr) setcontext(start);
  jump(to);
}

}  // namespace

Fiber::Fiber(void (*entry)()) : entry_(entry), stack_(kStackBytes) {}

void Fiber::resume() {
  running = context_;
  if (started_) return switch_context(scheduler, context_);
  started_ = true;
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {.ss_sp = stack_.data(), .ss_size = stack_.size()};
  start.uc_link = nullptr;
  makecontext(&start, entry_, 0);
  switch_context(scheduler, context_, &start);
}

void Fiber::yield() { switch_context(running, scheduler); }

}  // namespace tileconv::emulator
