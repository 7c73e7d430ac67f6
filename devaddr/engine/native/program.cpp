#include "program.h"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "pass.h"
#include "rounding.h"
#include "threads.h"

namespace devaddr {
namespace {

constexpr i64 MIXED_SHARE = 2 << 20;  // bytes, read plus written

constexpr i64 SHORTEST_STREAMED_PAGE = 8 << 10;  // bytes
constexpr i64 PAGES_AHEAD = 8;                   // whose first line is prefetched

i64 elements(const std::vector<Box>& boxes) {
  i64 total = 0;
  for (const Box& box : boxes) {
    i64 count = box.dims.empty() ? 1 : box.dims[0].size + box.pad;
    for (size_t d = 1; d < box.dims.size(); d++) count *= box.dims[d].size;
    total += count;
  }
  return total;
}

i64 verbatim_run(const Conversion& conversion, const std::vector<Box>& copies, const std::vector<Box>& zeros) {
  if (conversion.cast || !zeros.empty() || copies.size() != 1) return 0;
  const Box& box = copies[0];
  const Dim run = box.dims.empty() ? Dim{1, conversion.from.size(), conversion.to.size()} : box.dims[0];
  const bool dense = box.dims.size() <= 1 && conversion.from.dense(run.src) && conversion.to.dense(run.dst);
  return dense && !box.src && !box.dst && !box.pad ? run.size * run.dst : 0;
}

}  // namespace

Program::Program(const Kernels& kernels, Element src, Element dst, const std::vector<Box>& copies,
                 const std::vector<Box>& zeros, bool layered, i64 cache)
    : kernels_(kernels),
      conversion_{src, dst, Cast(kernels, src, dst),
                  elements(copies) * (src.size() + dst.size()) + elements(zeros) * dst.size(), cache},
      zeros_(zeros.size()),
      layered_(layered),
      verbatim_(verbatim_run(conversion_, copies, zeros)) {
  for (const Box& box : zeros) boxes_.push_back(tile_zeros(box, conversion_));
  for (const Box& box : copies)
    for (Tiling& tiling : tile_copy(box, conversion_)) boxes_.push_back(std::move(tiling));
}

bool Program::run(const char* src, char* dst, bool saturate) const {
  if (dst && layered_) run_boxes(0, zeros_, src, dst, saturate);
  return run_boxes(dst && !layered_ ? 0 : zeros_, boxes_.size(), src, dst, saturate);
}

bool Program::run_pages(const char* src, char* dst, bool saturate, const i64* from, const i64* to, i64 count) const {
  const bool by_memcpy = dst && verbatim_ && (!conversion_.streams() || verbatim_ < SHORTEST_STREAMED_PAGE);
  const i64 share = std::max<i64>(SMALLEST_SHARE / std::max<i64>(bytes(), 1), 1);
  std::atomic<i64> next{0};
  std::atomic<bool> overflowed{false};
  const auto work = [&] {
    for (i64 first; (first = next.fetch_add(share, std::memory_order_relaxed)) < count;)
      for (i64 page = first, last = std::min(first + share, count); page < last; page++) {
        __builtin_prefetch(src + from[std::min(page + PAGES_AHEAD, count - 1)]);
        if (by_memcpy) std::memcpy(dst + to[page], src + from[page], verbatim_);
        else if (run(src + from[page], dst ? dst + to[page] : nullptr, saturate)) overflowed = true;
      }
  };
  // A large page shares its own boxes between threads.
  if (count * bytes() < 2 * WORTH_A_THREAD || (bytes() >= 2 * WORTH_A_THREAD && !by_memcpy)) work();
  else in_parallel(count * bytes() / WORTH_A_THREAD, work);
  return overflowed;
}

void PagedProgram::add(const Program& page, const i64* from, const i64* to, i64 count) {
  groups_.push_back({page, {from, from + count}, {to, to + count}});
  bytes_ += count * page.bytes();
}

bool PagedProgram::run(const char* src, char* dst, bool saturate) const {
  bool overflowed = false;
  for (const auto& [page, from, to] : groups_)
    overflowed |= page.run_pages(src, dst, saturate, from.data(), to.data(), from.size());
  return overflowed;
}

bool Program::run_boxes(size_t first, size_t last, const char* src, char* dst, bool saturate) const {
  const Transfer transfer{kernels_, conversion_, src, dst, saturate};
  // Each share is the same fraction of every box, so boxes that lie between each other meet in cache.
  const i64 fair = num_threads() > 1 ? bytes() / 8 / num_threads() : bytes();
  const i64 shares = bytes() / std::max(last - first > 1 ? std::min(fair, MIXED_SHARE) : fair, SMALLEST_SHARE) + 1;
  std::atomic<i64> next{0};
  std::atomic<bool> overflowed{false};
  const auto work = [&] {
    const DefaultRounding rounding;
    reserve_buffers();
    for (i64 share; (share = next.fetch_add(1, std::memory_order_relaxed)) < shares;)
      for (size_t b = first; b < last; b++) {
        const auto boundary = [&](i64 k) { return i64(__int128(boxes_[b].pieces()) * k / shares); };
        const i64 begin = boundary(share), end = boundary(share + 1);
        if (begin < end && run_pieces(transfer, boxes_[b], begin, end - begin)) overflowed = true;
      }
    if (conversion_.streams()) kernels_.fence();
  };
  if (bytes() < 2 * WORTH_A_THREAD) work();
  else in_parallel(bytes() / WORTH_A_THREAD, work);
  return overflowed;
}

}  // namespace devaddr
