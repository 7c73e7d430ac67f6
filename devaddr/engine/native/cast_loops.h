// The casts of cast.h as loops, which the compiler vectorises, and the choice of loops for two types.
#pragma once

#include "types.h"

namespace devaddr {
namespace {

// The first step towards a small float.
struct OddFloat32 {
  using Raw = float;
  template <class V, class Bad> CAST_INLINE Raw encode(V value, bool, Bad&) const { return cast::to_odd(value); }
};

template <class From, class To>
bool convert(const char* __restrict in, char* __restrict out, i64 blocks, const Type& from, const Type& to,
             bool saturate) {
  using In = typename From::Raw;
  const From reader = make<From>(from);
  const To writer = make<To>(to);
  // As wide as the values that are compared, or each comparison would have to be widened or narrowed.
  constexpr int width = sizeof(reader.decode(In()));
  std::conditional_t<width == 1, cast::u8,
                     std::conditional_t<width == 2, cast::u16, std::conditional_t<width == 4, cast::u32, cast::u64>>>
      bad = 0;
  for (i64 i = 0; i < blocks * CAST_BLOCK; i++) {
    In raw;
    __builtin_memcpy(&raw, in + i * sizeof raw, sizeof raw);
    const auto result = writer.encode(reader.decode(raw), saturate, bad);
    const decltype(result) zero = 0;
    __builtin_memcpy(out + i * PARTS<To> * sizeof result, &result, sizeof result);
    if (PARTS<To> == 2) __builtin_memcpy(out + (2 * i + 1) * sizeof zero, &zero, sizeof zero);
  }
  return bad;
}

template <class From> CastKernel to_native(const Type& to) {
  if (to.kind != Kind::Complex) return with_native(to, [](auto tag) -> CastKernel { return convert<From, TYPE(tag)>; });
  return to.bits == 32 ? convert<From, AsComplex<cast::Float32>> : convert<From, AsComplex<cast::Float64>>;
}

CastKernel to_small_float(const Type& to) {
  const auto kernel = [](auto tag) -> CastKernel { return convert<cast::Float32, TYPE(tag)>; };
  return to.kind == Kind::Complex ? with_complex(to, kernel) : with_small_float(to, kernel);
}

CastSteps find_cast(const Type& from, const Type& to) {
  if (!is_small_float(from) && !is_small_float(to))
    return {with_native(from, [&](auto tag) { return to_native<TYPE(tag)>(to); }), nullptr};
  const CastKernel first =
      is_small_float(from)
          ? with_small_float(from, [](auto tag) -> CastKernel { return convert<TYPE(tag), cast::Float32>; })
          : with_native(from, [](auto tag) -> CastKernel { return convert<TYPE(tag), OddFloat32>; });
  const CastKernel second = is_small_float(to) ? to_small_float(to) : to_native<cast::Float32>(to);
  const auto is_float32 = [](const Type& type) { return type.kind == Kind::Float && type.bits == 32; };
  if (is_float32(from)) return {second, nullptr};
  return {first, is_float32(to) ? nullptr : second};
}

}  // namespace
}  // namespace devaddr
