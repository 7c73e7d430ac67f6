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
  // One axis may be walked in bands of this many pieces. Each band takes all of the next axis before the next band.
  i64 band = 0;
  size_t banded = SIZE_MAX;
  i64 period = 1;   // how many tiles later the runs that a tile writes go on
  i64 src_end = 0;  // past the last byte that is known to be readable

  i64 pieces() const;
};

Tiling tile_zeros(const Box& box, const Conversion& conversion);
std::vector<Tiling> tile_copy(const Box& box, const Conversion& conversion);

// Walks the grid of a tiling.
class Cursor {
 public:
  Cursor(const Tiling& tiling, i64 piece) : tiling_(tiling), grid_(tiling.grid) { seek(piece); }

  void advance() {
    piece_++;
    for (size_t a = 0; a < grid_.size(); a++) {
      const Tiling::Axis& axis = grid_[a];
      const auto [first, end] = a == tiling_.banded ? band_ : Range{0, axis.count};
      const int ragged = end == axis.count ? axis.ragged : 0;
      if (++index_[a] < end) {
        src += axis.src, dst += axis.dst, shape += index_[a] == end - 1 ? ragged : 0;
        return;
      }
      if (tiling_.band && a == tiling_.banded + 1) return seek(piece_);
      src -= (end - first - 1) * axis.src, dst -= (end - first - 1) * axis.dst, shape -= end - first > 1 ? ragged : 0;
      index_[a] = first;
    }
  }

  i64 src, dst;
  int shape;

 private:
  struct Range {
    i64 first, end;
  };

  void seek(i64 piece);

  const Tiling& tiling_;
  const std::vector<Tiling::Axis>& grid_;
  i64 piece_;
  Range band_{};
  i64 index_[64];  // no axis but the first has one piece, and sizes fit in 63 bits
};

}  // namespace devaddr
