#include "cpu/driver/tasks.h"

#include "cpu/runtime/threads.h"

namespace tileconv::cpu {

Task Tasks::operator[](Index number) const {
  const Range some_outputs = outputs[take_digit(number, outputs.pieces())];
  const Range some_groups = groups[take_digit(number, groups.pieces())];
  const Index sheet = take_digit(number, sheets);
  return {some_outputs, some_groups, sheet, grid[number], number};
}

Tasks Tasks::shared_out(Index threads) const {
  Tasks tasks = *this;
  share_out(threads, boxes() * outputs.pieces(), {&tasks.groups});  // They share nothing.
  share_out_product(threads, tasks.grid, 1, tasks.outputs, [&](const Grid& cut) {
    return std::pair(cut.count() * sheets * tasks.groups.pieces(), volume(cut.largest()));
  });
  return tasks;
}

Tasks Tasks::in_whole_boxes(Index threads) const {
  Tasks tasks = *this;
  share_out(threads, boxes(), {&tasks.groups, &tasks.outputs});
  return tasks;
}

bool Tasks::has_enough_boxes(double cycles) const {
  return 2 * boxes() * groups.finest_pieces() * outputs.finest_pieces() >= wanted_tasks(cycles);
}

}  // namespace tileconv::cpu
