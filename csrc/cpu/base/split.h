// Cutting ranges of work into pieces.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <limits>
#include <tuple>

#include "core/index.h"

namespace tileconv::cpu {

struct Range {
  Index begin = 0;
  Index size = 0;
  Index end() const { return begin + size; }
  bool operator==(const Range&) const = default;
};

// One of `pieces` ranges that cover `total` and differ in size by at most one.
inline Range even_piece(Index total, Index pieces, Index piece) {
  const Index size = total / pieces;
  const Index longer = total % pieces;
  return {piece * size + std::min(piece, longer), size + (piece < longer ? 1 : 0)};
}

// Calls visit(block) for blocks of `size` that cover the range.
template <class Visit>
void for_each_block(Range range, Index size, Visit visit) {
  for (Index begin = range.begin; begin < range.end(); begin += size) {
    visit(Range{begin, std::min(size, range.end() - begin)});
  }
}

inline Range block_at(Index block, Index size, Index total) {
  return {block * size, std::min(size, total - block * size)};
}

// The block after this one, or else the first of `next_range`.
inline Range next_block(Range block, Index size, Range range, Range next_range) {
  const bool wraps = block.end() == range.end();
  const Index begin = wraps ? next_range.begin : block.end();
  return {begin, std::min(size, (wraps ? next_range : range).end() - begin)};
}

// Even pieces that begin at multiples of `unit`. An empty total still has one piece.
class Split {
 public:
  Split() = default;
  // The fewest pieces of at most `most`, or of one unit if that is more.
  Split(Index total, Index unit, Index most = std::numeric_limits<Index>::max())
      : total_(total),
        unit_(unit),
        units_(std::max<Index>(1, ceil_div(total, unit))),
        pieces_(ceil_div(units_, std::max<Index>(1, most / unit))) {}

  Index pieces() const { return pieces_; }
  Index finest_pieces() const { return units_; }
  Index largest() const { return std::min(total_, ceil_div(units_, pieces_) * unit_); }
  Range operator[](Index piece) const {
    const Range units = even_piece(units_, pieces_, piece);
    const Index begin = units.begin * unit_;
    return {begin, std::min(total_, units.end() * unit_) - begin};
  }

  bool divisible() const { return pieces_ < units_; }
  void add_piece() { ++pieces_; }
  // The fewest pieces that make the largest smaller.
  void divide() { pieces_ = ceil_div(units_, ceil_div(units_, pieces_) - 1); }

 private:
  Index total_ = 0;
  Index unit_ = 1;
  Index units_ = 1;
  Index pieces_ = 1;
};

bool keeps_busy(Index tasks, Index threads);

// Cuts the splits finer until `tasks` times their pieces keep the threads evenly busy. Only for
// splits of the result: those leave the order of each sum, and so every bit, as it is.
void share_out(Index threads, Index tasks, std::initializer_list<Split*> splits);

// Likewise for the two sides of a product. A cut of one side stages the other once more, so the
// quickest cuts are sought. Staging a row takes `row_cost` times as long as staging a column. The
// last argument gives the tasks that some rows make with whole columns, and the most rows of one.
template <class Rows, class Measure>
void share_out_product(Index threads, Rows& rows, Index row_cost, Split& columns,
                       Measure count_and_height) {
  constexpr Index kStagingCost = 24;  // In products of a row and a column.
  constexpr Index kEnoughRounds = 8;
  const Index enough = threads == 1 ? 0 : kEnoughRounds * threads;
  if (count_and_height(rows).first * columns.pieces() >= enough) return;
  constexpr Index kParts = 64, kClearlyLess = kParts - 2;
  // The more threads there are, the later is the last, by up to a quarter of a task.
  const Index lateness = std::min(threads - 2, kParts / 4);
  Index most_busy = 0, least_time = 0;
  const Split planned = columns;
  for (Rows some = rows;; some.divide()) {
    const auto [count, height] = count_and_height(some);
    for (Split others = planned;; others.divide()) {
      const Index width = others.largest(), all = count * others.pieces();
      const Index task = height * width + kStagingCost * (height * row_cost + width);
      const Index time = task * (ceil_div(all, threads) * kParts + lateness);
      const Index busy = std::min(all, threads);
      if (busy > most_busy || (busy == most_busy && time < least_time / kParts * kClearlyLess)) {
        std::tie(most_busy, least_time, rows, columns) = std::tie(busy, time, some, others);
      }
      if (!others.divisible() || all >= enough) break;
    }
    if (!some.divisible() || count * planned.pieces() >= enough) return;
  }
}

// Takes the next digit off a task number.
inline Index take_digit(Index& number, Index base) {
  const Index digit = number % base;
  number /= base;
  return digit;
}

}  // namespace tileconv::cpu
