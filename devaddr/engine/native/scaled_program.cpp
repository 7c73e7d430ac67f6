#include "scaled_program.h"

#include <algorithm>
#include <atomic>
#include <mutex>

#include "rounding.h"
#include "threads.h"

namespace devaddr {
namespace {

constexpr i64 SHARES = 8;  // for each thread, so that a late one delays little

// Makes axis `inner` take in the one before it, if that moves no value to another block or place.
void join_axes(ScaledPlan& plan, int inner) {
  const int outer = inner - 1;
  Triple &shape = plan.shape, &block = plan.block;
  const i64 blocks = ceil_div(shape[inner], block[inner]);
  const bool whole = blocks == 1;
  if (!whole && (block[outer] > 1 || shape[inner] % block[inner])) return;
  Operand* const by_value[]{&plan.real, plan.values ? &*plan.values : nullptr};
  Operand* const by_block[]{&plan.scales, plan.zero_points ? &*plan.zero_points : nullptr};
  const auto follows = [&](const Operand* operand, i64 count) {
    return !operand || operand->strides[outer] == count * operand->strides[inner];
  };
  for (int i = 0; i < 2; i++)
    if (!follows(by_value[i], shape[inner]) || !(whole || follows(by_block[i], blocks))) return;
  for (Operand* operand : by_block)
    if (operand && whole) operand->strides[inner] = operand->strides[outer];
  block[inner] *= block[outer], shape[inner] *= shape[outer];
  block[outer] = shape[outer] = 1;
}

// The same plan with rows as long as they can be.
ScaledPlan joined(ScaledPlan plan) {
  plan.real.strides[2] = plan.real.element.size();  // one column may have any stride
  if (plan.values) plan.values->strides[2] = 1;
  join_axes(plan, 1), join_axes(plan, 2);
  return plan;
}

}  // namespace

ScaledProgram::ScaledProgram(const Kernels& kernels, const ScaledPlan& plan)
    : strips_(kernels, joined(plan)),
      bytes_(plan.shape[0] * plan.shape[1] * plan.shape[2] * (plan.real.element.size() + 1)) {}

template <class Step> bool ScaledProgram::each_part(const ScaledPointers& pointers, i64 parts, Step step) const {
  const i64 count = strips_.count() * parts;
  const i64 share = ceil_div(count, std::clamp<i64>(bytes_ / SMALLEST_SHARE, 1, SHARES * std::max(num_threads(), 1)));
  std::atomic<i64> next{0};
  std::atomic<bool> overflowed{false};
  const auto work = [&] {
    const DefaultRounding rounding;
    Strip strip(strips_, pointers);
    for (i64 first; (first = next.fetch_add(share, std::memory_order_relaxed)) < count;)
      for (i64 task = first; task < std::min(first + share, count); task++)
        strip.select(task / parts, task % parts, parts), step(strip, task / parts);
    if (strip.overflowed()) overflowed = true;
  };
  if (bytes_ < 2 * WORTH_A_THREAD) work();
  else in_parallel(bytes_ / WORTH_A_THREAD, work);
  return overflowed;
}

bool ScaledProgram::run(const ScaledPointers& pointers) const {
  const i64 threads = std::min<i64>(num_threads(), bytes_ / WORTH_A_THREAD);
  const i64 parts = threads > 1 ? ceil_div(SHARES * threads, strips_.count()) : 1;
  if (parts == 1 || !strips_.measures())
    return each_part(pointers, parts, [&](Strip& strip, i64) {
      if (strips_.measures()) strip.measure();
      strip.finish();
    });

  // Threads share a strip, so all of it is measured before any of it is written.
  std::vector<std::vector<float>> peaks(strips_.count(), std::vector<float>(PEAKS * strips_.blocks));
  std::mutex lock;
  each_part(pointers, parts, [&](Strip& strip, i64 number) {
    strip.measure();
    const std::lock_guard held(lock);
    strip.merge_peaks_into(peaks[number].data());
  });
  return each_part(pointers, parts, [&](Strip& strip, i64 number) {
    strip.take_peaks(peaks[number].data());
    strip.finish();
  });
}

}  // namespace devaddr
