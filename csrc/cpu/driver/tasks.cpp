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
  share_out(threads, boxes() * outputs.pieces(), {&tasks.groups});  // They share nothing.
  share_out_product(threads, tasks.grid, 1, tasks.outputs, [&](const Grid& cut) {
    return std::pair(cut.count() * sheets * tasks.groups.pieces(), volume(cut.largest()));
  });
  return tasks;
}

}  // namespace tileconv::cpu
