#include "cpu/base/split.h"

namespace tileconv::cpu {

bool keeps_busy(Index tasks, Index threads) {
  // Finer pieces stage the same tiles more often, so a last round that idles this little is left.
  constexpr double kEvenEnough = 0.93;
  const auto places = static_cast<double>(round_up(tasks, threads));
  return tasks >= threads && static_cast<double>(tasks) >= kEvenEnough * places;
}

void share_out(Index threads, Index tasks, std::initializer_list<Split*> splits) {
  while (true) {
    Index all = tasks;
    Split* widest = nullptr;
    for (Split* split : splits) {
      all *= split->pieces();
      if (!split->divisible()) continue;
      if (widest == nullptr || split->largest() > widest->largest()) widest = split;
    }
    if (widest == nullptr || keeps_busy(all, threads)) return;
    widest->add_piece();
  }
}

}  // namespace tileconv::cpu
