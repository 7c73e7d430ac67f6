#include "strip.h"

#include <algorithm>
#include <cstring>
#include <memory>

#include "scaled.h"

namespace devaddr {
namespace {

constexpr Element FLOAT32{{Kind::Float, 32, 1, 23, 127, cast::IEEE}, false, false};
constexpr i64 CACHED_STRIP = 512 << 10;  // bytes. Up to here a strip stays in cache from its measuring to its writing.

}  // namespace

Casts::Casts(const Kernels& kernels, const Element& element)
    : widens(kernels, element, FLOAT32), narrows(kernels, FLOAT32, element) {}

void Casters::widen(const char* in, float* out, i64 count) {
  if (is_float32()) std::memcpy(out, in, count * sizeof(float));
  else widen_(in, reinterpret_cast<char*>(out), count);
}

void Casters::narrow(const float* in, char* out, i64 count) {
  if (is_float32()) std::memcpy(out, in, count * sizeof(float));
  else narrow_(reinterpret_cast<const char*>(in), out, count);
}

Strips::Strips(const Kernels& kernels, const ScaledPlan& plan)
    : kernels(kernels),
      plan(plan),
      blocks(std::max<i64>(LONGEST_LINE / plan.block[2], 1)),
      size{plan.block[0], plan.block[1], blocks * plan.block[2]},
      grid{ceil_div(plan.shape[0], size[0]), ceil_div(plan.shape[1], size[1]), ceil_div(plan.shape[2], size[2])},
      real(kernels, plan.real.element),
      values(kernels, plan.values ? plan.values->element : FLOAT32),
      scales(kernels, plan.scales.element) {}

struct Strip::Workspace {
  using Floats = float[LONGEST_LINE + 5 * LINE / sizeof(float)];  // staggered across the cache's sets
  alignas(LINE) Floats floats, block_scales, block_zero_points, column_scales, column_zero_points;
  alignas(LINE) char codes[sizeof(Floats)];
  ColumnPeaks columns;
  Peaks peaks;

