// Moves boxes of squares between a tensor and their points: it stages a tile, and transforms that.
//
// The points are one matrix for each of kPoints. It has a row for each square of a round, which is
// the boxes that are multiplied together. Boxes are the cells of this family: threads share out
// whole ones.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "cpu/driver/grid.h"
#include "cpu/driver/halo.h"
#include "cpu/tile/prefetch.h"
#include "cpu/tile/strided_copy.h"
#include "cpu/winograd/squares.h"

namespace tileconv::cpu {

// The points are [block of channels][point][row][group][part][channel], so that a product reads
// them in order. A part is whole vectors, unless it is thin: it then has so few
// channels that all parts share their vectors.
struct PointLayout {
  std::array<Index, 2> parts;
  bool thin;
  Index block;  // In channels.
  Index part_stride, group_stride, row_stride, point_stride;

  Index part_count() const { return parts[0] * parts[1]; }
  Index elements(Index channels) const {
    return ceil_div(channels, block) * kPoints * point_stride;
  }
};

struct Points {
  const PointLayout& layout;
  Address data;

  Address of(Index point) const { return data + point * layout.point_stride; }
  Points from(Index row, Index offset = 0) const {
    return {layout, data + row * layout.row_stride + offset};
  }
  Points at_channel(Index channel) const {
    return from(0, channel / layout.block * kPoints * layout.point_stride + channel % layout.block);
  }
};

// What a transform works on.
struct Place {
  Index box;
  Range groups, channels;
};

// One group, or as many narrow ones as fill a staged tile.
Split groups_of_tasks(const Job& job);

class WinogradTiles {
 public:
  // A box has at most `squares`, and fewer if there wouldn't be `wanted_boxes`.
  WinogradTiles(const Job& job, const Squares& shape, Index squares, Index wanted_boxes);

  const Squares& shape() const { return shape_; }
  Index boxes() const { return grid_.count() * shape_.sheets(); }
  Box box(Index number) const { return grid_[number / shape_.sheets()]; }
  const Split& groups() const { return groups_; }
  std::string describe(Index boxes_in_round) const;

  // The rows that each box takes, and the strides of its squares among them. The input's hold the
  // halo along the depth too.
  Index input_rows() const { return largest_[0] * input_strides_[0]; }
  Index output_rows() const { return volume(largest_); }
  Coordinates input_strides() const { return scaled(input_strides_, {1, depth_.advance(), 1, 1}); }
  const Coordinates& output_strides() const { return output_strides_; }
  // From a square's row to that of its input for a tap along the depth.
  Index rows_to_depth_tap(Index tap) const;

  PointLayout input_points(Index boxes, Index ic_block) const;
  PointLayout output_points(Index boxes, Index oc_block) const;
  Index staged_elements(Index inputs, Index outputs) const;

  // `points` begin at the place's first row and channel. If it spans several blocks, that begins
  // one.
  void expand_input(const View& input, const Place& place, Address staging,
                    const Points& points) const;
  // For a weight gradient. It also adds the outputs to `bias`, unless that is null.
  void expand_output(const View& output, const Place& place, Address staging, const Points& points,
                     const Tile& bias) const;
  // `bias` is laid out like a row, or null. False if a result is NaN or infinite.
  bool contract_output(const View& output, const Place& place, Address staging,
                       const Points& points, Address bias, bool streams) const;

  // Whether results of this layout can be written past the caches, and should be.
  bool streams(const View& output, const PointLayout& layout) const;

  Region output_region(const Place& place) const;
  void prefetch_input(const View& input, const Place& place, PrefetchQueue& queue) const;
  void prefetch_output(const View& output, const Place& place, PrefetchQueue& queue) const {
    queue.add(output, output_region(place));
  }

 private:
  PointLayout points_of(const std::array<Index, 2>& parts, Index rows, Index channels,
                        Index all_channels) const;
  template <class Visit>
  void for_each_input_region(const Place& place, Visit visit) const;
  bool usable_in_place(const View& view, const PointLayout& layout) const;
  Tile tile_of(const View& view, const Region& region, const PointLayout& layout,
               Address staging) const;
  void move(Direction direction, const View& view, const Region& region, const PointLayout& layout,
            const Tile& tile, Traffic traffic = {}) const;
  template <class Visit>
  void for_each_row(const View& view, const Region& region, const Tile& tile,
                    const Coordinates& squares, const Coordinates& strides, const Points& points,
                    Visit transform) const;

  const Job& job_;
  const Squares shape_;
  const Split groups_;
  const Grid grid_;
  const Coordinates largest_;
  const AxisHalo depth_;
  const Coordinates input_strides_, output_strides_;
};

// For each kind of point, the squares of a round that it needs, and the others.
class SquareLists {
 public:
  struct List {
    std::vector<Line> needed, spare;  // Their rows among the input's points and the output's.
    std::vector<StepRun> runs;        // The needed ones again.
  };

  void update(const WinogradTiles& tiles, Range boxes, const PointLayout& input,
              const PointLayout& output);
  const List& of(Index point) const {
    return current_->lists[current_->list_of_kind[kind_of(point)]];
  }

 private:
  struct Lists {
    std::array<List, kPointKinds> lists;
    std::array<int, kPointKinds> list_of_kind{};  // Kinds that need the same squares share a list.
  };
  // Rounds differ only in the sizes of their boxes, and in the edges that those touch.
  std::map<std::vector<Index>, Lists> known_;
  std::vector<Index> key_;
  const Lists* current_ = nullptr;
};

// Zeroes these rows of a product's result, since the transform back reads them.
void zero_rows(const Kernels& kernels, PanelProduct product, const Line* rows, Index count);

}  // namespace tileconv::cpu
