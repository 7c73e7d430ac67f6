// Casts in few instructions, for the values that most tensors hold.
#pragma once

#include "common.cuh"

// The greatest finite value, which is never subnormal.
CAST_INLINE float greatest(Float8 type) {
  return bits<float>((type.largest() << (23 - type.mantissa)) + ((127 - type.bias) << 23));
}

// Up to a word of signed small floats, `BITS` apart, nearest to `values`. None may be NaN. Those out of range clamp.
template <int BITS, int N> CAST_INLINE u32 pack_floats(Float8 type, const float* values) {
#if __CUDA_ARCH__ >= (100 * __CUDACC_VER_MAJOR__ + __CUDACC_VER_MINOR__ > 1200 ? 890 : 900)  // 12.0 lacks it on sm_89
  const bool is_e4m3 = type.specials == TOP_NAN && type.bias == 7, is_e5m2 = type.specials == IEEE && type.bias == 15;
  if (BITS == 8 && (is_e4m3 || is_e5m2)) {
    const auto at = [&](int i) { return i < N ? values[i] : 0.0f; };
    u32 word;
#define CONVERT(TYPE)                                                                                           \
  asm("{ .reg .b16 a, b; cvt.rn.satfinite." TYPE ".f32 a, %2, %1; cvt.rn.satfinite." TYPE ".f32 b, %4, %3;" \
      " mov.b32 %0, {a, b}; }" : "=r"(word) : "f"(at(0)), "f"(at(1)), "f"(at(2)), "f"(at(3)))
    if (is_e4m3) CONVERT("e4m3x2");
    else CONVERT("e5m2x2");
#undef CONVERT
    return word;
  }
#endif
  // Adding a number whose last bit is worth the last bit of the result makes the hardware round. The sum then holds
  // the significand in its low bits, and the exponent in its own. `offset` makes the two add up to the code.
  const i32 shift = 23 - type.mantissa, least_normal = 128 - type.bias;
  const i32 offset = -(least_normal + shift) << type.mantissa & 255;
  const float factor = bits<float>((127 + shift) << 23 | offset), high = greatest(type);
  u32 codes = 0, signs = 0;
#pragma unroll
  for (int i = 0; i < N; i++) {
    const float size = fminf(fabsf(values[i]), high);
    const float binade = bits<float>(most(bits<i32>(size) & INF, least_normal << 23));
    const u32 sum = bits<u32>(__fmaf_rn(binade, factor, size));
    codes = __funnelshift_r(codes, sum + (sum >> shift), BITS);
    signs = __funnelshift_l(bits<u32>(values[N - 1 - i]), signs, BITS);
  }
  codes >>= 32 - N * BITS;
  constexpr u32 ONES = ~0u / ((1 << BITS) - 1), TOPS = ONES << (BITS - 1);
  const u32 may_be_negative = codes + (type.specials == ZERO_NAN ? TOPS - ONES : TOPS);  // in each top bit
  return codes | (signs & may_be_negative & TOPS) >> (BITS - type.width);
}

// Shortcuts that agree with cast.h on numbers in range. Any other value is `rare`, and must be cast again.
struct Shortcut {
  bool saturate;
  u32 bad = 0;
  bool rare = false;

  template <class T> CAST_INLINE auto decode(T type, typename T::Raw raw) { return type.decode(raw); }
  template <class T, class V> CAST_INLINE auto encode(T type, V value) { return type.encode(value, saturate, bad); }

  CAST_INLINE float decode(Float16, u16 raw) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(raw));
    rare |= value != value;
    return value;
  }
  template <class V> CAST_INLINE u16 encode(Float16, V given) {
    const float value = to_odd(given);
    u16 raw;
    if constexpr (sizeof(V) == 1) asm("cvt.rn.f16.s16 %0, %1;" : "=h"(raw) : "h"(i16(given)));
    else asm("cvt.rn.f16.f32 %0, %1;" : "=h"(raw) : "f"(value));
    rare |= sizeof(V) > 1 && !(fabsf(value) <= 65504.0f);
    return raw;
  }

  template <class V> CAST_INLINE u16 encode(BFloat16 type, V given) {
    const float value = to_odd(given);
    rare |= is_float<V> && !(fabsf(value) <= 0x1.fep127f);
#if __CUDA_ARCH__ >= 800
    u16 raw;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(raw) : "f"(value));
    return raw;
#else
    return type.nearest(bits<i32>(value));
#endif
  }

  // The fields go where a float has them, and a product moves the exponent. Subnormals come out right too.
  CAST_INLINE float decode(Float8 type, u8 raw) {
    const u32 code = raw & type.top(), sign = u32(raw) << (32 - type.width) & ~MAGNITUDE;
    const u32 moved = code << (23 - type.mantissa) | sign;
    rare |= (code > type.largest()) | (moved == (type.specials == ZERO_NAN ? 1u << 31 : ~0u));
    return bits<float>(moved) * power_of_two(127 - type.bias);
  }

  template <class T, class V, int N> CAST_INLINE Group<typename T::Raw, N> encode_all(T type, const V (&given)[N]) {
    Group<typename T::Raw, N> result;
#pragma unroll
    for (int i = 0; i < N; i++) result.words[i] = encode(type, given[i]);
    return result;
  }
  template <class V, int N> CAST_INLINE Group<u8, N> encode_all(Float8 type, const V (&given)[N]) {
    float values[N];
#pragma unroll
    for (int i = 0; i < N; i++) values[i] = to_odd(given[i]), rare |= !(fabsf(values[i]) <= greatest(type));
    return bits<Group<u8, N>>(pack_floats<8, N>(type, values));
  }
};
