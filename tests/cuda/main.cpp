// cuda_tests [WORD...] runs the tests whose names hold one of the words, or whose file is named
// so, or all.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <string_view>
#include <vector>

#include "check.h"

namespace tileconv::test {
namespace {

struct Test {
  std::string_view file, name;
  void (*run)();
};

std::vector<Test>& all_tests() {
  static std::vector<Test> tests;
  return tests;
}

bool passes(std::string_view name, void (*run)()) {
  const auto start = std::chrono::steady_clock::now();
  std::string failure;
  try {
    run();
  } catch (const std::exception& error) {
    failure = std::string(error.what()) + "\n";
  }
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
  std::printf("%s %5.1f s  %s\n%s", failure.empty() ? "ok    " : "FAILED", time.count(),
              std::string(name).c_str(), failure.c_str());
  std::fflush(stdout);
  return failure.empty();
}

}  // namespace

bool add_test(const char* file, const char* name, void (*run)()) {
  const std::string_view path = file;
  all_tests().push_back({path.substr(path.rfind('/') + 1), name, run});
  return true;
}

}  // namespace tileconv::test

int main(int argc, char** argv) {
  int passed = 0;
  int failed = 0;
  for (const auto& test : tileconv::test::all_tests()) {
    const auto in_name = [&](const char* word) {
      return test.file == word || test.name.find(word) != std::string::npos;
    };
    if (argc > 1 && std::none_of(argv + 1, argv + argc, in_name)) continue;
    ++(tileconv::test::passes(test.name, test.run) ? passed : failed);
  }
  std::printf("%d passed, %d failed\n", passed, failed);
  return passed > 0 && failed == 0 ? 0 : 1;
}
