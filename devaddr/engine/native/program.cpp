#include "program.h"

#include <algorithm>
#include <atomic>
#include <cfenv>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "pass.h"
#include "threads.h"

namespace devaddr {
namespace {

// In bytes, read plus written.
constexpr i64 WORTH_A_THREAD = 512 << 10;
constexpr i64 SMALLEST_SHARE = 128 << 10, LARGEST_SHARE = 2 << 20;
constexpr i64 CACHED = 1 << 20;     // up to here, the source is likely to be near already
constexpr i64 UNCACHED = 12 << 20;  // past this, the result would not stay in cache anyway

// The caller may have flush-to-zero on, or another rounding mode.
class DefaultRounding {
#ifdef __x86_64__
  const unsigned saved_ = _mm_getcsr();

 public:
  DefaultRounding() { _mm_setcsr(0x1f80); }
  ~DefaultRounding() { _mm_setcsr(saved_); }
#else
  std::fenv_t saved_;

 public:
  DefaultRounding() { std::fegetenv(&saved_), std::fesetenv(FE_DFL_ENV); }
  ~DefaultRounding() { std::fesetenv(&saved_); }
#endif
};

}  // namespace

Program::Program(const Kernels& kernels, Element src, Element dst, const std::vector<Box>& copies,
                 const std::vector<Box>& zeros, bool layered)
    : kernels_(kernels), src_(src), dst_(dst), cast_(kernels, src, dst), zeros_(zeros.size()), layered_(layered) {
  for (const Box& box : zeros) boxes_.emplace_back(box, src, dst, false, true);
  for (const Box& box : copies) boxes_.emplace_back(box, src, dst, bool(cast_), false);
  for (const Tiling& box : boxes_) bytes_ += box.pieces * box.piece_bytes;
}

bool Program::run(const char* src, char* dst, bool saturate) const {
  if (dst && layered_) run_boxes(0, zeros_, src, dst, saturate);
  return run_boxes(dst && !layered_ ? 0 : zeros_, boxes_.size(), src, dst, saturate);
}

bool Program::run_boxes(size_t first, size_t last, const char* src, char* dst, bool saturate) const {
  const Transfer transfer{kernels_, src_, dst_, cast_, src, dst, saturate, bytes_ > CACHED, bytes_ > UNCACHED};
  // Each share is the same fraction of every box, so boxes that lie between each other meet in cache.
  const i64 shares =
      bytes_ / std::clamp<i64>(bytes_ / 8 / std::max(num_threads(), 1), SMALLEST_SHARE, LARGEST_SHARE) + 1;
  std::atomic<i64> next{0};
  std::atomic<bool> overflowed{false};
  const auto work = [&] {
    const DefaultRounding rounding;
    reserve_buffers();
    for (i64 share; (share = next.fetch_add(1, std::memory_order_relaxed)) < shares;)
      for (size_t b = first; b < last; b++) {
        const auto cut = [&](i64 k) { return i64(__int128(boxes_[b].pieces) * k / shares); };
        const i64 begin = cut(share), end = cut(share + 1);
        if (begin < end && run_pieces(transfer, boxes_[b], begin, end - begin)) overflowed = true;
      }
    if (transfer.streams) kernels_.fence();
  };
  if (bytes_ < 2 * WORTH_A_THREAD) work();
  else in_parallel(bytes_ / WORTH_A_THREAD, work);
  return overflowed;
}

}  // namespace devaddr
