// A box as a grid of pieces. A piece is a tile, or, where runs are long on both sides already and there
// are no tiles, a stretch of one run.
#pragma once

#include "tile.h"

namespace devaddr {

constexpr i64 MOST_CARRIES = 1024;

struct Tiling {
  struct Axis {
    i64 count, src, dst;  // pieces along it, and the step between them
    int ragged;           // what its last piece adds to the number of the shape
  };

  Box box;
  bool zeros = false;
  bool casts_first = false;  // before the permutation, rather than after
  std::vector<Axis> grid;    // the fastest first
  i64 stretch = 0;           // without tiles: the elements in a piece, all but the last of a run
  std::vector<Tile> shapes;
  i64 period = 1;   // how many tiles later the runs that a tile writes go on
  i64 src_end = 0;  // past the last byte that is known to be readable

  i64 pieces() const;
};

Tiling tile_zeros(const Box& box, const Conversion& conversion);
std::vector<Tiling> tile_copy(const Box& box, const Conversion& conversion);

// Walks the grid of a tiling.
class Cursor {
 public:
  Cursor(const Tiling& tiling, i64 piece) : src(tiling.box.src), dst(tiling.box.dst), grid_(tiling.grid) {
    for (size_t a = 0; a < grid_.size(); piece /= grid_[a++].count) {
      index_[a] = piece % grid_[a].count;
      src += index_[a] * grid_[a].src, dst += index_[a] * grid_[a].dst;
      if (index_[a] == grid_[a].count - 1) shape += grid_[a].ragged;
    }
  }

  void advance() {
    for (size_t a = 0; a < grid_.size(); a++) {
      const Tiling::Axis& axis = grid_[a];
      if (++index_[a] < axis.count) {
        src += axis.src, dst += axis.dst, shape += index_[a] == axis.count - 1 ? axis.ragged : 0;
        return;
      }
      src -= (axis.count - 1) * axis.src, dst -= (axis.count - 1) * axis.dst, shape -= axis.count > 1 ? axis.ragged : 0;
      index_[a] = 0;
    }
  }

  i64 src, dst;
  int shape = 0;

 private:
  const std::vector<Tiling::Axis>& grid_;
  i64 index_[64];  // no axis but the first has one piece, and sizes fit in 63 bits
};

}  // namespace devaddr
