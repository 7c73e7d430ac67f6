// One thread's share of one run of a program: pieces of boxes, read, cast, permuted and written.
#pragma once

#include "tiling.h"

namespace devaddr {

struct Transfer {
  const Kernels& kernels;
  const Conversion& conversion;
  const char* src;
  char* dst;  // null: only look for overflow
  bool saturate;
};

// Allocates this thread's buffers, if it has none. After that, nothing here can fail.
void reserve_buffers();

// Runs `count` pieces of a box from `first` on, and returns whether a value overflowed.
bool run_pieces(const Transfer& transfer, const Tiling& tiling, i64 first, i64 count);

}  // namespace devaddr
