// One thread's share of one run of a program: pieces of boxes, read, cast, permuted and written.
#pragma once

#include "tile.h"

namespace devaddr {

struct Transfer {
  const Kernels& kernels;
  const Element &from, &to;
  const Cast& cast;
  const char* src;
  char* dst;  // null: only look for overflow
  bool saturate;
  bool prefetches;  // the source is unlikely to be in cache
  bool streams;     // the result would not stay there
};

// Allocates this thread's buffers, if it has none. After that, nothing here can fail.
void reserve_buffers();

// Runs `count` pieces of a box from `first` on, and returns whether a value overflowed.
bool run_pieces(const Transfer& transfer, const Tiling& tiling, i64 first, i64 count);

}  // namespace devaddr
