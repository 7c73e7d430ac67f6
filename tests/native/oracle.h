// What a cast must give, as docs/dtypes.md defines it, in integer arithmetic. It shares no code with cast.h.
#pragma once

#include <algorithm>
#include <cstdint>

#include "program.h"

namespace oracle {

using devaddr::Kind;
using devaddr::Type;
using u64 = std::uint64_t;

enum Specials { IEEE, TOP_NAN, ZERO_NAN, NONE };

struct Number {  // if finite: (-1)^negative * magnitude * 2^exponent
  enum { Finite, Infinite, NaN } is;
  bool negative;
  u64 magnitude;
  int exponent;
};

struct Result {
  u64 code;
  bool overflowed;
};

inline u64 ones(int count) { return count ? ~u64(0) >> (64 - count) : 0; }
inline int length(u64 value) { return value ? 64 - __builtin_clzll(value) : 0; }
inline u64 shifted(u64 value, int left) {
  return left <= -64 || left >= 64 ? 0 : left < 0 ? value >> -left : value << left;
}

inline bool is_float(const Type& type) { return type.kind == Kind::Float || type.kind == Kind::Complex; }
inline bool has_zero(const Type& type) { return type.mantissa; }
inline u64 top_code(const Type& type) { return ones(type.bits - type.is_signed); }
inline u64 largest_code(const Type& type) {
  return top_code(type) - (type.specials == IEEE ? u64(1) << type.mantissa : type.specials == TOP_NAN);
}
inline u64 nan_code(const Type& type) { return top_code(type) + (type.specials == ZERO_NAN); }

inline Number decode(const Type& type, u64 code) {
  if (type.kind == Kind::Bool) return {Number::Finite, false, code != 0, 0};
  code &= ones(type.bits);
  const bool negative = code > top_code(type);
  if (type.kind == Kind::Int) return {Number::Finite, negative, negative ? -code & ones(type.bits) : code, 0};
  const u64 size = code & top_code(type), fraction = size & ones(type.mantissa);
  if (type.specials == IEEE && size == largest_code(type) + 1) return {Number::Infinite, negative, 0, 0};
  if (size > largest_code(type) || (type.specials == ZERO_NAN && negative && !size)) return {Number::NaN, false, 0, 0};
  const int field = size >> type.mantissa, unit = -type.bias - type.mantissa;
  if (!field && has_zero(type)) return {Number::Finite, negative, fraction, 1 + unit};
  return {Number::Finite, negative, fraction | u64(1) << type.mantissa, field + unit};
}

inline Result to_int(const Type& type, const Number& number, bool clamps) {
  if (number.is == Number::NaN) return {0, true};
  const bool huge = number.is == Number::Infinite || length(number.magnitude) + number.exponent > 64;
  const u64 limit = !number.negative ? top_code(type) : type.is_signed ? top_code(type) + 1 : 0;
  u64 size = shifted(number.magnitude, number.exponent);
  const bool outside = huge || size > limit;
  if (outside && clamps) size = limit;
  return {(number.negative ? -size : size) & ones(type.bits), outside};
}

// The code of the nearest magnitude, ties to even, as if exponents had no upper end.
inline u64 nearest(const Type& type, const Number& number) {
  if (!number.magnitude) return 0;
  const int lowest = has_zero(type) - type.bias;
  const int binade = std::max(length(number.magnitude) - 1 + number.exponent, lowest);
  const int dropped = binade - type.mantissa - number.exponent;
  u64 kept = shifted(number.magnitude, -dropped);
  if (dropped > 0 && shifted(number.magnitude, 1 - dropped) & 1)
    kept += kept & 1 || number.magnitude & ones(dropped - 1);
  const u64 code = (u64(binade - lowest) << type.mantissa) + kept;
  return has_zero(type) ? code : std::max<u64>(code, 1) - 1;
}

inline Result to_float(const Type& type, const Number& number, bool saturate) {
  if (number.is == Number::NaN) return type.specials == NONE ? Result{0, true} : Result{nan_code(type), false};
  const bool zero = number.is == Number::Finite && !number.magnitude;
  if (!type.is_signed && (zero ? !has_zero(type) : number.negative)) return {saturate ? 0 : nan_code(type), true};
  const u64 sign = number.negative && type.is_signed ? top_code(type) + 1 : 0, infinity = largest_code(type) + 1;
  if (number.is == Number::Infinite && type.specials == IEEE) return {sign | infinity, false};
  const u64 code = number.is == Number::Infinite ? infinity : nearest(type, number);
  if (code < infinity) return {!code && type.specials == ZERO_NAN ? 0 : sign | code, false};
  if (saturate || type.specials == NONE) return {sign | largest_code(type), true};
  return {type.specials == IEEE ? sign | infinity : nan_code(type), true};
}

// One real number, or one part of a complex one. Every NaN becomes `nan_code`.
inline Result cast(const Type& from, const Type& to, u64 code, bool saturate) {
  const Number number = decode(from, code);
  if (to.kind == Kind::Bool) return {number.is != Number::Finite || number.magnitude, false};
  return is_float(to) ? to_float(to, number, saturate) : to_int(to, number, saturate || is_float(from));
}

}  // namespace oracle
