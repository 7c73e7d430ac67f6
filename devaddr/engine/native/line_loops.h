// Lines that are not dense: strided, in the other byte order, or packed. The compiler vectorises them.
#pragma once

#include <type_traits>

#include "vector.h"

namespace devaddr {
namespace {

using Byte = std::uint8_t;
template <int N> using Size = std::integral_constant<int, N>;

template <int SIZE, bool SWAPS> inline void move_one(const char* in, char* out) {
  if constexpr (SWAPS && SIZE > 1 && SIZE <= 8) {
    std::conditional_t<SIZE == 2, std::uint16_t, std::conditional_t<SIZE == 4, std::uint32_t, std::uint64_t>> word;
    __builtin_memcpy(&word, in, SIZE);
    word = SIZE == 2 ? __builtin_bswap16(word) : SIZE == 4 ? __builtin_bswap32(word) : __builtin_bswap64(word);
    __builtin_memcpy(out, &word, SIZE);
  } else {
    __builtin_memcpy(out, in, SIZE);
  }
}

// Takes every `STEP`-th element, a vector at a time, and returns how many it took. It reads what lies between them.
template <int SIZE, int STEP> i64 pick_elements(const char* in, char* out, i64 count) {
  constexpr i64 EACH_TIME = WIDTH / SIZE;
  static constexpr struct Picks {
    char of[STEP][LANE];  // from each lane of the input. A negative one gives zero.
    constexpr Picks() : of() {
      for (int k = 0; k < STEP; k++)
        for (int b = 0; b < LANE; b++) {
          const int from = b / SIZE * STEP * SIZE + b % SIZE;
          of[k][b] = from / LANE == k ? from % LANE : -1;
        }
    }
  } picks;
  if (!PICKS_QUICKLY || count <= EACH_TIME) return 0;
  in_blocks(count - 1, EACH_TIME, [&](i64 first) {  // nothing after the last element may be read
    Vector picked{};
    const char* const from = in + first * STEP * SIZE;
    UNROLLED for (int k = 0; k < STEP; k++)
      picked |= pick(load_lanes(from + k * LANE, from + (k + STEP) * LANE), load_lanes(picks.of[k], picks.of[k]));
    store(out + first * SIZE, picked);
  });
  return count - 1;
}

// The usual strides are constants in their own loops, which is what lets those be vectorised.
template <int SIZE, bool SWAPS>
void move_line(const char* __restrict in, i64 in_stride, char* __restrict out, i64 out_stride, i64 count) {
  const auto loop = [&](auto from, auto to) {
    for (i64 i = 0; i < count; i++) move_one<SIZE, SWAPS>(in + i * from, out + i * to);
  };
  if (out_stride == SIZE && in_stride == SIZE) return loop(Size<SIZE>(), Size<SIZE>());
  if (out_stride == SIZE && in_stride == -SIZE) return loop(Size<-SIZE>(), Size<SIZE>());
  if (out_stride == SIZE && in_stride == 2 * SIZE) return loop(Size<2 * SIZE>(), Size<SIZE>());
  if (out_stride == SIZE && in_stride == 0) return loop(Size<0>(), Size<SIZE>());
  if constexpr (SIZE <= 4 && !SWAPS)
    if (out_stride == SIZE && (in_stride == 3 * SIZE || in_stride == 4 * SIZE)) {
      const i64 done = (in_stride == 3 * SIZE ? pick_elements<SIZE, 3> : pick_elements<SIZE, 4>)(in, out, count);
      in += done * in_stride, out += done * SIZE, count -= done;
    }
#pragma GCC unroll 4
  for (i64 i = 0; i < count; i++, in += in_stride, out += out_stride) move_one<SIZE, SWAPS>(in, out);
}

template <class F> void with_size(i64 size, F f) {
  size == 1   ? f(Size<1>())
  : size == 2 ? f(Size<2>())
  : size == 4 ? f(Size<4>())
  : size == 8 ? f(Size<8>())
              : f(Size<16>());
}

void move(const char* in, i64 in_stride, char* out, i64 out_stride, i64 count, i64 size, bool swaps) {
  with_size(size, [&](auto bytes) {
    (swaps ? move_line<bytes, true> : move_line<bytes, false>)(in, in_stride, out, out_stride, count);
  });
}

void split_nibbles(const Byte* __restrict in, Byte* __restrict out, i64 bytes) {
  for (i64 i = 0; i < bytes; i++) out[2 * i] = in[i] & 15, out[2 * i + 1] = in[i] >> 4;
}

void join_nibbles(const Byte* __restrict in, Byte* __restrict out, i64 bytes) {
  for (i64 i = 0; i < bytes; i++) out[i] = (in[2 * i] & 15) | in[2 * i + 1] << 4;
}

}  // namespace
}  // namespace devaddr
