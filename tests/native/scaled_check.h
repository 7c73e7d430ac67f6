// Runs one random scaled plan at every level, and checks each byte against the oracle.
#pragma once

#include <cfenv>
#include <deque>

#include "harness.h"
#include "scaled_oracle.h"
#include "scaled_program.h"
#include "threads.h"

namespace scaled_check {

using namespace harness;
using oracle::code_of, oracle::value_of;

template <class F> void each(const Triple& first, const Triple& last, F visit) {
  for (i64 p = first[0]; p < last[0]; p++)
    for (i64 r = first[1]; r < last[1]; r++)
      for (i64 c = first[2]; c < last[2]; c++) visit(Triple{p, r, c});
}

inline std::string text(const Triple& triple) {
  return " (" + std::to_string(triple[0]) + ", " + std::to_string(triple[1]) + ", " + std::to_string(triple[2]) + ")";
}

template <class F> Type random_type(Random& random, F suits) {
  for (;;)
    if (const Type type = random.pick(TYPES); suits(type)) return type;
}

// Each place holds `width` elements. With `in_rows`, the columns are contiguous and each row starts a byte.
inline Operand random_operand(Random& random, const Type& type, const Triple& shape, bool in_rows, i64 width = 1) {
  Operand operand{{type, type.bits == 4 && !random.one_in(4), false}, {}};
  const bool dense = !random.one_in(3);
  const i64 unit = step(operand.element);
  std::vector<int> order = dense || in_rows ? std::vector{0, 1, 2} : random_order(random, 3);
  if (!dense && random.one_in(3)) std::swap(order[1], order[2]);
  i64 stride = unit * width;
  for (int place : order) {
    if (const bool spaced = !in_rows || place; spaced && !dense) stride += random.below(3) * unit;
    if (in_rows && place && operand.element.packed) stride += stride % 2;
    operand.strides[2 - place] = stride, stride *= shape[2 - place];
  }
  return operand;
}

// An operand in memory, with what it holds before the run and must hold after it.
struct Tensor {
  Tensor(const Operand& operand, const Triple& shape, Random& random, i64 width = 1)
      : operand(operand),
        side{operand.element, {}},
        buffer((operand.offset({shape[0] - 1, shape[1] - 1, shape[2] - 1}) >> operand.element.packed) +
                   step(operand.element) * width,
               random),
        before(buffer.data, buffer.data + buffer.bytes),
        after(before) {}

  float value(const Triple& at) const {
    return value_of(side.element.type, load(side, after.data(), operand.offset(at)));
  }
  void expect(const Triple& at, u64 code, i64 index = 0) {
    store(side, after.data(), operand.offset(at) + index * step(side.element), code);
  }
  void give(const Triple& at, u64 code) { store(side, before.data(), operand.offset(at), code), expect(at, code); }
  char* pointer() const { return reinterpret_cast<char*>(buffer.data); }

