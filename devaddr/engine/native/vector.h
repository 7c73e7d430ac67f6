// A vector of one or two 16-byte lanes, over which copies and transposes are written once.
//
// AVX-512 uses two lanes as well: with four, a vector would be longer than the blocks of most formats.
#pragma once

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

#if defined(__AVX2__) || defined(__aarch64__)
constexpr bool PICKS_QUICKLY = true;  // in one instruction, where an index of -1 gives 0
#else
constexpr bool PICKS_QUICKLY = false;
#endif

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

// A store that bypasses the caches, to an aligned address. Arm cores notice whole lines by themselves.
INLINE void bypass(char* to, Vector v) {
#if defined(__AVX2__)
  _mm256_stream_si256((__m256i*)to, __m256i(v));
#elif defined(__x86_64__)
  _mm_stream_si128((__m128i*)to, __m128i(v));
#else
  store(to, v);
#endif
}

// Calls `f` with the start of each block. One that would pass the end moves back, and does some work twice.
template <class F> INLINE void in_blocks(i64 size, i64 block, F f) {
  const i64 last = size > block ? size - block : 0;
  i64 start = 0;
  do f(start < last ? start : last);
  while ((start += block) < size);
}

// Asks for the wanted lines evenly over some work, so that memory is never idle and never swamped.
class Prefetcher {
 public:
  INLINE Prefetcher(const Wanted& wanted, i64 steps)
      : base_(wanted.base),
        next_(wanted.list),
        end_(next_ + wanted.count),
        rate_(wanted.count ? std::uint32_t(ONE * wanted.count) / std::uint32_t(steps) + 1 : 0) {}
  INLINE ~Prefetcher() {
    while (next_ < end_) prefetch(base_, next_++->from);
  }
  INLINE void step() {
    for (owed_ += rate_; owed_ >= ONE && next_ < end_; owed_ -= ONE) prefetch(base_, next_++->from);
  }

 private:
  static constexpr i64 ONE = 256;
  const char* const base_;
  const Move *next_, *const end_;
  const i64 rate_;
  i64 owed_ = 0;
};

}  // namespace
}  // namespace devaddr
