// From a row of the dtype table to the type in cast.h that implements it.
#pragma once

#include <type_traits>

#include "cast.h"
#include "kernels.h"

namespace devaddr {
namespace {

using Float8 = cast::SmallFloat<cast::u8>;
using UnsignedFloat8 = cast::SmallFloat<cast::u8, false>;

// Writes real numbers as complex ones, whose parts are of type `Part`.
template <class Part> struct AsComplex : Part {};
template <class T> constexpr int PARTS = 1;
template <class T> constexpr int PARTS<AsComplex<T>> = 2;

template <class T> CAST_INLINE T make(const Type& type) {
  if constexpr (std::is_same_v<T, cast::SmallInt>) return T(type.bits, type.is_signed);
  else if constexpr (std::is_empty_v<T> || sizeof(typename T::Raw) == 2) return T();
  else return T{type.bits, type.mantissa, type.bias, type.specials};
}

template <class T> struct Tag {
  using type = T;
};
#define TYPE(tag) typename decltype(tag)::type

inline bool is_small_float(const Type& type) { return type.kind >= Kind::Float && type.bits <= 16; }

template <class F> auto with_small_float(const Type& type, F f) {
  if (type.bits == 16) return type.bias == 127 ? f(Tag<cast::BFloat16>()) : f(Tag<cast::Float16>());
  return type.is_signed ? f(Tag<Float8>()) : f(Tag<UnsignedFloat8>());
}

// A real float of at most 32 bits.
template <class F> auto with_float(const Type& type, F f) {
  return type.bits == 32 ? f(Tag<cast::Float32>()) : with_small_float(type, f);
}

template <class F> auto with_complex(const Type& type, F f) {
  using namespace cast;
  if (type.bits == 16) return type.bias == 127 ? f(Tag<AsComplex<BFloat16>>()) : f(Tag<AsComplex<Float16>>());
  return type.bits == 32 ? f(Tag<AsComplex<Float32>>()) : f(Tag<AsComplex<Float64>>());
}

// Any real type but a small float.
template <class F> auto with_native(const Type& type, F f) {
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

}  // namespace
}  // namespace devaddr
