// TEST(name) { CHECK(condition); }. No test library, since a GPU machine may be offline and bare.
#pragma once

#include <stdexcept>
#include <string>

namespace tileconv::test {

bool add_test(const char* file, const char* name, void (*run)());

// Fails the running test. `context` says which case of a loop it was.
inline void require(bool holds, const char* claim, const std::string& context = "") {
  if (!holds) throw std::logic_error(claim + ("\n" + context));
}

}  // namespace tileconv::test

#define TEST(name)                                                            \
  void name();                                                                \
  [[maybe_unused]] const bool name##_added = add_test(__FILE__, #name, name); \
  void name()

#define TILECONV_QUOTE(text) #text
#define TILECONV_LINE(number) TILECONV_QUOTE(number)
#define CHECK(condition, ...) \
  ::tileconv::test::require(  \
      condition, __FILE__ ":" TILECONV_LINE(__LINE__) ": " #condition __VA_OPT__(, ) __VA_ARGS__)
