#include "traffic.h"

#include <algorithm>
#include <span>
#include <tuple>
#include <vector>

namespace tileconv::emulator {
namespace {

using cuda::kWarpSize;
using Addresses = std::vector<std::uintptr_t>;

constexpr std::size_t kBanks = 32;
constexpr std::size_t kBankBytes = 4;
constexpr std::size_t kSectorBytes = 32;

using Source = std::tuple<Memory, const char*, unsigned, std::size_t>;
struct Recording {
  Where where;
  std::array<Addresses, kWarpSize> lanes;
};
std::map<Source, Recording> recorded;

// The distinct units of this size that the accesses touch.
Addresses units(std::span<const std::uintptr_t> addresses, std::size_t bytes, std::size_t unit) {
  Addresses touched;
  for (const std::uintptr_t address : addresses) {
    for (std::size_t i = 0; address != 0 && i < bytes; i += unit) {
      touched.push_back((address + i) / unit);
    }
  }
  std::ranges::sort(touched);
  touched.erase(std::unique(touched.begin(), touched.end()), touched.end());
  return touched;
}

// Wide accesses go half or a quarter of a warp at a time. Lanes that want the same word share it.
void count_banks(std::span<const std::uintptr_t> addresses, std::size_t bytes, Traffic& count) {
  const std::size_t lanes = kBanks * kBankBytes / std::max(bytes, kBankBytes);
  for (std::size_t first = 0; first < kWarpSize; first += lanes) {
    std::array<Index, kBanks> words{};
    for (const auto word : units(addresses.subspan(first, lanes), bytes, kBankBytes)) {
      ++words[word % kBanks];
    }
    const Index passes = std::ranges::max(words);
    count.actual += passes;
    count.ideal += passes > 0 ? 1 : 0;
  }
}

void count_sectors(std::span<const std::uintptr_t> addresses, std::size_t bytes, Traffic& count) {
  count.actual += std::ssize(units(addresses, bytes, kSectorBytes));
  const auto wanted = static_cast<Index>(units(addresses, bytes, bytes).size() * bytes);
  count.ideal += ceil_div(wanted, kSectorBytes);
}

}  // namespace

Traffic total_traffic(Memory memory) {
  Traffic total;
  for (const auto& [line, count] : traffic[memory]) {
    total.actual += count.actual;
    total.ideal += count.ideal;
  }
  return total;
}

void record_access(Memory memory, const void* address, std::size_t bytes, const Where& where) {
  Recording& recording = recorded[{memory, where.file_name(), where.line(), bytes}];
  recording.where = where;
  recording.lanes[running_thread % kWarpSize].push_back(reinterpret_cast<std::uintptr_t>(address));
}

void count_recorded_accesses() {
  for (const auto& [source, recording] : recorded) {
    const auto& lanes = recording.lanes;
    const auto [memory, file, line, bytes] = source;
    Traffic& count = traffic[memory][describe(recording.where)];
    const std::size_t instructions = std::ranges::max_element(lanes, {}, &Addresses::size)->size();
    for (std::size_t i = 0; i < instructions; ++i) {
      std::array<std::uintptr_t, kWarpSize> addresses{};
      for (int lane = 0; lane < kWarpSize; ++lane) {
        if (i < lanes[lane].size()) addresses[lane] = lanes[lane][i];
      }
      (memory == Memory::shared ? count_banks : count_sectors)(addresses, bytes, count);
    }
  }
  recorded.clear();
}

}  // namespace tileconv::emulator
