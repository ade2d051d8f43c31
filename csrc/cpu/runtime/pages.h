// Huge pages. A fresh result faults in several times faster with them.
#pragma once

#include <cstddef>

namespace tileconv::cpu {

inline constexpr std::size_t kHugePage = 2 << 20;

// Call on a fresh result before a pass writes it. It is only advice: where it is refused, small
// pages do as well, more slowly.
void advise_huge_pages(void* data, std::size_t bytes);

}  // namespace tileconv::cpu
