// The tasks of a correlation. Each owns the results of one box, some groups and some channels, so
// no sum depends on how they are cut.
#pragma once

#include "cpu/driver/grid.h"

namespace tileconv::cpu {

struct Task {
  Range outputs, groups;
  Index sheet;
  Box box;
  Index box_number;
};

struct Tasks {
  Grid grid;
  Split groups, outputs;
  Index sheets = 1;  // How often the grid repeats, for a driver that has such a thing.

  Index boxes() const { return grid.count() * sheets; }
  Index count() const { return boxes() * groups.pieces() * outputs.pieces(); }
  Task operator[](Index number) const;

  // Cut finer, until they keep this many threads evenly busy.
  Tasks shared_out(Index threads) const;
  // Likewise, but the boxes stay as they are. So whatever is summed in each doesn't depend on the
  // threads.
  Tasks in_whole_boxes(Index threads) const;
  // Whether that leaves about as many tasks as such work can use.
  bool has_enough_boxes(double cycles) const;
};

}  // namespace tileconv::cpu
