// The inner loops of scaled tensors. Each works on one line: a part of a row, short enough for the first-level cache.
#pragma once

#include "kernels.h"

namespace devaddr {

constexpr i64 LONGEST_LINE = 2048;  // in values

// The largest magnitudes in a column or a block: of any value, NaN too; and of the finite values of each sign.
// A symmetric rule needs only the first.
enum Peak { ANY, POSITIVE, NEGATIVE, PEAKS };

struct Peaks {
  int kinds;  // 1 or `PEAKS`
  alignas(LINE) float of[PEAKS][LONGEST_LINE];
};

// The same for each column, as codes of the real dtype.
struct ColumnPeaks {
  alignas(LINE) char of[PEAKS][LONGEST_LINE * sizeof(float) + 3 * LINE];  // staggered across the cache's sets
};

// One for each block, or for each column. `zero_points` is null if there are none.
struct Scales {
  float *scales, *zero_points;
};

struct Scheme {
  Type values, scales;
  int rule;  // of scaled.h
  float factor;
  bool factor_divides;
};

// A line of each tensor, for a kernel to prefetch while it works. Either may be null.
struct Upcoming {
  struct {
    const char* start;
    i64 bits;  // of a value
  } lines[2];
};

struct ScaledKernels {
  // Raises the peaks of `count` columns to those of one more line.
  void (*fold)(const char* in, i64 count, const Type& real, ColumnPeaks&, int kinds, const Upcoming&);
  // Finds the largest of every `width` codes of `size` bytes. It overwrites both buffers, and returns one of them.
  char* (*reduce)(char* codes, char* spare, i64 blocks, i64 width, i64 size);
  // Both find floats, which are still to be cast. The second takes scales that were, and have the tensor's factor.
  void (*find_scales)(const Peaks&, i64 blocks, const Scheme&, float* scales);
  void (*find_zero_points)(const Peaks&, i64 blocks, const Scheme&, Scales);
  // Repeats each float `width` times. It may write a `LINE` too much.
  void (*spread)(const float* in, float* out, i64 blocks, i64 width);
  // Writes a byte for each value, and returns whether an input is NaN or infinite.
  bool (*quantize)(const float* in, char* out, i64 count, Scales, const Type& values, const Upcoming&);
  void (*dequantize)(const float* in, float* out, i64 count, Scales, const Upcoming&);
};

}  // namespace devaddr
