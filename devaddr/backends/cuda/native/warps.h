// How the threads of a block share the conversion of a tile, without conflicts in shared memory's banks.
#pragma once

#include "images.h"

namespace devaddr::cuda {

constexpr int WARP = 32;

// A dim of the tile, as threads share it to convert. Strides are those of the images.
struct Loop {
  int dim;  // negative if the tile has too few
  i64 src, dst;
  i64 lanes, warps;            // how many lie along it
  i64 first_lane, first_warp;  // the lowest bit of a thread's number that tells those apart, as a mask
};

// The images that one side could have, with the size of its elements.
struct Candidates {
  Unit unit;
  std::vector<Image> images;
};

struct Sharing {
  Image reading, writing;
  std::array<Loop, TILE_RANK> loops;  // innermost first
};

// How many words a thread converts at once, where they are neighbours on both sides.
inline i64 group(Unit src, Unit dst) { return std::min<i64>(4, VECTOR / std::max(src.word, dst.word)); }

// The images, and the shape of a warp in the tile, that convert in few steps without bank conflicts. A step takes
// `width` words of the first dim.
Sharing share(const Index& extents, i64 width, const Candidates& src, const Candidates& dst);

}  // namespace devaddr::cuda
