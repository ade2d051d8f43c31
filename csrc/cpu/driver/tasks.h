// The tasks of a correlation. Each owns the results of one box, some groups and some channels, so
// no sum depends on how they are cut.
#pragma once

#include "cpu/driver/grid.h"

namespace tileconv::cpu {

struct Task {
  Range outputs, groups;
  Index sheet;
  Box box;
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
};

}  // namespace tileconv::cpu
