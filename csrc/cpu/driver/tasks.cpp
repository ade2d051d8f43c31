#include "cpu/driver/tasks.h"

namespace tileconv::cpu {

Task Tasks::operator[](Index number) const {
  const Range some_outputs = outputs[take_digit(number, outputs.pieces())];
  const Range some_groups = groups[take_digit(number, groups.pieces())];
  const Index sheet = take_digit(number, sheets);
  return {some_outputs, some_groups, sheet, grid[number]};
}

Tasks Tasks::shared_out(Index threads) const {
  Tasks tasks = *this;
  while (!keeps_busy(tasks.count(), threads)) {
    // Groups share nothing. Otherwise, a cut of either side reads the other side once more, so the
    // longer side is cut.
    const Index positions = tasks.grid.divisible() ? volume(tasks.grid.largest()) : 0;
    if (tasks.groups.divisible()) {
      tasks.groups.add_piece();
    } else if (tasks.outputs.divisible() && positions <= tasks.outputs.largest()) {
      tasks.outputs.add_piece();
    } else if (positions > 0) {
      tasks.grid.divide();
    } else {
      break;
    }
  }
  return tasks;
}

}  // namespace tileconv::cpu
