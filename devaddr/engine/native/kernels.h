// The inner loops, one set for each instruction set. Casts know no layout, and transposes no dtype.
#pragma once

#include <cstddef>
#include <cstdint>

namespace devaddr {

using i64 = std::int64_t;
using std::size_t;

enum class Kind { Bool, Int, Float, Complex };

// A row of the table in dtypes.py. `bits` are those of one part of a complex number.
struct Type {
  Kind kind;
  int bits, is_signed, mantissa, bias, specials;
};

// Casts `blocks * CAST_BLOCK` values, and returns whether one overflowed.
constexpr i64 CAST_BLOCK = 32;
using CastKernel = bool (*)(const char* in, char* out, i64 blocks, const Type& from, const Type& to, bool saturate);

// A segment, and where it goes, in bytes. The kernels that follow a list of these know nothing of shapes.
struct Move {
  i64 from, to;
};

// The source of some moves, for a kernel to prefetch while it does its own work.
struct Wanted {
  const char* base;
  const Move* list;
  i64 count;
};

// Segments of one size. With each, the one `ahead` moves on is prefetched from `later`, if that is not null.
// A segment of a line or more is taken to straddle one more.
struct Moves {
  const Move* list;
  i64 count;
  const char* later;
  i64 ahead;
};

// Casts an even number of segments, and says whether it got them right. With `stream` it bypasses the
// caches, in whole lines.
constexpr i64 SEGMENT = CAST_BLOCK / 2;           // in values
enum class Verdict { Right, Overflowed, Wrong };  // the second is right too, unless values should saturate
using QuickCast = Verdict (*)(const char* in, char* out, const Moves&, const Type& from, const Type& to, bool stream);

// Either may be null.
struct QuickCasts {
  QuickCast ordinary;  // for values that are finite and in range
  QuickCast careful;   // for some more: infinities, NaN and overflow, or large integers
};
QuickCasts find_avx2_casts(const Type& from, const Type& to);

// A cast to or from a float of 16 bits or fewer takes two steps, through float32, so that only a
// fraction of the pairs need a kernel. `second` is null for the others.
struct CastSteps {
  CastKernel first, second;
};

constexpr i64 VECTOR = 32;  // the most bytes that a kernel moves at once
constexpr i64 LINE = 64;    // of the cache

// out[m][c][r] = in[rows[m][r] + c], for `count` matrices m. A kernel may write garbage past what it has
// written so far, and read up to a `VECTOR` past a row, so the buffers need slack.
struct Matrices {
  const std::int32_t* rows;  // in bytes
  i64 count, height, width, element;
  i64 pitch;  // between rows, in bytes, if it is the same throughout each matrix; else 0
};

// The start of a cache line, not written yet because the run ended there.
struct Carry {
  char* end;  // of the run; null if nothing is carried
  char line[LINE];
};

// Runs of at least a line that follow each other in a buffer. If they start or end inside lines, the
// buffer needs a `LINE` of slack on both sides, and each carry a `flush` in the end.
struct Streams {
  const i64* offsets;  // where each goes
  i64 count, bytes;
  Carry* carries;  // one for each
};

struct ScaledKernels;

struct Kernels {
  const char* name;
  CastSteps (*find_cast)(const Type& from, const Type& to);          // from a real type
  QuickCasts (*find_quick_casts)(const Type& from, const Type& to);  // may be null
  // Elements of `size` bytes, with their bytes reversed if it `swaps`.
  void (*move)(const char* in, i64 in_stride, char* out, i64 out_stride, i64 count, i64 size, bool swaps);
  void (*split_nibbles)(const std::uint8_t* in, std::uint8_t* out, i64 bytes);
  void (*join_nibbles)(const std::uint8_t* in, std::uint8_t* out, i64 bytes);
  // For elements of 1, 2, 4 or 8 bytes.
  void (*transpose)(const char* in, char* out, const Matrices&, const Wanted&);
  // Segments of 1, 2, 4, ... `LINE` bytes.
  void (*rearrange)(const char* in, char* out, const Moves&, i64 bytes);
  void (*copy)(const char* in, char* out, i64 bytes);
  // A copy that bypasses the caches. The thread must call `fence` before another may read the result.
  void (*stream)(const char* in, char* base, const Streams&, const Wanted&);
  void (*fence)();
  const ScaledKernels* scaled;
};

// These are static, so that each level has its own. A prefetched line need not exist.
static inline i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
template <int CACHE_LEVEL = 1> static inline void prefetch(const char* base, i64 offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(std::uintptr_t(base) + offset), 0, 4 - CACHE_LEVEL);
}
static inline void flush(const Carry& carry) {
  if (const i64 bytes = std::uintptr_t(carry.end) % LINE) __builtin_memcpy(carry.end - bytes, carry.line, bytes);
}

// The levels that this processor can run, the best one last, and then a null.
const Kernels* const* levels();

}  // namespace devaddr
