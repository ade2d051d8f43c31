#include "cpu/split.h"

namespace tileconv::cpu {

void Split::share_out(int threads, Index tasks, std::initializer_list<Split*> splits) {
  // Finer pieces stage the same tiles more often, so a last round that idles this little is left.
  constexpr double kEvenEnough = 0.93;
  while (true) {
    Index all = tasks;
    Split* widest = nullptr;
    for (Split* split : splits) {
      all *= split->pieces_;
      const bool divisible = split->pieces_ < split->units_;
      if (divisible && (widest == nullptr || split->largest() > widest->largest())) widest = split;
    }
    const double busy = static_cast<double>(all) / static_cast<double>(round_up(all, threads));
    if (widest == nullptr || busy >= kEvenEnough) return;
    ++widest->pieces_;
  }
}

}  // namespace tileconv::cpu
