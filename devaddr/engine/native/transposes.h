// Transposes, by squares of units in the lanes of vectors.
#pragma once

#include <utility>

#include "vector.h"

namespace devaddr {
namespace {

// Interleaves the low or the high halves of each lane of `a` and `b`, N units to a lane.
template <int N, int HALF, int... I> INLINE Vector zip(Vector a, Vector b, std::integer_sequence<int, I...>) {
  using Unit = std::conditional_t<
      N == 16, std::uint8_t,
      std::conditional_t<N == 8, std::uint16_t, std::conditional_t<N == 4, std::uint32_t, std::uint64_t>>>;
  using V = typename VectorOf<Unit>::type;
#define ZIPPED (I / N * N + HALF * N / 2 + I % N / 2 + I % 2 * N * LANES)...
#ifdef __clang__
  return Vector(__builtin_shufflevector(V(a), V(b), ZIPPED));
#else
  return Vector(__builtin_shuffle(V(a), V(b), V{ZIPPED}));
#endif
}

// Transposes N by N units in each lane, by log2(N) perfect shuffles.
template <int N> INLINE void transpose_square(Vector (&v)[N]) {
  constexpr std::make_integer_sequence<int, N * LANES> all;
  UNROLLED for (int round = 0; round < __builtin_ctz(N); round++) {
    Vector next[N];
    UNROLLED for (int i = 0; i < N / 2; i++) {
      next[2 * i] = zip<N, 0>(v[i], v[i + N / 2], all);
      next[2 * i + 1] = zip<N, 1>(v[i], v[i + N / 2], all);
    }
    UNROLLED for (int i = 0; i < N; i++)
      v[i] = next[i];
  }
}

// The `pick` that transposes the small matrix in each lane: `height` rows, `from` bytes apart, become
// `width` rows, `to` bytes apart.
INLINE Vector small_transpose(i64 height, i64 width, i64 from, i64 to, i64 element) {
  std::uint8_t bytes[LANE] = {};
  for (i64 r = 0; r < height; r++)
    for (i64 c = 0; c < width; c++)
      for (i64 b = 0; b < element; b++) bytes[c * to + r * element + b] = r * from + c * element + b;
  return load_lanes((const char*)bytes, (const char*)bytes);
}

// Hides the sum from the compiler, which would otherwise keep a pointer for each row, on the stack.
template <class T> INLINE void advance(T*& pointer, i64 bytes) {
  pointer += bytes;
  asm("" : "+r"(pointer));
}

// Lanes hold different rows, so whole vectors are stored. Needs `WIDTH` bytes of height.
// When NARROW, at most N columns fill a lane several rows at a time, and `pick` sorts them into units.
template <int N, bool NARROW, bool EVEN>
__attribute__((flatten)) void transpose_tall(const char* in, char* out, const Matrices& m, const Wanted& wanted) {
  const i64 element = NARROW ? m.element : LANE / N, per_unit = LANE / N / element, pitch = m.pitch;
  const i64 height = m.height, width = m.width, block = LANES * N * per_unit, stride = height * element;
  const i64 step = per_unit * pitch;
  const Vector order = NARROW ? small_transpose(per_unit, width, pitch, LANE / N, element) : Vector{};
  const std::int32_t* rows = m.rows;
  Prefetcher ahead(wanted, m.count * ((width + N - 1) / N) * (height * element / WIDTH));
  const auto square = [&](const char* first, i64 r, i64 c, i64 count) __attribute__((always_inline)) {
    const char* from = first + c * element + (EVEN ? r * pitch : 0);
    Vector v[N];
    UNROLLED for (int k = 0; k < N; k++) {
      if (EVEN) v[k] = load_lanes(from, from + (LANES - 1) * N * step), advance(from, step);
      else v[k] = load_lanes(from + rows[r + k], from + rows[r + k + (LANES - 1) * N]);
      if (NARROW) v[k] = pick(v[k], order);
    }
    ahead.step();
    transpose_square(v);
    char* to = out + c * stride + r * element;
    UNROLLED for (int k = 0; k < N; k++, advance(to, stride)) {
      if (k == count) break;
      store(to, v[k]);
    }
  };
  for (i64 left = m.count; left--; rows += height, out += width * stride) {
    const char* const first = in + (EVEN ? rows[0] : 0);
    if (NARROW || width < N) {
      in_blocks(height, block, [&](i64 r) { square(first, r, 0, width); });
    } else if (EVEN && height < 2 * block) {  // the inner loop should be a long one
      in_blocks(height, block, [&](i64 r) { in_blocks(width, N, [&](i64 c) { square(first, r, c, N); }); });
    } else {
      in_blocks(width, N, [&](i64 c) { in_blocks(height, block, [&](i64 r) { square(first, r, c, N); }); });
    }
  }
}

// Lanes hold different columns, so whole vectors are loaded. Works for any shape.
// When NARROW, there are at most N rows, and `pick` interleaves the units that come out.
template <int N, bool NARROW>
__attribute__((flatten)) void transpose_wide(const char* in, char* out, const Matrices& m, const Wanted& wanted) {
  const i64 element = NARROW ? m.element : LANE / N, per_unit = LANE / N / element;
  const i64 height = m.height, width = m.width, stride = height * element;
  const Vector order = NARROW ? small_transpose(height, per_unit, LANE / N, stride, element) : Vector{};
  const std::int32_t* rows = m.rows;
  Prefetcher ahead(wanted, m.count * ((height + N - 1) / N) * ((width * element + WIDTH - 1) / WIDTH));
  for (i64 left = m.count; left--; rows += height, out += width * stride)
    in_blocks(height, N, [&](i64 r) {
      const char* from[N];
      UNROLLED for (int k = 0; k < N; k++)
        from[k] = in + rows[r + k < height ? r + k : r];
      in_blocks(width * element, WIDTH, [&](i64 c) {
        char* to = out + r * element + c * height;
        Vector v[N];
        UNROLLED for (int k = 0; k < N; k++)
          v[k] = load(from[k] + c);
        ahead.step();
        transpose_square(v);
        UNROLLED for (int k = 0; k < N; k++)
          v[k] = NARROW ? pick(v[k], order) : v[k];
        UNROLLED for (int lane = 0; lane < LANES; lane++) UNROLLED
          for (int k = 0; k < N; k++, advance(to, per_unit * stride)) store_lane(to, v[k], lane);
      });
    });
}

// Tries squares from the smallest up: a narrow matrix wastes the least in the smallest that holds it.
template <int N = 2> void transpose(const char* in, char* out, const Matrices& m, const Wanted& wanted) {
  const bool tall = m.height * m.element >= WIDTH;
  if constexpr (N < LANE)
    if (N * m.element < LANE) {
      if (m.height <= N) return transpose_wide<N, true>(in, out, m, wanted);
      const bool close = m.pitch > 0 && m.pitch <= N * m.element;
      if (tall && close && m.width <= N) return transpose_tall<N, true, true>(in, out, m, wanted);
      return transpose<2 * N>(in, out, m, wanted);
    }
  if (!tall) return transpose_wide<N, false>(in, out, m, wanted);
  return m.pitch ? transpose_tall<N, false, true>(in, out, m, wanted)
                 : transpose_tall<N, false, false>(in, out, m, wanted);
}

}  // namespace
}  // namespace devaddr
