// The arithmetic of scaled.h as loops, which the compiler vectorises.
#pragma once

#include "scaled.h"
#include "scaled_kernels.h"
#include "types.h"
#include "vector.h"

namespace devaddr {
namespace {
namespace scaled_loops {

using namespace scaled;
using devaddr::i64;

// Calls `f` with each index below `count`, and prefetches as far into the upcoming lines.
template <class F> CAST_INLINE void each_value(i64 count, const Upcoming& upcoming, F f) {
  constexpr i64 STEP = 256;
  for (i64 first = 0; first < count; first += STEP) {
    const i64 last = least(first + STEP, count);
    for (const auto [start, bits] : upcoming.lines)
      for (i64 at = first * bits / 8; start && at < last * bits / 8; at += LINE) prefetch(start, at);
#pragma GCC ivdep
    for (i64 i = first; i < last; i++) f(i);
  }
}

// Without its sign, the code of a float orders as its magnitude does, with NaN above infinity.
template <class Code, int KINDS>
void fold_codes(const char* in, i64 count, Code infinity, ColumnPeaks& peaks, const Upcoming& upcoming) {
  each_value(count, upcoming, [=, &peaks](i64 i) {
    const auto raise = [&](Peak kind, Code code) {
      Code& peak = reinterpret_cast<Code*>(peaks.of[kind])[i];
      peak = most(peak, code);
    };
    const Code code = reinterpret_cast<const Code*>(in)[i], size = code & highest<Code>;
    const Code finite = code & -Code(size < infinity);
    raise(ANY, size);
    if (KINDS == PEAKS) raise(POSITIVE, finite), raise(NEGATIVE, finite ^ lowest<Code>);
  });
}

void fold(const char* in, i64 count, const Type& real, ColumnPeaks& peaks, int kinds, const Upcoming& upcoming) {
  const i32 infinity = (2 * real.bias + 1) << real.mantissa;
  if (real.bits == 32) (kinds == 1 ? fold_codes<i32, 1> : fold_codes<i32, PEAKS>)(in, count, infinity, peaks, upcoming);
  else (kinds == 1 ? fold_codes<i16, 1> : fold_codes<i16, PEAKS>)(in, count, infinity, peaks, upcoming);
}

// Narrow blocks are halved all at once, since a vector is slow to reduce by itself.
template <class Code> char* reduce_codes(char* codes, char* spare, i64 blocks, i64 width) {
  constexpr i64 WIDE = 128;
  const Code* __restrict in = reinterpret_cast<Code*>(codes);
  Code* __restrict out = reinterpret_cast<Code*>(spare);
  if (width == 1) return codes;
  if (width < WIDE && width % 2 == 0) {
    for (i64 i = 0; i < blocks * width / 2; i++) out[i] = most(in[2 * i], in[2 * i + 1]);
    return reduce_codes<Code>(spare, codes, blocks, width / 2);
  }
  for (i64 block = 0; block < blocks; block++, in += width) {
    Code peak = 0;
    for (i64 i = 0; i < width; i++) peak = most(peak, in[i]);
    out[block] = peak;
  }
  return spare;
}

char* reduce(char* codes, char* spare, i64 blocks, i64 width, i64 size) {
  return (size == 4 ? reduce_codes<i32> : reduce_codes<i16>)(codes, spare, blocks, width);
}

template <class F> auto with_values(const Type& type, F f) {
  return type.kind == Kind::Float ? f(make<Float8>(type)) : f(make<SmallInt>(type));
}

// Calls `f` with the number of each block and what is known of it. Each rule has a loop of its own.
template <Rule RULE = ABSMAX, class F>
CAST_INLINE void each_block(const Peaks& peaks, i64 blocks, const Scheme& scheme, F f) {
  if constexpr (RULE < NVFP4)
    if (RULE < scheme.rule) return each_block<Rule(RULE + 1)>(peaks, blocks, scheme, f);
  const Factor factor{scheme.factor, scheme.factor_divides};
  const Limits values = with_values(scheme.values, [](auto type) { return limits(type); });
  const Limits scales = with_float(scheme.scales, [&](auto tag) { return limits(make<TYPE(tag)>(scheme.scales)); });
#pragma GCC ivdep
  for (i64 i = 0; i < blocks; i++) {
    const float any = peaks.of[ANY][i], special = scaled::pick(is_finite(any), 0, bits<float>(QUIET_NAN));
    Extent extent{0, any, special};
    if (RULE == MINMAX) extent.low = 0 - peaks.of[NEGATIVE][i], extent.high = peaks.of[POSITIVE][i];
    f(i, RULE, extent, values, bounded_scale(RULE, extent, values, scales, factor));
  }
}

__attribute__((flatten)) void find_scales(const Peaks& peaks, i64 blocks, const Scheme& scheme, float* scales) {
  each_block(peaks, blocks, scheme, [=](i64 i, Rule, Extent, Limits, Scale<float> scale) { scales[i] = scale.raw; });
}

__attribute__((flatten)) void find_zero_points(const Peaks& peaks, i64 blocks, const Scheme& scheme, Scales found) {
  each_block(peaks, blocks, scheme, [=](i64 i, Rule rule, Extent extent, Limits values, Scale<float> scale) {
    found.zero_points[i] = find_zero_point(rule, extent, values, Divisor{found.scales[i]}, scale.is_usable);
  });
}

void spread(const float* __restrict in, float* __restrict out, i64 blocks, i64 width) {
  for (i64 block = 0; block < blocks; block++, out += width) {
    const Vector repeated = Vector(VectorOf<i32>::type{} + bits<i32>(in[block]));
    float* at = out;
    do
      for (int i = 0; i < LINE; i += WIDTH) store(reinterpret_cast<char*>(at) + i, repeated);
    while ((at += LINE / sizeof(float)) < out + width);
  }
}

// Shortcuts that agree with `scaled::quantize` on a finite quotient.
CAST_INLINE i32 quantize_finite(float quotient, float zero_point, SmallInt type, Limits range) {
  constexpr float MAGIC = 0x1.8p23f;  // added to a number, it leaves the nearest integer in the low bits
  return bits<i32>(clamp(quotient + MAGIC + zero_point, MAGIC + range.low, MAGIC + range.high)) & type.mask;
}

// As in `Codec<SmallFloat<u8>>`. It takes no zero point.
CAST_INLINE i32 quantize_finite(float quotient, float, Float8 type, Limits range) {
  const i32 shift = 23 - type.mantissa, least_normal = (128 - type.bias) << 23;
  const i32 size = least(bits<i32>(quotient) & MAGNITUDE, bits<i32>(range.high));
  const i32 exponent = most(size & INF, least_normal);
  const i32 steps = bits<i32>(bits<float>(size) + bits<float>(exponent + (shift << 23)));  // in the low bits
  return steps + ((exponent - least_normal) >> shift) + (bits<i32>(quotient) >> 31 & (type.top() + 1));
}

// The shortcut comes first. If a quotient was not finite, the line is done again.
template <bool SHIFTS, class V>
bool quantize_line(const float* in, char* __restrict out, i64 count, Scales by, V type, const Upcoming& upcoming) {
  constexpr bool IS_FLOAT = std::is_same_v<V, Float8>;
  const Limits range = limits(type);
  if constexpr (!IS_FLOAT || !SHIFTS) {
    i32 peak = 0;
    each_value(count, upcoming, [=, &peak](i64 i) {
      const float quotient = in[i] / by.scales[i];
      peak = most(peak, bits<i32>(quotient) & MAGNITUDE);
      out[i] = quantize_finite(quotient, SHIFTS ? by.zero_points[i] : -0.f, type, range);
    });
    if constexpr (IS_FLOAT)
      if (type.specials == ZERO_NAN)  // it has no -0
        for (i64 i = 0; i < count; i++) out[i] = u8(out[i]) == 0x80 ? 0 : out[i];
    if (peak < INF) return false;
  }
  i32 peak = 0;
  for (i64 i = 0; i < count; i++) {
    peak = most(peak, bits<i32>(in[i]) & MAGNITUDE);
    out[i] = scaled::quantize(Divisor{by.scales[i]}(in[i]), SHIFTS ? by.zero_points[i] : 0, type, range);
  }
  return peak >= INF;
}

bool quantize(const float* in, char* out, i64 count, Scales by, const Type& values, const Upcoming& upcoming) {
  return with_values(values, [&](auto type) {
    using V = decltype(type);
    return (by.zero_points ? quantize_line<true, V> : quantize_line<false, V>)(in, out, count, by, type, upcoming);
  });
}

void dequantize(const float* in, float* out, i64 count, Scales by, const Upcoming& upcoming) {
  if (by.zero_points)
    each_value(count, upcoming, [=](i64 i) { out[i] = scaled::dequantize(in[i], by.zero_points[i], by.scales[i]); });
  else each_value(count, upcoming, [=](i64 i) { out[i] = scaled::dequantize(in[i], 0, by.scales[i]); });
}

constexpr ScaledKernels KERNELS{fold, reduce, find_scales, find_zero_points, spread, quantize, dequantize};

}  // namespace scaled_loops
}  // namespace
}  // namespace devaddr
