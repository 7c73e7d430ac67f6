// The casts of cast.h as loops. The compiler vectorises them; only float16 needs instructions by name.
#pragma once

#include <type_traits>

#ifdef __F16C__
#include <immintrin.h>
#endif

#include "cast.h"
#include "kernels.h"

namespace devaddr {
namespace {

using cast::BFloat16, cast::Float16, cast::Float32, cast::i32, cast::u32;
using Float8 = cast::SmallFloat<cast::u8>;
using UnsignedFloat8 = cast::SmallFloat<cast::u8, false>;

// The first step towards a small float.
struct OddFloat32 {
  using Raw = float;
  template <class V> CAST_INLINE Raw encode(V value, bool, u32&) const { return cast::to_odd(value); }
};

template <class T> CAST_INLINE T make(const Type& type) {
  if constexpr (std::is_same_v<T, cast::SmallInt>) return T(type.bits, type.is_signed);
  else if constexpr (std::is_empty_v<T> || sizeof(typename T::Raw) == 2) return T();
  else return T{type.bits, type.mantissa, type.bias, type.specials};
}

template <class T> CAST_INLINE T get(const char* array, i64 i) {
  T value;
  __builtin_memcpy(&value, array + i * sizeof(T), sizeof(T));
  return value;
}

template <class T> CAST_INLINE void put(char* array, i64 i, T value) {
  __builtin_memcpy(array + i * sizeof(T), &value, sizeof(T));
}

template <class From, class To>
bool convert(const char* __restrict in, char* __restrict out, i64 blocks, const Type& from, const Type& to, bool saturate) {
  const From reader = make<From>(from);
  const To writer = make<To>(to);
  u32 bad = 0;
  for (i64 i = 0; i < blocks * CAST_BLOCK; i++)
    put(out, i, writer.encode(reader.decode(get<typename From::Raw>(in, i)), saturate, bad));
  return bad;
}

// Rounds floats as if none were large or NaN, and returns the bits of the largest magnitude.
template <class To> CAST_INLINE i32 round_ordinary(const char* __restrict in, char* __restrict out, i64 blocks, To type) {
  i32 peak = 0;
  for (i64 i = 0; i < blocks * CAST_BLOCK; i++) {
    const i32 size = get<i32>(in, i) & cast::MAGNITUDE;
    peak = cast::most(peak, size);
    put(out, i, typename To::Raw(type.with_sign(type.nearest(size), get<float>(in, i))));
  }
  return peak;
}

#ifdef __F16C__
#ifdef __AVX512F__
using Floats = __m512;
using Halves = __m256i;
CAST_INLINE Halves to_halves(Floats v) { return _mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT); }
CAST_INLINE Floats to_floats(Halves v) { return _mm512_maskz_cvtph_ps(0xffff, v); }
#else
using Floats = __m256;
using Halves = __m128i;
CAST_INLINE Halves to_halves(Floats v) { return _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }
CAST_INLINE Floats to_floats(Halves v) { return _mm256_cvtph_ps(v); }
#endif
constexpr i64 FLOATS = sizeof(Floats) / 4;

template <> CAST_INLINE i32 round_ordinary(const char* __restrict in, char* __restrict out, i64 blocks, Float16) {
  typedef i32 Ints __attribute__((vector_size(sizeof(Floats))));
  Ints peaks{};
#pragma GCC unroll 2
  for (i64 i = 0; i < blocks * (CAST_BLOCK / FLOATS); i++) {
    const Ints size = get<Ints>(in, i) & cast::MAGNITUDE;
    peaks = peaks > size ? peaks : size;
    put(out, i, to_halves(get<Floats>(in, i)));
  }
  i32 peak = 0;
  for (i64 lane = 0; lane < FLOATS; lane++) peak = cast::most(peak, peaks[lane]);
  return peak;
}

template <>
bool convert<Float16, Float32>(const char* __restrict in, char* __restrict out, i64 blocks, const Type&, const Type&, bool) {
#pragma GCC unroll 2
  for (i64 i = 0; i < blocks * (CAST_BLOCK / FLOATS); i++) put(out, i, to_floats(get<Halves>(in, i)));
  return false;
}
#endif

// Nearly all data is in range, where rounding takes half the work. A stretch that is not is done again.
template <class To>
bool narrow(const char* in, char* out, i64 blocks, const Type& from, const Type& to, bool saturate) {
  const To type = make<To>(to);
  const i32 largest = (type.largest() << (23 - type.mantissa)) + ((127 - type.bias) << 23);
  bool bad = false;
  for (i64 now; blocks; blocks -= now) {
    now = cast::least<i64>(blocks, 32);
    if (round_ordinary(in, out, now, type) > largest) bad |= convert<Float32, To>(in, out, now, from, to, saturate);
    in += now * CAST_BLOCK * sizeof(float), out += now * CAST_BLOCK * sizeof(typename To::Raw);
  }
  return bad;
}

template <class T> struct Tag { using type = T; };

bool is_small_float(const Type& type) { return type.kind >= Kind::Float && type.bits <= 16; }

template <class F> CastKernel with_small_float(const Type& type, F f) {
  if (type.bits == 16) return type.bias == 127 ? f(Tag<BFloat16>()) : f(Tag<Float16>());
  return type.is_signed ? f(Tag<Float8>()) : f(Tag<UnsignedFloat8>());
}

template <class F> CastKernel with_native(const Type& type, F f) {
  using namespace cast;
  if (type.kind == Kind::Bool) return f(Tag<Bool>());
  if (type.kind != Kind::Int) return type.bits == 32 ? f(Tag<Float32>()) : f(Tag<Float64>());
  switch (type.bits) {
    case 8: return type.is_signed ? f(Tag<Int<i8>>()) : f(Tag<Int<u8>>());
    case 16: return type.is_signed ? f(Tag<Int<i16>>()) : f(Tag<Int<u16>>());
    case 32: return type.is_signed ? f(Tag<Int<i32>>()) : f(Tag<Int<u32>>());
    case 64: return type.is_signed ? f(Tag<Int<cast::i64>>()) : f(Tag<Int<u64>>());
    default: return f(Tag<SmallInt>());
  }
}

template <class From> CastKernel to_native(const Type& to) {
  return with_native(to, [](auto tag) -> CastKernel { return convert<From, typename decltype(tag)::type>; });
}

CastSteps find_cast(const Type& from, const Type& to) {
  if (!is_small_float(from) && !is_small_float(to))
    return {with_native(from, [&](auto tag) { return to_native<typename decltype(tag)::type>(to); }), nullptr};
  const CastKernel first = is_small_float(from)
      ? with_small_float(from, [](auto tag) -> CastKernel { return convert<typename decltype(tag)::type, Float32>; })
      : with_native(from, [](auto tag) -> CastKernel { return convert<typename decltype(tag)::type, OddFloat32>; });
  const CastKernel second = !is_small_float(to) ? to_native<Float32>(to) : with_small_float(to, [](auto tag) -> CastKernel {
    using To = typename decltype(tag)::type;
    if constexpr (std::is_same_v<To, UnsignedFloat8>) return convert<Float32, To>;
    else return narrow<To>;
  });
  const auto is_float32 = [](const Type& type) { return type.kind >= Kind::Float && type.bits == 32; };
  if (is_float32(from)) return {second, nullptr};
  return {first, is_float32(to) ? nullptr : second};
}

}  // namespace
}  // namespace devaddr
