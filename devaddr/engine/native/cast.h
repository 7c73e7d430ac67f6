// What a cast does to one value. The host engine and the CUDA kernels both compile this file, which is
// why they give the same bits. It includes nothing, and has no branches, so that loops over it vectorise.
//
// Each type has `Raw`, its storage; `decode(raw)`, the exact value as a C++ number; and
// `encode(value, saturate, bad)`, which rounds once and sets bits in `bad` if the value overflows.
#pragma once

#ifdef __CUDACC__
#define CAST_INLINE __device__ __forceinline__
#else
#define CAST_INLINE inline __attribute__((always_inline))
#endif

// Anonymous: the host compiles this once for each instruction set, and the linker must not mix them.
namespace {
namespace cast {

using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

enum Specials { IEEE, TOP_NAN, ZERO_NAN, NONE };  // as in dtypes.py

constexpr i32 INF = 0x7f800000, MAGNITUDE = 0x7fffffff;

template <class T> constexpr bool is_float = T(0.5) != T(0);
template <class T> constexpr bool is_signed = T(-1) < T(0);
template <class T> constexpr u64 highest = ~0ull >> (64 - 8 * sizeof(T) + is_signed<T>);
template <class T> constexpr i64 lowest = is_signed<T> ? -i64(highest<T>) - 1 : 0;

template <class To, class From> CAST_INLINE To bits(From value) {
  union {
    From from;
    To to;
  } pun{value};
  return pun.to;
}
template <class T> CAST_INLINE T least(T a, T b) { return a < b ? a : b; }
template <class T> CAST_INLINE T most(T a, T b) { return a > b ? a : b; }
// By masks: the compiler would turn a chain of `?:` back into branches, which it cannot vectorise.
CAST_INLINE i32 choose(bool first, i32 a, i32 b) { return b ^ ((a ^ b) & -i32(first)); }
CAST_INLINE float power_of_two(int exponent) { return bits<float>((exponent + 127) << 23); }

// `value` as an integer in [low, high]: floats truncate and clamp, ints wrap unless they saturate.
template <class T, class V, class Bad> CAST_INLINE T to_integer(V value, i64 low, u64 high, bool saturate, Bad& bad) {
  if constexpr (is_float<V>) {
    const V epsilon = V(sizeof(V) == 4 ? 0x1p-23 : 0x1p-52);
    const V below = V(low) - most(V(1), -V(low) * epsilon), above = V(high / 2 + 1) * 2;
    if constexpr (sizeof(T) < sizeof(V)) {  // both ends of the range are exact in V
      bad |= -Bad(!(value > below) | !(value < V(high) + 1));
      value = value == value ? value : V(0);
      const V clamped = least(most(value, V(low)), V(high));
      if constexpr (sizeof(T) < 4) return T(i32(clamped));
      else return T(clamped);
    } else {
      const bool fits = (value > below) & (value < above);
      bad |= -Bad(!fits);
      const T truncated = T(fits ? most(value, V(low)) : V(0));
      return value >= above ? T(high) : value <= below ? T(low) : truncated;
    }
  } else {
    const V first = V(most(low, lowest<V>)), last = V(least(high, highest<V>));
    const u64 outside = (u64(value) - u64(first)) & ~(u64(last) - u64(first));  // the span is a power of two
    bad |= sizeof(Bad) >= sizeof(V) ? Bad(outside) : Bad(outside != 0);
    return T(saturate ? least(most(value, first), last) : value);
  }
}

// `value` as a float that rounds, to any type of 11 significant bits or fewer, as `value` itself would.
// The bits that a float cannot hold fold into one sticky bit ("round to odd"), so nothing rounds twice.
template <class V> CAST_INLINE float to_odd(V value) {
  if constexpr (sizeof(V) < 4 || (is_float<V> && sizeof(V) == 4)) {
    return float(value);
  } else if constexpr (is_float<V>) {
    // 14 bits are kept, so that this is exact down to where the last bfloat16 subnormal rounds to zero.
    constexpr u64 dropped = (1ull << 39) - 1, sign = 1ull << 63;
    const u64 raw = bits<u64>(value);
    double size = bits<double>((raw | ((raw & dropped) + dropped)) & ~(dropped | sign));
    size = ((size > 0x1.fffp127) & (size <= 0x1.fffffffffffffp1023)) ? 0x1.fffp127 : size;  // stays finite
    size = ((size < 0x1p-149) & (size > 0)) ? 0x1p-149 : size;                              // stays nonzero
    return float(bits<double>(bits<u64>(size) | (raw & sign)));
  } else if constexpr (sizeof(V) == 4) {
    const bool exact = u32(value) + (is_signed<V> ? 1u << 24 : 0) <= (is_signed<V> ? 1u << 25 : 1u << 24);
    return float(exact ? value : V((u32(value) | ((u32(value) & 511) + 511)) & ~511u));
  } else {
    const bool exact = u64(value) + (is_signed<V> ? 1ull << 52 : 0) <= 1ull << 53;
    return to_odd(double(exact ? value : V((u64(value) | ((u64(value) & 4095) + 4095)) & ~4095ull)));
  }
}

struct Bool {
  using Raw = u8;
  CAST_INLINE u8 decode(Raw raw) const { return least<u8>(raw, 1); }
  template <class V, class Bad> CAST_INLINE Raw encode(V value, bool, Bad&) const { return value != V(0); }
};

template <class T> struct Int {
  using Raw = T;
  CAST_INLINE T decode(Raw raw) const { return raw; }
  template <class V, class Bad> CAST_INLINE Raw encode(V value, bool saturate, Bad& bad) const {
    return to_integer<T>(value, lowest<T>, highest<T>, saturate, bad);
  }
};

// An integer of fewer than 8 bits, in the low bits of a byte.
struct SmallInt {
  using Raw = u8;
  u8 mask, sign;  // sign is 0 in an unsigned type
  CAST_INLINE constexpr SmallInt(int width, bool is_signed) : mask((1 << width) - 1), sign(is_signed << (width - 1)) {}
  CAST_INLINE i8 decode(Raw raw) const { return i8(((raw & mask) ^ sign) - sign); }
  template <class V, class Bad> CAST_INLINE Raw encode(V value, bool saturate, Bad& bad) const {
    return to_integer<i8>(value, -i64(sign), mask - sign, saturate, bad) & mask;
  }
};

struct Float64 {
  using Raw = double;
  CAST_INLINE double decode(Raw raw) const { return raw; }
  template <class V, class Bad> CAST_INLINE Raw encode(V value, bool, Bad&) const { return double(value); }
};

struct Float32 {
  using Raw = float;
  CAST_INLINE float decode(Raw raw) const { return raw; }
  template <class V, class Bad> CAST_INLINE Raw encode(V value, bool saturate, Bad& bad) const {
    if constexpr (is_float<V> && sizeof(V) == 8) {
      const double size = bits<double>(bits<u64>(value) & ~(1ull << 63));
      const bool over = (size >= 0x1.ffffffp127) & (size <= 0x1.fffffffffffffp1023);
      bad |= -Bad(over);
      return bits<float>(bits<u32>(float(value)) - (over & saturate));  // the code below infinity
    } else {
      return float(value);
    }
  }
};

// A float of 16 bits or fewer. Codes are magnitudes: the sign is added last.
template <class R, bool SIGNED = true> struct SmallFloat {
  using Raw = R;
  i32 width, mantissa, bias, specials;

  CAST_INLINE i32 top() const { return (1 << (width - SIGNED)) - 1; }
  CAST_INLINE i32 largest() const { return top() - choose(specials == IEEE, 1 << mantissa, specials == TOP_NAN); }
  CAST_INLINE bool scale() const { return !SIGNED && !mantissa; }  // e8m0: no zero, and code 0 is 2^-127

  CAST_INLINE float decode(Raw raw) const {
    if (sizeof(R) == 2 && bias == 127) return bits<float>(u32(raw) << 16);
    const i32 code = raw & top(), whole = raw & ((1 << width) - 1);
    const i32 normal = (code << (23 - mantissa)) + ((127 - bias) << 23);
    const i32 subnormal = scale() ? 1 << 22 : bits<i32>(float(code) * power_of_two(1 - bias - mantissa));
    i32 value = code < (1 << mantissa) ? subnormal : normal;
    value = code > largest() ? INF | 1 << 22 : value;
    value = code == (specials == IEEE ? largest() + 1 : -1) ? INF : value;
    value = whole == (specials == ZERO_NAN ? top() + 1 : -1) ? INF | 1 << 22 : value;
    return bits<float>(u32(value) | u32(whole - code) << (32 - width));
  }

  // The code nearest to the float whose bits are `size`, as if exponents had no upper end.
  CAST_INLINE i32 nearest(i32 size) const {
    const i32 shift = 23 - mantissa, odd = (size >> shift | scale()) & 1;
    const i32 normal = i32(u32(size) + ((1u << (shift - 1)) - 1 - (u32(127 - bias) << 23)) + odd) >> shift;
    if (sizeof(R) == 2 && bias == 127) return normal;
    // Adding a number whose last bit is worth one subnormal makes the hardware round.
    const float magic = power_of_two(24 - bias - mantissa);
    const i32 subnormal = choose(scale(), size >= 3 << 21, bits<i32>(bits<float>(size) + magic) - bits<i32>(magic));
    return choose(size < ((128 - bias) << 23), subnormal, normal);
  }

  CAST_INLINE i32 with_sign(i32 code, float value) const {
    const i32 sign = SIGNED ? bits<u32>(value) >> (32 - width) & (top() + 1) : 0;
    return code | choose(sizeof(R) == 1 && code == -i32(specials != ZERO_NAN), 0, sign);
  }

  template <class V, class Bad> CAST_INLINE Raw encode(V given, bool saturate, Bad& bad) const {
    const float value = to_odd(given);
    const i32 size = bits<i32>(value) & MAGNITUDE, rounded = nearest(least(size, INF));
    const i32 beyond = largest() + (!saturate & (specials != NONE));  // infinity or NaN, where there is one
    const i32 infinity = choose(specials == IEEE, largest() + 1, beyond);
    const i32 nan = choose(specials == NONE, 0, (largest() + 1) | choose(specials == IEEE, 1 << mantissa >> 1, 0));
    const i32 last_bad = choose(specials == NONE, MAGNITUDE, INF - (specials == IEEE));
    i32 code = choose(size == INF, infinity, least(rounded, beyond));
    u32 over = u32(largest() - rounded) & ~u32(last_bad - size);  // in the sign bit
    if constexpr (!SIGNED) {
      const i32 under = -i32(value < bits<float>(i32(scale())));  // the least float above 0, or 0
      over |= under;
      code = (code & ~under) | (choose(saturate, 0, nan) & under);
    }
    bad |= Bad(over >> 31);
    return Raw(choose(size > INF, nan, with_sign(code, value)));
  }
};

struct Float16 : SmallFloat<u16> {
  CAST_INLINE constexpr Float16() : SmallFloat{16, 10, 15, IEEE} {}
};
struct BFloat16 : SmallFloat<u16> {
  CAST_INLINE constexpr BFloat16() : SmallFloat{16, 7, 127, IEEE} {}
};

}  // namespace cast
}  // namespace
