#include "scaled_program.h"

#include <algorithm>
#include <cstring>

#include "rounding.h"
#include "scaled.h"
#include "types.h"

namespace devaddr {
namespace {

template <class F> auto with_float(const Type& type, F f) {
  return type.bits == 32 ? f(Tag<cast::Float32>()) : with_small_float(type, f);
}

template <class F> auto with_element(const Type& type, F f) {
  if (type.kind == Kind::Float) return f(Tag<Float8>());
  if (type.bits < 8) return f(Tag<cast::SmallInt>());
  return type.is_signed ? f(Tag<cast::Int<cast::i8>>()) : f(Tag<cast::Int<cast::u8>>());
}

struct Cell {
  const Operand& operand;
  char* base;
  Triple index;

  i64 offset() const {
    return index[0] * operand.strides[0] + index[1] * operand.strides[1] + index[2] * operand.strides[2];
  }
  template <class T> float decode() const {
    typename T::Raw raw;
    if (operand.element.packed) raw = base[offset() / 2] >> offset() % 2 * 4 & 15;
    else std::memcpy(&raw, base + offset(), sizeof raw);
    return make<T>(operand.element.type).decode(raw);
  }
  float real() const {
    return with_float(operand.element.type, [&](auto tag) { return decode<TYPE(tag)>(); });
  }
  float element() const {
    return with_element(operand.element.type, [&](auto tag) { return decode<TYPE(tag)>(); });
  }
  template <class Raw> void store(Raw raw) const {
    if (!operand.element.packed) return void(std::memcpy(base + offset(), &raw, sizeof raw));
    char& byte = base[offset() / 2];
    const int shift = offset() % 2 * 4;
    byte = (byte & ~(15 << shift)) | (int(raw) & 15) << shift;
  }
  void quantize(float quotient, float zero_point) const {
    const Type& type = operand.element.type;
    with_element(type, [&](auto tag) { store(scaled::quantize(quotient, zero_point, make<TYPE(tag)>(type))); });
  }
};

template <class F> void each(Triple first, Triple last, F f) {
  for (i64 p = first[0]; p < last[0]; p++)
    for (i64 r = first[1]; r < last[1]; r++)
      for (i64 c = first[2]; c < last[2]; c++) f(Triple{p, r, c});
}

}  // namespace

bool ScaledProgram::run(const ScaledPointers& at) const {
  const DefaultRounding rounding;
  const ScaledPlan& plan = plan_;
  scaled::Factor factor{1, at.tensor_factor && plan.factor_divides};
  if (at.tensor_factor) std::memcpy(&factor.value, at.tensor_factor, sizeof(float));
  Triple blocks;
  for (int d = 0; d < 3; d++) blocks[d] = (plan.shape[d] + plan.block[d] - 1) / plan.block[d];
  cast::u32 bad = 0;
  each({}, blocks, [&](Triple block) {
    Triple first, last;
    for (int d = 0; d < 3; d++)
      first[d] = block[d] * plan.block[d], last[d] = std::min(first[d] + plan.block[d], plan.shape[d]);
    const Cell scale{plan.scales, at.scales, block};
    const auto real = [&](Triple i) { return Cell{plan.real, at.real, i}; };
    const auto value = [&](Triple i) { return Cell{*plan.values, at.values, i}; };
    const auto zero_point = [&] { return Cell{*plan.zero_points, at.zero_points, block}; };
    if (plan.kernel != ScaledKernel::Dequantize) {
      scaled::Extent extent;
      each(first, last, [&](Triple i) { extent.add(real(i).real()); });
      if (plan.kernel == ScaledKernel::Measure) return void(std::memcpy(at.scales + scale.offset(), &extent, 12));
      bad |= !scaled::is_finite(extent.special);
      if (plan.rule >= 0) {
        const Type &element = plan.values->element.type, &type = plan.scales.element.type;
        const auto limits = with_element(element, [&](auto tag) { return scaled::limits(make<TYPE(tag)>(element)); });
        const auto rule = scaled::Rule(plan.rule);
        const bool usable = with_float(type, [&](auto tag) {
          const auto found = scaled::find_scale(rule, extent, limits, make<TYPE(tag)>(type), factor);
          return scale.store(found.raw), found.is_usable;
        });
        if (plan.zero_points)
          zero_point().quantize(scaled::find_zero_point(rule, extent, limits, {factor.apply(scale.real())}, usable), 0);
      }
    }
    const float size = factor.apply(scale.real()), zero = plan.zero_points ? zero_point().element() : 0;
    each(first, last, [&](Triple i) {
      if (plan.kernel == ScaledKernel::Quantize) return value(i).quantize(scaled::Divisor{size}(real(i).real()), zero);
      const float result = scaled::dequantize(value(i).element(), zero, size);
      const Type& type = plan.real.element.type;
      with_float(type, [&](auto tag) { real(i).store(make<TYPE(tag)>(type).encode(result, plan.saturate, bad)); });
    });
  });
  return bad;
}

}  // namespace devaddr
