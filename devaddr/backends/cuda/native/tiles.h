// The tiles of a piece: their shape, their grid, and what a block does with one.
//
// All tiles of a piece have the same shape: the last one along a dim steps back over its neighbour, and writes some
// values again, so that no thread tests for an edge. Where the destination's rows are not aligned, all tiles may
// overlap by a sector, a *halo*: then each sector within a row lies whole in some tile.
#pragma once

#include <optional>

#include "warps.h"

namespace devaddr::cuda {

struct Span {
  i64 start, stop;
};

// A dim of the box around a piece. One of size 1 may be there for its zeros.
struct Side : Dim {
  i64 pad;                        // the zeros that follow it
  std::array<Span, PARTS> parts;  // where each box lies along it

  static Side whole(Dim dim) { return {dim, 0, {{{0, dim.size}, {0, dim.size}, {0, dim.size}}}}; }
};

// Boxes that are tiled as one, and the zeros written with them.
struct Piece {
  std::optional<Unit> src;  // none if it is all zeros
  Unit dst;
  std::vector<Side> dims;
  i64 cell;  // as in `Face`
  int parts;

  // The smallest tile. It holds whole each dim along which the piece is not the same throughout.
  Index least() const;
};

// A dim of the box, as blocks share it.
struct Axis {
  i64 tiles, step;
  i64 overlap;  // how far the last tile steps back
  i64 src, dst;
};

struct Choice {
  double cost = std::numeric_limits<double>::infinity();  // an estimate, in sectors
  Index shape;                                            // of a tile
  std::vector<Axis> grid;
  bool halo = false;  // tiles overlap along the first axis, and only its first and last write parts of sectors
};

// A box within the images, to be converted.
struct Part {
  i64 src, dst;
  std::array<i64, TILE_RANK> sizes;  // along the tile's loops
};

struct Tile {
  Sharing sharing;          // a tile of zeros has only the image for writing
  std::vector<Part> parts;  // and none of these
  bool grouped;             // a step of the loops converts `group` neighbours, not one
  bool blank;               // the destination's image must start as zeros: it has padding, or lone nibbles are ORed in
  bool halo;
};

// The cheapest way to tile a piece. Its cost is infinite if there is none.
Choice choose(const Piece& piece);
Tile make_tile(const Piece& piece, const Choice& choice);

}  // namespace devaddr::cuda
