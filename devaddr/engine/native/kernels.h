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

// The same for ordinary values, those that are finite and in range. It returns whether all were; if not,
// what it wrote is wrong. With `stream` it writes as `Kernels::stream` does, and needs whole lines.
using QuickCast = bool (*)(const char* in, char* out, i64 blocks, const Type& from, const Type& to, bool stream);
QuickCast find_avx2_cast(const Type& from, const Type& to);  // null for a pair that has none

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

struct Kernels {
  const char* name;
  CastSteps (*find_cast)(const Type& from, const Type& to);
  QuickCast (*find_quick_cast)(const Type& from, const Type& to);  // may be null
  // Elements of `size` bytes, with their bytes reversed if it `swaps`.
  void (*move)(const char* in, i64 in_stride, char* out, i64 out_stride, i64 count, i64 size, bool swaps);
  void (*make_complex)(const char* real, char* out, i64 count, i64 size);
  void (*split_nibbles)(const std::uint8_t* in, std::uint8_t* out, i64 bytes);
  void (*join_nibbles)(const std::uint8_t* in, std::uint8_t* out, i64 bytes);
  // For elements of 1, 2, 4 or 8 bytes.
  void (*transpose)(const char* in, char* out, const Matrices&);
  // Appends the `bytes` at each of `rows`, each followed by `pad` zero bytes. It needs the same slack.
  void (*collect)(const char* in, char* out, const std::int32_t* rows, i64 count, i64 bytes, i64 pad);
  void (*copy)(const char* in, char* out, i64 bytes);
  // A copy that bypasses the caches. The thread must call `fence` before another may read the result.
  void (*stream)(const char* in, char* out, i64 bytes);
  void (*fence)();
};

// The levels that this processor can run, the best one last, and then a null.
const Kernels* const* levels();

}  // namespace devaddr
