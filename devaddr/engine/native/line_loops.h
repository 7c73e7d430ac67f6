// Lines that are not dense: strided, in the other byte order, or packed. The compiler vectorises them.
#pragma once

#include <type_traits>

#include "kernels.h"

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