  static Workspace& mine() {
    thread_local const std::unique_ptr<Workspace> space(new Workspace);
    return *space;
  }
};

Strip::Strip(const Strips& strips, const ScaledPointers& pointers)
    : strips_(strips), pointers_(pointers), space_(Workspace::mine()) {
  scheme_ = {strips.values.widens.from, plan_.scales.element.type, plan_.rule, 1, plan_.factor_divides};
  if (pointers.tensor_factor) std::memcpy(&scheme_.factor, pointers.tensor_factor, sizeof(float));
  space_.peaks.kinds = plan_.kernel == ScaledKernel::Measure || plan_.rule == scaled::MINMAX ? PEAKS : 1;
}

void Strip::select(i64 number, i64 part, i64 parts) {
  const Triple &grid = strips_.grid, &whole = strips_.size;
  const i64 row = number / grid[2];
  const Triple place{row / grid[1], row % grid[1], number % grid[2]};
  for (int d = 0; d < 3; d++)
    first_[d] = place[d] * whole[d], size_[d] = std::min(whole[d], plan_.shape[d] - first_[d]);
  first_block_ = {place[0], place[1], place[2] * strips_.blocks};
  blocks_ = ceil_div(size_[2], plan_.block[2]);
  const i64 rows = size_[0] * size_[1], lines = rows * ceil_div(size_[2], LONGEST_LINE);
  first_line_ = lines * part / parts, last_line_ = lines * (part + 1) / parts, writes_scales_ = !part;

  // A strip that was measured and is still in cache prefetches the next strip. Any other prefetches its next line.
  const bool cached = strips_.measures() && parts == 1 && rows * size_[2] * plan_.real.element.size() <= CACHED_STRIP;
  if (!cached && lines > 1) step_ = rows > 1 ? Triple{size_[1] == 1, size_[1] > 1, 0} : Triple{0, 0, LONGEST_LINE};
  else step_ = place[2] + 1 < grid[2] ? Triple{0, 0, whole[2]} : Triple{0, whole[1], -first_[2]};
}

// Calls `f` with the first value and the length of each line.
template <class F> void Strip::each_line(F f) const {
  const i64 rows = size_[0] * size_[1];
  Triple at{};
  if (first_line_) at = {first_line_ % rows / size_[1], first_line_ % size_[1], first_line_ / rows * LONGEST_LINE};
  for (i64 line = first_line_; line < last_line_; line++) {
    f(Triple{first_[0] + at[0], first_[1] + at[1], first_[2] + at[2]}, std::min(LONGEST_LINE, size_[2] - at[2]));
    if (++at[1] < size_[1]) continue;
    if (at[1] = 0; ++at[0] == size_[0]) at[0] = 0, at[2] += LONGEST_LINE;
  }
}

Upcoming Strip::upcoming(const Triple& line) const {
  const Triple later{line[0] + step_[0], line[1] + step_[1], line[2] + step_[2]};
  const auto start = [&](const char* base, i64 bytes) { return (const char*)(std::uintptr_t(base) + bytes); };
  Upcoming both{{{start(pointers_.real, plan_.real.offset(later)), plan_.real.element.type.bits}}};
  if (const auto& values = plan_.values)
    both.lines[1] = {start(pointers_.values, values->offset(later) >> values->element.packed),
                     8 >> values->element.packed};
  return both;
}

void Strip::measure() {
  const Element& real = plan_.real.element;
  const i64 width = std::min(plan_.block[2], LONGEST_LINE);  // the lines of a wider block fold onto each other
  const int kinds = space_.peaks.kinds;
  const bool prefetches = !plan_.values || (last_line_ - first_line_) * LONGEST_LINE * real.size() > CACHED_STRIP;
  for (int kind = 0; kind < kinds; kind++) std::memset(space_.columns.of[kind], 0, blocks_ * width * real.size());
  each_line([&](const Triple& line, i64 count) {
    const Upcoming later = prefetches ? Upcoming{{upcoming(line).lines[0]}} : Upcoming{};
    loops_.fold(pointers_.real + plan_.real.offset(line), count, real.type, space_.columns, kinds, later);
  });
  for (int kind = 0; kind < kinds; kind++) {
    const char* const codes = loops_.reduce(space_.columns.of[kind], space_.codes, blocks_, width, real.size());
    real_.widen(codes, space_.peaks.of[kind], blocks_);
  }
}

void Strip::merge_peaks_into(float* shared) const {
  for (int kind = 0; kind < space_.peaks.kinds; kind++)
    for (i64 i = 0; i < blocks_; i++, shared++)
      if (const float peak = space_.peaks.of[kind][i]; cast::bits<int>(peak) > cast::bits<int>(*shared)) *shared = peak;
}

void Strip::take_peaks(const float* shared) {
  for (int kind = 0; kind < space_.peaks.kinds; kind++)
    std::copy_n(shared + kind * blocks_, blocks_, space_.peaks.of[kind]);
}

void Strip::finish() {
  if (plan_.kernel == ScaledKernel::Measure) return write_extents();
  Scales by = block_scales();
  if (const i64 width = std::min(plan_.block[2], LONGEST_LINE); width > 1) {
    loops_.spread(by.scales, space_.column_scales, blocks_, width), by.scales = space_.column_scales;
    if (by.zero_points)
      loops_.spread(by.zero_points, space_.column_zero_points, blocks_, width),
          by.zero_points = space_.column_zero_points;
  }
  each_line([&](const Triple& line, i64 count) {
    plan_.kernel == ScaledKernel::Quantize ? quantize(line, count, by) : dequantize(line, count, by);
  });
}

void Strip::write_extents() const {
  const auto& peaks = space_.peaks.of;
  char* const out = pointers_.scales + plan_.scales.offset(first_block_);
  for (i64 i = 0; writes_scales_ && i < blocks_; i++) {
    scaled::Extent extent{0 - peaks[NEGATIVE][i], peaks[POSITIVE][i]};
    if (!scaled::is_finite(peaks[ANY][i])) extent.add(peaks[ANY][i]);
    std::memcpy(out + i * plan_.scales.strides[2], &extent, sizeof extent);
  }
}

// Reads the scales and the zero points, or finds and writes them. Either way they pass through their dtypes.
Scales Strip::block_scales() {
  const auto exchange = [&](const Operand& operand, char* base, Casters& casters, float* floats) {
    const i64 offset = operand.offset(first_block_), stride = operand.strides[2];
    if (strips_.measures()) {
      casters.narrow(floats, space_.codes, blocks_);
      if (writes_scales_) operand.element.write(kernels_, space_.codes, base, offset, stride, blocks_);
    } else {
      operand.element.read(kernels_, base, offset, stride, blocks_, space_.codes);
    }
    casters.widen(space_.codes, floats, blocks_);
  };
  const Scales all{space_.block_scales, plan_.zero_points ? space_.block_zero_points : nullptr};
  if (strips_.measures()) loops_.find_scales(space_.peaks, blocks_, scheme_, all.scales);
  exchange(plan_.scales, pointers_.scales, scales_, all.scales);
  const scaled::Factor factor{scheme_.factor, scheme_.factor_divides};
  if (pointers_.tensor_factor)
    for (i64 i = 0; i < blocks_; i++) all.scales[i] = factor.apply(all.scales[i]);
  if (!all.zero_points) return all;
  if (strips_.measures()) loops_.find_zero_points(space_.peaks, blocks_, scheme_, all);
  exchange(*plan_.zero_points, pointers_.zero_points, values_, all.zero_points);
  return all;
}

void Strip::quantize(const Triple& line, i64 count, Scales by) {
  const Element& values = plan_.values->element;
  const i64 offset = plan_.values->offset(line);
  const char* const real = pointers_.real + plan_.real.offset(line);
  if (!real_.is_float32()) real_.widen(real, space_.floats, count);
  const float* const in = real_.is_float32() ? reinterpret_cast<const float*>(real) : space_.floats;
  char* const out = values.packed ? space_.codes : pointers_.values + offset;
  overflowed_ |= loops_.quantize(in, out, count, by, values.type, upcoming(line));
  if (values.packed) values.write(kernels_, out, pointers_.values, offset, 1, count);
}

void Strip::dequantize(const Triple& line, i64 count, Scales by) {
  const Element& values = plan_.values->element;
  const i64 offset = plan_.values->offset(line);
  if (values.packed) values.read(kernels_, pointers_.values, offset, 1, count, space_.codes);
  values_.widen(values.packed ? space_.codes : pointers_.values + offset, space_.floats, count);
  char* const real = pointers_.real + plan_.real.offset(line);
  float* const out = real_.is_float32() ? reinterpret_cast<float*>(real) : space_.floats;
  loops_.dequantize(space_.floats, out, count, by, upcoming(line));
  if (!real_.is_float32()) real_.narrow(out, real, count);
}

}  // namespace devaddr
