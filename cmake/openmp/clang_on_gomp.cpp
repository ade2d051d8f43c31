// Runs clang's `#pragma omp parallel num_threads(n)` on GNU's runtime. clang only writes calls of
// LLVM's: with -fopenmp=libgomp it ignores the pragma. Any other construct fails to link.
#include <array>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <tuple>
#include <utility>

namespace {

// clang makes a region a function of two thread numbers, and one word for each variable it shares.
struct Region {
  void (*function)(...);
  std::array<void*, 24> words{};
};

// Callers clear up arguments on Linux, so the function may be given more than it takes.
void enter(void* data) {
  const Region& region = *static_cast<const Region*>(data);
  int unused = 0;
  std::apply([&](auto... words) { region.function(&unused, &unused, words...); }, region.words);
}

thread_local int next_team_size = 0;  // 0 leaves it to the runtime.

}  // namespace

extern "C" {

void GOMP_parallel(void (*function)(void*), void* data, unsigned threads, unsigned flags);

int __kmpc_global_thread_num(void* /*location*/) { return 0; }

void __kmpc_push_num_threads(void* /*location*/, int /*thread*/, int count) {
  next_team_size = count;
}

void __kmpc_fork_call(void* /*location*/, int word_count, void (*function)(...), ...) {
  Region region{function};
  if (word_count > std::ssize(region.words)) {
    std::fputs("tileconv: a parallel region shares too many variables\n", stderr);
    std::abort();
  }
  va_list arguments;
  va_start(arguments, function);
  for (int i = 0; i < word_count; ++i) region.words[i] = va_arg(arguments, void*);
  va_end(arguments);
  GOMP_parallel(enter, &region, std::exchange(next_team_size, 0), 0);
}
}
