// The arithmetic of docs/scaled.md, one block at a time. It shares no code with scaled.h.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstring>
#include <vector>

#include "oracle.h"

namespace oracle {

enum Rule { GIVEN = -1, ABSMAX, MINMAX, FLOOR, CEIL, NVFP4 };

constexpr Type FLOAT32{Kind::Float, 32, 1, 23, 127, IEEE};

inline float value_of(const Type& type, u64 code) {
  const Number number = decode(type, code);
  if (number.is == Number::NaN) return NAN;
  const float size = number.is == Number::Infinite ? INFINITY : std::ldexp(double(number.magnitude), number.exponent);
  return number.negative ? -size : size;
}

// Every NaN is positive and quiet, with no payload.
inline Result code_of(const Type& type, float value, bool saturate = true) {
  if (std::isnan(value) && is_float(type) && type.specials == IEEE)
    return {largest_code(type) + 1 + (u64(1) << type.mantissa >> 1), false};
  std::uint32_t code;
  std::memcpy(&code, &value, sizeof code);
  return cast(FLOAT32, type, code, saturate);
}

inline float highest(const Type& type) { return value_of(type, is_float(type) ? largest_code(type) : top_code(type)); }
inline float lowest(const Type& type) { return !type.is_signed ? 0 : -highest(type) - !is_float(type); }

struct Scheme {
  Type values, scales;
  Rule rule;
  enum { NO_FACTOR, SCALE, DIVISOR } factor_is;
  float factor;

  float with_factor(float scale) const {
    return factor_is == SCALE ? scale * factor : factor_is == DIVISOR ? scale / factor : scale;
  }
};

struct Extent {
  float low = 0, high = 0;
  bool is_finite = true;

  explicit Extent(const std::vector<float>& block) {
    for (float x : block) {
      if (!std::isfinite(x)) is_finite = false;
      else if (x < low) low = x;
      else if (x > high) high = x;
    }
  }
};

inline float quotient(float x, float scale) { return std::isnan(scale) ? 0 : x / (scale == 0 ? INFINITY : scale); }

inline float ideal_scale(const Scheme& scheme, const Extent& extent) {
  const float amax = std::max(std::fabs(extent.low), extent.high), hi = highest(scheme.values),
              lo = lowest(scheme.values);
  if (scheme.rule == ABSMAX) return amax / scheme.with_factor((hi - lo) / 2);
  if (scheme.rule == MINMAX) return (extent.high - extent.low) / scheme.with_factor(hi - lo);
  const float ratio = amax / scheme.with_factor(scheme.rule == FLOOR ? 1 : hi);
  if (scheme.rule == NVFP4) return ratio == 0 ? 1 : std::fmax(ratio, value_of(scheme.scales, has_zero(scheme.scales)));
  const auto exponent = [](float x) { return std::isfinite(x) ? x < FLT_MIN ? -127 : std::ilogb(x) : 128; };
  const int power = scheme.rule == FLOOR ? exponent(ratio) - exponent(hi)
                                         : exponent(ratio) + (ratio > std::ldexp(1.0, exponent(ratio)));
  return std::ldexp(1.0, std::clamp(power, -127, 127));
}

struct Found {
  u64 scale, zero_point;
};

inline Found find(const Scheme& scheme, const Extent& extent) {
  const Type &values = scheme.values, &scales = scheme.scales;
  if (!extent.is_finite) return {code_of(scales, NAN).code, 0};
  u64 scale = code_of(scales, std::fmin(std::fmax(ideal_scale(scheme, extent), 0.f), highest(scales))).code;
  const bool vanished = value_of(scales, scale) == 0;
  if (vanished) scale = code_of(scales, std::ldexp(1.0, -scales.mantissa)).code;
  const float lo = lowest(values), hi = highest(values);
  float zero_point = is_float(values) || values.is_signed ? 0 : (hi + 1) / 2;
  if (scheme.rule == MINMAX) {
    const float shift = quotient(extent.low, scheme.with_factor(value_of(scales, scale)));
    zero_point = vanished ? 0 : std::nearbyint(std::clamp(lo - shift, lo, hi)) + 0.f;
  }
  return {scale, code_of(values, zero_point).code};
}

inline u64 quantize(const Type& type, float x, float scale, float zero_point) {
  float element = quotient(x, scale);
  if (!is_float(type)) element = std::isnan(element) ? 0 : std::nearbyint(element);
  if (zero_point != 0) element += zero_point;
  return code_of(type, std::clamp(element, lowest(type), highest(type))).code;
}

}  // namespace oracle
