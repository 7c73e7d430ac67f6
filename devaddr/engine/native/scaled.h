// The arithmetic of scaled tensors, for one block and one value. Like cast.h, whose types it takes, it is compiled
// by the host engine and by the CUDA kernels, and has no branches that depend on the data.
//
// Every step is one float32 operation. It needs true division and subnormals, and no product here meets a sum, so
// fused multiply-adds cannot change it. To write a block: `Extent::add` each value, `find_scale`, `Divisor`,
// `find_zero_point`, and then `quantize` each value. To read one: `dequantize`.
#pragma once

#include "cast.h"

namespace {
namespace scaled {

using namespace cast;

enum Rule { ABSMAX, MINMAX, FLOOR, CEIL, NVFP4 };  // as in scaled_plan.py

constexpr i32 QUIET_NAN = INF | 1 << 22;

CAST_INLINE bool is_finite(float x) { return (bits<i32>(x) & MAGNITUDE) < INF; }
CAST_INLINE float pick(bool first, float a, float b) { return bits<float>(choose(first, bits<i32>(a), bits<i32>(b))); }
CAST_INLINE float clamp(float x, float low, float high) { return least(most(x, low), high); }  // NaN gives `low`
CAST_INLINE float round_even(float x) { return (x + 0x1.8p23f) - 0x1.8p23f; }                  // below 2^22

// Of a dtype: its finite range, its least positive value, and the distance from 1 to the next value.
struct Limits {
  bool is_integer;
  float low, high, tiny, epsilon;
  bool has_zero = true;
};

template <class T> CAST_INLINE Limits limits(Int<T>) { return {true, float(lowest<T>), float(highest<T>), 1, 1}; }
CAST_INLINE Limits limits(SmallInt type) { return {true, float(-type.sign), float(type.mask - type.sign), 1, 1}; }
CAST_INLINE Limits limits(Float32) { return {false, -0x1.fffffep127f, 0x1.fffffep127f, 0x1p-149f, 0x1p-23f}; }
template <class R, bool SIGNED> CAST_INLINE Limits limits(SmallFloat<R, SIGNED> type) {
  const float high = type.decode(R(type.largest()));
  return {false, SIGNED ? -high : 0, high, type.decode(R(!type.scale())), power_of_two(-type.mantissa), !type.scale()};
}

// What a rule knows of a block. Neither end is ever -0, so the order of the values does not matter.
struct Extent {
  float low = 0, high = 0;  // of the finite values and 0
  float special = 0;        // NaN if there is any other value

  CAST_INLINE void add(float x) {
    const float finite = pick(is_finite(x), x, 0);
    merge({finite, finite, pick(is_finite(x), 0, bits<float>(QUIET_NAN))});
  }
  CAST_INLINE void merge(Extent other) {
    low = least(other.low, low), high = most(other.high, high);
    special = bits<float>(bits<i32>(special) | bits<i32>(other.special));
  }
};

// The tensor scale or the tensor divisor. The default changes nothing.
struct Factor {
  float value = 1;
  bool divides = false;
  CAST_INLINE float apply(float scale) const { return divides ? scale / value : scale * value; }
};

// The scale that `rule` asks for, before it is rounded to its dtype.
CAST_INLINE float ideal_scale(Rule rule, Extent extent, Limits values, Limits scales, Factor factor) {
  const float amax = most(0 - extent.low, extent.high), span = values.high - values.low;
  if (rule == ABSMAX) return amax / factor.apply(span / 2);
  if (rule == MINMAX) return (extent.high - extent.low) / factor.apply(span);
  if (rule == NVFP4) {
    const float quotient = amax / factor.apply(values.high);
    return most(pick(quotient == 0, 1, quotient), scales.tiny);
  }
  const i32 size = bits<i32>(amax / factor.apply(rule == CEIL ? values.high : 1)) & MAGNITUDE;
  const i32 exponent = rule == CEIL ? (size >> 23) + ((size & 0x7fffff) > choose(size < 1 << 23, 1 << 22, 0))
                                    : (size >> 23) - ((bits<i32>(values.high) >> 23) - 127);
  return bits<float>(most(least(most(exponent, 0), 254) << 23, 1 << 22));  // 2^-127 is a subnormal
}

template <class Raw> struct Scale {
  Raw raw;
  bool is_usable;  // false if it is NaN, or stands in for 0
};

// What is cast to the scales' dtype. A block with NaN or infinity gets NaN, and a scale that would round to 0 becomes
// the epsilon of that dtype.
CAST_INLINE Scale<float> bounded_scale(Rule rule, Extent extent, Limits values, Limits scales, Factor factor) {
  const float ideal = clamp(ideal_scale(rule, extent, values, scales, factor), 0, scales.high);
  const bool vanishes = scales.has_zero & (ideal <= scales.tiny / 2), is_special = !is_finite(extent.special);
  return {pick(is_special, extent.special, pick(vanishes, scales.epsilon, ideal)), bool(!vanishes & !is_special)};
}

template <class S>
CAST_INLINE Scale<typename S::Raw> find_scale(Rule rule, Extent extent, Limits values, S type, Factor factor) {
  const Scale<float> scale = bounded_scale(rule, extent, values, limits(type), factor);
  u32 ignored = 0;
  return {type.encode(scale.raw, true, ignored), scale.is_usable};
}

// Divides by a block's scale, which has the tensor's factor in it. A zero scale divides as an infinite one does, so
// a finite value becomes a zero of its sign. Under a NaN scale every quotient is +0, that of NaN too.
struct Divisor {
  float scale;
  CAST_INLINE float operator()(float x) const {
    return pick(scale == scale, x / pick(scale == 0, bits<float>(INF), scale), 0);
  }
};

// As an element, which `quantize(zero_point, 0)` stores. The symmetric rules put it in the middle of the range.
CAST_INLINE float find_zero_point(Rule rule, Extent extent, Limits values, Divisor divide, bool scale_is_usable) {
  if (rule != MINMAX) return pick(is_finite(extent.special) & values.is_integer, (values.low + values.high + 1) / 2, 0);
  return pick(scale_is_usable, round_even(clamp(values.low - divide(extent.low), values.low, values.high)), 0);
}

// The element for `quotient`, which `Divisor` gave. Infinity clamps. NaN stays NaN in a dtype that has one, and else
// becomes the zero point of an integer, or 0. The caller reports an overflow where the input is not finite.
template <class V> CAST_INLINE typename V::Raw quantize(float quotient, float zero_point, V type, Limits values) {
  const bool is_number = quotient == quotient;
  const float whole = round_even(clamp(pick(is_number, quotient, 0), -1024, 1024));
  const float shifted = (values.is_integer ? whole : quotient) - (0 - zero_point);  // keeps the sign of zero
  u32 ignored = 0;
  return type.encode(pick(shifted == shifted, clamp(shifted, values.low, values.high), shifted), true, ignored);
}

template <class V> CAST_INLINE typename V::Raw quantize(float quotient, float zero_point, V type) {
  return quantize(quotient, zero_point, type, limits(type));
}

// `scale` has the tensor's factor in it. Processors differ in the NaN that they make, so it is always the same one.
CAST_INLINE float dequantize(float element, float zero_point, float scale) {
  const float real = (element - zero_point) * scale;
  return pick(real == real, real, bits<float>(QUIET_NAN));
}

}  // namespace scaled
}  // namespace