  const Operand operand;
  const Side side;
  Buffer buffer;
  std::vector<Byte> before, after;
};

inline Triple random_block(Random& random, const Triple& shape) {
  Triple block;
  for (int d = 0; d < 3; d++) {
    const i64 size = d < 2 && random.one_in(2) ? 1
                     : random.one_in(4)        ? shape[d]
                     : random.one_in(3)        ? random.of_bits(1, 13)
                                               : random.pick<i64>({1, 2, 3, 16, 16, 32, 32, 128});
    block[d] = std::min(size, shape[d]);
  }
  return block;
}

// Of about 2^exponent. Few bits make ties.
inline float random_real(Random& random, int exponent, int bits) {
  const i64 most = i64(1) << bits, steps = random.between(-most, most);
  return steps ? std::ldexp(double(steps), exponent - bits) : random.one_in(2) ? -0.f : 0.f;
}

// Returns a hash of what the engine wrote.
inline u64 check(u64 seed, bool large) {
  Random random{Random{~seed}.bits()};
  const i64 elements = large ? random.of_bits(20, 20) : random.of_bits(1, random.one_in(8) ? 16 : 12);
  Triple shape{1, 1, 1}, grid;
  for (i64 size : random_shape(random, elements)) shape[random.below(3)] *= size;
  if (large && shape[2] < 256)  // a million short rows take minutes under ThreadSanitizer
    std::swap(shape[2], *std::max_element(shape.begin(), shape.end()));
  const Triple block = random_block(random, shape);
  for (int d = 0; d < 3; d++) grid[d] = (shape[d] + block[d] - 1) / block[d];

  const auto kernel = ScaledKernel(random.pick<int>({0, 0, 0, 1, 1, 2}));
  const bool measures = kernel == ScaledKernel::Measure, quantizes = kernel == ScaledKernel::Quantize;
  const Type real_type = TYPES[random.between(1, 3)];
  oracle::Scheme scheme;
  scheme.values = random_type(random, [](const Type& type) {
    return type.bits <= 8 && (type.kind == Kind::Int || (type.kind == Kind::Float && type.is_signed));
  });
  scheme.scales = measures || random.one_in(4) ? oracle::FLOAT32 : random_type(random, [](const Type& type) {
    return type.kind == Kind::Float && type.bits <= 32;
  });
  scheme.rule = quantizes ? oracle::Rule(random.between(-1, 4)) : oracle::GIVEN;
  scheme.factor_is = decltype(scheme.factor_is)(measures ? 0 : random.pick<int>({0, 0, 1, 2}));
  const int factor_exponent = random.one_in(8) ? -170 : -24;
  scheme.factor = std::ldexp(double(random.of_bits(24, 24)), factor_exponent);
  const bool shifts = !measures && (scheme.rule == oracle::MINMAX || random.one_in(3)), saturate = random.one_in(2);

  std::deque<Tensor> tensors;
  const auto tensor = [&](const Type& type, bool by_value, i64 width = 1) -> Tensor& {
    const Triple& sizes = by_value ? shape : grid;
    return tensors.emplace_back(random_operand(random, type, sizes, by_value, width), sizes, random, width);
  };
  Tensor &real = tensor(real_type, true), &values = tensor(scheme.values, true);
  Tensor &scales = tensor(scheme.scales, false, measures ? 3 : 1), &zero_points = tensor(scheme.values, false);

  // Mostly ordinary data, so that the fast paths run, and so that one overflow must be noticed among many values.
  const bool wild = random.one_in(4);
  bool overflowed = false;
  each({}, grid, [&](const Triple& place) {
    Triple first, last;
    for (int d = 0; d < 3; d++) first[d] = place[d] * block[d], last[d] = std::min(first[d] + block[d], shape[d]);
    const int exponent = wild && random.one_in(2) ? random.between(-150, 127) : random.between(-8, 8);
    const int bits = random.pick<int>({0, 3, 5, 9, 23}), sign = random.pick<int>({0, 0, 0, 0, 1, -1, 2});
    std::vector<float> reals;
    if (kernel != ScaledKernel::Dequantize)
      each(first, last, [&](const Triple& at) {
        float x = random_real(random, exponent, bits);
        if (sign) x = std::fabs(x) * (sign % 2);
        if (random.one_in(wild ? 50 : 4 * elements)) x = random.pick<float>({NAN, INFINITY, -INFINITY, FLT_MAX});
        const u64 negative = std::isnan(x) && random.one_in(2);
        real.give(at, code_of(real_type, x, false).code | negative << (real_type.bits - 1));
        reals.push_back(real.value(at));
      });
    const oracle::Extent extent(reals);
    if (measures) {
      const float three[]{extent.low, extent.high, extent.is_finite ? 0 : NAN};
      for (int i = 0; i < 3; i++) scales.expect(place, code_of(oracle::FLOAT32, three[i]).code, i);
      return;
    }
    if (scheme.rule != oracle::GIVEN) {
      const oracle::Found found = oracle::find(scheme, extent);
      scales.expect(place, found.scale);
      if (shifts) zero_points.expect(place, found.zero_point);
    } else if (!wild || random.one_in(2)) {  // else they stay noise
      scales.give(place, code_of(scheme.scales, std::fabs(random_real(random, exponent - 3, bits))).code);
    }
    const float scale = scheme.with_factor(scales.value(place)), zero_point = shifts ? zero_points.value(place) : 0;
    overflowed |= !extent.is_finite;
    each(first, last, [&](const Triple& at) {
      if (quantizes) return values.expect(at, oracle::quantize(scheme.values, real.value(at), scale, zero_point));
      if (!wild && !std::isfinite(values.value(at))) values.give(at, 0);
      const oracle::Result result = code_of(real_type, (values.value(at) - zero_point) * scale, saturate);
      real.expect(at, result.code), overflowed |= result.overflowed;
    });
  });

  const auto operand = [](bool is_there, const Tensor& part) {
    return is_there ? std::optional(part.operand) : std::nullopt;
  };
  const ScaledPlan plan{kernel,
                        shape,
                        block,
                        real.operand,
                        operand(!measures, values),
                        scales.operand,
                        operand(shifts, zero_points),
                        scheme.rule,
                        scheme.factor_is == scheme.DIVISOR,
                        saturate};
  const ScaledPointers pointers{real.pointer(), measures ? nullptr : values.pointer(), scales.pointer(),
                                shifts ? zero_points.pointer() : nullptr,
                                scheme.factor_is ? reinterpret_cast<const char*>(&scheme.factor) : nullptr};
  const int threads = random.between(large ? 2 : 1, 5), rounding = random.pick<int>({FE_TONEAREST, FE_UPWARD});
  std::string description = " with " + std::to_string(threads) + " threads\n  scaled kernel " +
                            std::to_string(int(kernel)) + ", rule " + std::to_string(scheme.rule) + ", shape" +
                            text(shape) + ", block" + text(block) + "\n";
  for (const Tensor& part : tensors)
    description += "  " + describe(part.side) + ", strides" + text(part.operand.strides) + "\n";

  set_num_threads(threads);
  for (auto level = levels(); *level; level++) {
    current = "FAILED: seed " + std::to_string(seed) + (large ? " (large)" : "") + " at level " + (*level)->name +
              description;
    for (Tensor& part : tensors) std::copy(part.before.begin(), part.before.end(), part.buffer.data);
    std::fesetround(rounding);  // which the engine must ignore
    const bool reported = ScaledProgram(**level, plan).run(pointers);
    std::fesetround(FE_TONEAREST);
    for (int i : {2, 3, 0, 1}) require_equal(tensors[i].after, tensors[i].buffer.data, "operand " + std::to_string(i));
    require(reported == overflowed, reported ? "an overflow was made up" : "an overflow was missed");
  }
  u64 digest = 0;
  for (const Tensor& part : tensors) digest = hash(part.buffer.data, part.buffer.bytes, digest);
  return digest;
}

}  // namespace scaled_check
