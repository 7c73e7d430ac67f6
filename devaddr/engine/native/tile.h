// How a box is cut into tiles that fit the first-level cache, and what to do with each.
//
// A tile is read as long source runs into one buffer, permuted into a second in destination order,
// and written from there as long runs. So memory only ever sees whole cache lines, in sequence.
#pragma once

#include <vector>

#include "line.h"

namespace devaddr {

// As in box.py: the destination's innermost dim comes first.
struct Dim {
  i64 size, src, dst;
};
struct Box {
  i64 src, dst;
  std::vector<Dim> dims;
  i64 pad;
};

// The most that a tile takes of each buffer. `ZERO_ROW` is where zeros lie, from the first buffer.
constexpr i64 TILE_LIMIT = 64 << 10, ZERO_ROW = -TILE_LIMIT;

// Lines of one length and stride.
struct Runs {
  std::vector<i64> offsets;
  i64 length, stride;
};

struct Tile {
  Runs reads, writes;
  i64 read_pitch;                  // between runs in the first buffer, in bytes
  std::vector<std::int32_t> rows;  // offsets into the first buffer
  // With a width, the rows are transposed. Without, `bytes` of each are collected, and `pad` zeros.
  i64 height, width, pitch, bytes, pad;
};

// The box as a grid of pieces. A piece is a tile, or, where runs are long on both sides already and
// there are no tiles, a stretch of one run.
struct Tiling {
  struct Axis {
    i64 count, src, dst;  // pieces along it, and the step between them
    int ragged;           // what its last piece adds to the number of the shape
  };

  Tiling(Box box, const Element& src, const Element& dst, bool casts, bool zeros);

  Box box;
  bool zeros;
  bool casts_first = false;  // before the permutation, rather than after
  i64 element = 0;           // the size of what is permuted
  i64 stretch = 0;           // without tiles: the elements in a piece, all but the last of a run
  std::vector<Axis> grid;    // the fastest first
  std::vector<Tile> shapes;
  i64 pieces = 1, piece_bytes = 0;
};

}  // namespace devaddr
