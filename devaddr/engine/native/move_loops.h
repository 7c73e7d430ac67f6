// Copies and transposes, written once over a vector of one or two 16-byte lanes.
//
// AVX-512 uses two lanes as well: with four, a vector would be longer than the blocks of most formats.
#pragma once

#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "kernels.h"

#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

namespace devaddr {
namespace {

#ifdef __AVX2__
constexpr int LANES = 2;
#else
constexpr int LANES = 1;
#endif
constexpr int LANE = 16, WIDTH = LANES * LANE;

template <class T> struct VectorOf {
  typedef T type __attribute__((vector_size(WIDTH)));
};
using Vector = VectorOf<std::uint8_t>::type;

INLINE Vector load(const char* from) {
  Vector v;
  __builtin_memcpy(&v, from, WIDTH);
  return v;
}

INLINE void store(char* to, Vector v) { __builtin_memcpy(to, &v, WIDTH); }

#ifdef __AVX2__
INLINE Vector load_lanes(const char* first, const char* last) {
  return Vector(_mm256_inserti128_si256(_mm256_castsi128_si256(_mm_loadu_si128((const __m128i*)first)),
                                        _mm_loadu_si128((const __m128i*)last), 1));
}
INLINE void store_lane(char* to, Vector v, int lane) {
  _mm_storeu_si128((__m128i*)to, lane ? _mm256_extracti128_si256(__m256i(v), 1) : _mm256_castsi256_si128(__m256i(v)));
}
INLINE Vector pick(Vector v, Vector bytes) { return Vector(_mm256_shuffle_epi8(__m256i(v), __m256i(bytes))); }
#else
INLINE Vector load_lanes(const char* first, const char*) { return load(first); }
INLINE void store_lane(char* to, Vector v, int) { store(to, v); }
INLINE Vector pick(Vector v, Vector bytes) {
#ifdef __aarch64__
  return Vector(vqtbl1q_u8(uint8x16_t(v), uint8x16_t(bytes)));
#else
  Vector picked{};
  for (int i = 0; i < LANE; i++) picked[i] = v[bytes[i]];
  return picked;
#endif
}
#endif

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

// Blocks that would pass the end move back, and do some work twice.
INLINE i64 fitted(i64 start, i64 block, i64 size) {
  return start + block <= size ? start : size > block ? size - block : 0;
}

// Lanes hold different rows, so whole vectors are stored. Needs `WIDTH` bytes of height.
// When NARROW, at most N columns fill a lane several rows at a time, and `pick` sorts them into units.
template <int N, bool NARROW, bool EVEN> void transpose_tall(const char* in, char* out, const Matrices& m) {
  const i64 element = NARROW ? m.element : LANE / N, per_unit = LANE / N / element, step = per_unit * m.pitch;
  const i64 height = m.height, width = m.width, block = LANES * N * per_unit, stride = height * element;
  const Vector order = NARROW ? small_transpose(per_unit, width, m.pitch, LANE / N, element) : Vector{};
  const std::int32_t* rows = m.rows;
  const auto columns = [&](i64 c, i64 count) __attribute__((always_inline)) {
    const char* const first = in + c * element + (EVEN ? rows[0] : 0);
    for (i64 start = 0; start < height; start += block) {
      const i64 r = start + block <= height ? start : height - block;
      const char* from = first + (EVEN ? r * m.pitch : 0);
      Vector v[N];
      UNROLLED for (int k = 0; k < N; k++) {
        if (EVEN) v[k] = load_lanes(from, from + (LANES - 1) * N * step), advance(from, step);
        else v[k] = load_lanes(from + rows[r + k], from + rows[r + k + (LANES - 1) * N]);
        if (NARROW) v[k] = pick(v[k], order);
      }
      transpose_square(v);
      char* to = out + c * stride + r * element;
      UNROLLED for (int k = 0; k < N; k++, advance(to, stride)) {
        if (k == count) break;
        store(to, v[k]);
      }
    }
  };
  for (i64 left = m.count; left--; rows += height, out += width * stride) {
    i64 c = 0;
    for (; c + N <= width; c += N) columns(c, N);
    if (c < width) columns(c ? width - N : 0, c ? N : width);
  }
}

// Lanes hold different columns, so whole vectors are loaded. Works for any shape.
// When NARROW, there are at most N rows, and `pick` interleaves the units that come out.
template <int N, bool NARROW> void transpose_wide(const char* in, char* out, const Matrices& m) {
  const i64 element = NARROW ? m.element : LANE / N, per_unit = LANE / N / element;
  const i64 height = m.height, width = m.width, stride = height * element;
  const Vector order = NARROW ? small_transpose(height, per_unit, LANE / N, stride, element) : Vector{};
  const std::int32_t* rows = m.rows;
  for (i64 left = m.count; left--; rows += height, out += width * stride)
    for (i64 start = 0; start < height; start += N) {
      const i64 r = fitted(start, N, height);
      const char* from[N];
      UNROLLED for (int k = 0; k < N; k++)
        from[k] = in + rows[r + k < height ? r + k : r];
      for (i64 next = 0; next < width * element; next += WIDTH) {
        const i64 c = fitted(next, WIDTH, width * element);
        char* to = out + r * element + c * height;
        Vector v[N];
        UNROLLED for (int k = 0; k < N; k++)
          v[k] = load(from[k] + c);
        transpose_square(v);
        UNROLLED for (int k = 0; k < N; k++)
          v[k] = NARROW ? pick(v[k], order) : v[k];
        UNROLLED for (int lane = 0; lane < LANES; lane++) UNROLLED
          for (int k = 0; k < N; k++, advance(to, per_unit * stride)) store_lane(to, v[k], lane);
      }
    }
}

// Tries squares from the smallest up: a narrow matrix wastes the least in the smallest that holds it.
template <int N = 2> void transpose_by(const char* in, char* out, const Matrices& m) {
  const bool tall = m.height * m.element >= WIDTH;
  if constexpr (N < LANE)
    if (N * m.element < LANE) {
      if (m.height <= N) return transpose_wide<N, true>(in, out, m);
      if (tall && m.pitch > 0 && m.pitch <= N * m.element) return transpose_tall<N, true, true>(in, out, m);
      return transpose_by<2 * N>(in, out, m);
    }
  if (!tall) return transpose_wide<N, false>(in, out, m);
  return m.pitch ? transpose_tall<N, false, true>(in, out, m) : transpose_tall<N, false, false>(in, out, m);
}

void transpose(const char* in, char* out, const Matrices& m) { transpose_by(in, out, m); }

void collect(const char* in, char* out, const std::int32_t* rows, i64 count, i64 bytes, i64 pad) {
  const auto each = [&](auto move) __attribute__((always_inline)) {
    UNROLLED for (i64 i = 0; i < count; i++, out += bytes + pad)
      move(in + rows[i]);
  };
  if (!pad && bytes <= LANE) return each([&](const char* from) { __builtin_memcpy(out, from, LANE); });
  if (!pad && bytes <= 2 * LANE) return each([&](const char* from) { __builtin_memcpy(out, from, 2 * LANE); });
  if (bytes <= WIDTH && pad <= WIDTH)
    return each([&](const char* from) { store(out, load(from)), store(out + bytes, Vector{}); });
  for (i64 i = 0; i < count; i++, out += bytes + pad) {
    for (i64 at = 0; at < bytes; at += WIDTH) store(out + at, load(in + rows[i] + at));
    for (i64 at = 0; at < pad; at += WIDTH) store(out + bytes + at, Vector{});
  }
}

// Unlike memcpy, never a string instruction: those start slowly, and on Zen 3 crawl at some alignments.
void copy(const char* in, char* out, i64 bytes) {
  if (bytes < 2 * WIDTH) return void(__builtin_memcpy(out, in, bytes));
  const auto two = [&](i64 at) { store(out + at, load(in + at)), store(out + at + WIDTH, load(in + at + WIDTH)); };
  for (i64 at = 0; at < bytes - 2 * WIDTH; at += 2 * WIDTH) two(at);
  two(bytes - 2 * WIDTH);
}

#ifdef __x86_64__
void stream(const char* in, char* out, i64 bytes) {
  const i64 head = -std::uintptr_t(out) % LINE;
  if (bytes < head + LINE) return copy(in, out, bytes);
  if (head) copy(in, out, head);
  i64 at = head;
  for (; at + LINE <= bytes; at += LINE) UNROLLED
    for (int part = 0; part < LINE; part += WIDTH) {
#ifdef __AVX2__
      _mm256_stream_si256((__m256i*)(out + at + part), __m256i(load(in + at + part)));
#else
      _mm_stream_si128((__m128i*)(out + at + part), __m128i(load(in + at + part)));
#endif
    }
  if (at < bytes) copy(in + at, out + at, bytes - at);
}
void fence() { _mm_sfence(); }
#else
// Arm cores notice a stream of whole lines by themselves.
void stream(const char* in, char* out, i64 bytes) { copy(in, out, bytes); }
void fence() {}
#endif

}  // namespace
}  // namespace devaddr
