// A plan as tiles for a GPU. A block of threads copies the rows of a tile into an *image* of the source in shared
// memory, converts that into an image of the destination, and copies the rows of that out. So global memory is only
// ever touched in contiguous vectors, and the permutation happens where any order is cheap.
#pragma once

#include <algorithm>
#include <array>
#include <limits>

#include "../../../layout/native/boxes.h"
#include "../batch.h"

namespace devaddr::cuda {

using batch::PARTS, batch::ROW_RANK, batch::SLOTS, batch::THREADS, batch::TILE_RANK;

constexpr i64 VECTOR = 16, SECTOR = 32, LINE = 128;  // bytes: of a thread's access, of a transaction, across all banks

inline i64 ceil_div(i64 value, i64 divisor) { return (value + divisor - 1) / divisor; }
inline i64 round_up(i64 value, i64 multiple) { return ceil_div(value, multiple) * multiple; }
inline int bit_length(i64 value) { return value ? 64 - __builtin_clzll(value) : 0; }

// The sizes of one side's elements, in its unit: a byte, or a nibble if it is packed.
struct Unit {
  i64 step;
  i64 word;  // what is cast at once: complex numbers go part by part
  i64 per_byte;

  i64 vector() const { return VECTOR * per_byte; }
  i64 sector() const { return SECTOR * per_byte; }
};

// One side of a tile as rows, each contiguous in memory.
struct Image {
  struct Rows {
    i64 size, stride;  // in memory
  };
  i64 run;                          // the length of a row
  i64 slots;                        // threads to a row, one for each vector
  i64 pitch;                        // from a row to the next, in the image
  i64 height, span;                 // the number of rows; from the first element in memory to the end of the last
  int rank;                         // of the rows. If it is above ROW_RANK, no tile holds the image
  std::array<Rows, ROW_RANK> rows;  // with sizes of 1 after the last
  Index strides;                    // of the tile's dims, in the image; only from `Face::images`
};

// A box as one side sees it.
class Face {
 public:
  Unit unit;
  Index strides;
  Index order;  // of the dims, by stride

  // `pads` are the zeros that follow each dim. `cell` is the shortest row: it holds the dims of smaller strides whole,
  // and zeros between their words. `slack` is the longest gap that a row may run across.
  Face(Unit unit, Index strides, Index pads, i64 cell, i64 slack);

  Image image(const Index& extents) const { return lay_out(extents, std::numeric_limits<i64>::max(), 0, false); }
  bool holds(const Image& image) const;
  // The ways to lay a tile out. They cost global memory the same, and differ in their banks.
  std::vector<Image> images(const Index& extents) const;

 private:
  Image lay_out(const Index& extents, i64 longest, i64 gap, bool with_strides) const;

  Index pads_;
  i64 cell_, slack_;
};

}  // namespace devaddr::cuda
