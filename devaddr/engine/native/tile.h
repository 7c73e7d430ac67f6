// How a box is cut into tiles that fit the cache, and what to do with each.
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
constexpr i64 TILE_LIMIT = 96 << 10, ZERO_ROW = -TILE_LIMIT;
// In elements. Shorter runs are cast all together, not one by one.
constexpr i64 SHORT_RUN = 2 * CAST_BLOCK;

// Lines of one length and stride.
struct Runs {
  std::vector<i64> offsets;
  i64 length, stride;

  i64 elements() const { return length * offsets.size(); }
};

// Where the rows of a permutation start, as in `Matrices`.
struct Rows {
  std::vector<std::int32_t> offsets;
  i64 pitch;
};

struct Tile {
  Runs reads, writes;
  i64 read_pitch;  // between runs in the first buffer, in bytes
  Rows buffered;   // in the first buffer
  Rows in_place;   // in the source itself, if that can spare the first buffer
  i64 reach;       // how far into the source that reads; 0 if it cannot
  // With a width, the rows are transposed. Without, `bytes` of each are collected, and `pad` zeros.
  i64 height, width, bytes, pad;
  i64 strip;  // the columns that are transposed, or the rows that are collected, at a time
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
  i64 src_end = 0;           // past the last byte that is known to be readable
  std::vector<Axis> grid;    // the fastest first
  std::vector<Tile> shapes;
  i64 pieces = 1, piece_bytes = 0;
};

}  // namespace devaddr
