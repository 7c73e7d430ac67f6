// The casts of cast.h as loops, which the compiler vectorises, and the choice of a kernel for two types.
#pragma once

#include <type_traits>

#include "cast.h"
#include "kernels.h"
#ifdef __AVX2__
#include "quick_casts.h"
#endif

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
__attribute__((noinline)) bool convert(const char* __restrict in, char* __restrict out, i64 blocks, const Type& from, const Type& to, bool saturate) {
  const From reader = make<From>(from);
  const To writer = make<To>(to);
  u32 bad = 0;
  for (i64 i = 0; i < blocks * CAST_BLOCK; i++)
    put(out, i, writer.encode(reader.decode(get<typename From::Raw>(in, i)), saturate, bad));
  return bad;
}

template <class T> struct Tag { using type = T; };
#define TYPE(tag) typename decltype(tag)::type

bool is_small_float(const Type& type) { return type.kind >= Kind::Float && type.bits <= 16; }
bool is_float32(const Type& type) { return type.kind >= Kind::Float && type.bits == 32; }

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
  return with_native(to, [](auto tag) -> CastKernel { return convert<From, TYPE(tag)>; });
}

CastSteps exact_steps(const Type& from, const Type& to) {
  if (!is_small_float(from) && !is_small_float(to))
    return {with_native(from, [&](auto tag) { return to_native<TYPE(tag)>(to); }), nullptr, nullptr};
  const CastKernel first = is_small_float(from)
      ? with_small_float(from, [](auto tag) -> CastKernel { return convert<TYPE(tag), Float32>; })
      : with_native(from, [](auto tag) -> CastKernel { return convert<TYPE(tag), OddFloat32>; });
  const CastKernel second = is_small_float(to)
      ? with_small_float(to, [](auto tag) -> CastKernel { return convert<Float32, TYPE(tag)>; })
      : to_native<Float32>(to);
  if (is_float32(from)) return {second, nullptr, nullptr};
  return {first, is_float32(to) ? nullptr : second, nullptr};
}

#ifdef __AVX2__
template <class From, class To>
bool convert_quickly(const char* in, char* out, i64 blocks, const Type& from, const Type& to, bool stream) {
  return !quick::convert(in, {out, stream}, blocks, make<From>(from), make<To>(to));
}

template <class F> CastKernel with_quick(const Type& type, F f) {
  using namespace cast;
  if (type.kind == Kind::Int && type.bits == 8) return type.is_signed ? f(Tag<Int<i8>>()) : f(Tag<Int<u8>>());
  if (type.kind == Kind::Int && type.bits == 16) return type.is_signed ? f(Tag<Int<i16>>()) : f(Tag<Int<u16>>());
  if (type.kind < Kind::Float) return nullptr;
  if (type.bits >= 32) return type.bits == 32 ? f(Tag<Float32>()) : f(Tag<Float64>());
  if (type.bits == 16) return type.bias == 127 ? f(Tag<BFloat16>()) : f(Tag<Float16>());
  return type.bits == 8 && type.is_signed && type.specials != ZERO_NAN ? f(Tag<Float8>()) : nullptr;
}

CastKernel quick_kernel(const Type& from, const Type& to) {
  if (to.kind == Kind::Int && (from.kind == Kind::Int || from.bits == 64)) return nullptr;  // not by way of float32
  return with_quick(from, [&](auto source) {
    return with_quick(to, [](auto target) -> CastKernel { return convert_quickly<TYPE(source), TYPE(target)>; });
  });
}
#else
CastKernel quick_kernel(const Type&, const Type&) { return nullptr; }
#endif

CastSteps find_cast(const Type& from, const Type& to) {
  CastSteps steps = exact_steps(from, to);
  if (from.bits < 64 || to.bits < 64) steps.quick = quick_kernel(from, to);
  return steps;
}

}  // namespace
}  // namespace devaddr
