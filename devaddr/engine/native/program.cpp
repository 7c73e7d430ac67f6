#include "program.h"

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <cstring>
#include <memory>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "threads.h"

namespace devaddr {
i64 tune(const char* n, i64 d);
namespace {

constexpr i64 LINE = 64;
const i64 CHUNK = tune("T_CHUNK", 1024);              // bytes written at a time, between prefetches
constexpr i64 GRAIN = 256 << 10;         // the bytes that are worth waking a thread for
const i64 UNCACHED = tune("T_NT", 12 << 20);       // past this much traffic the result would not stay in cache anyway
const i64 PF = tune("T_PF", 1 << 20);
constexpr int MAX_DIMS = 64;             // no dim has size 1, and sizes fit in 63 bits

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

// A thread's buffers. Their sizes are staggered so that equal offsets do not share a cache set.
struct alignas(LINE) Workspace {
  char zeros[-ZERO_ROW], first[TILE_LIMIT + 17 * LINE], second[TILE_LIMIT + 17 * LINE], raw[8192 + 9 * LINE], cast[8192];

  static Workspace& mine() {
    thread_local const std::unique_ptr<Workspace> space = [] {
      std::unique_ptr<Workspace> fresh(new Workspace);
      std::memset(fresh->zeros, 0, sizeof fresh->zeros);
      return fresh;
    }();
    return *space;
  }
};

// Walks the grid of a tiling.
class Cursor {
 public:
  Cursor(const Tiling& tiling, i64 piece) : src(tiling.box.src), dst(tiling.box.dst), grid_(tiling.grid) {
    for (size_t a = 0; a < grid_.size(); piece /= grid_[a++].count) {
      index_[a] = piece % grid_[a].count;
      src += index_[a] * grid_[a].src, dst += index_[a] * grid_[a].dst;
      if (index_[a] == grid_[a].count - 1) shape += grid_[a].ragged;
    }
  }

  void advance() {
    for (size_t a = 0; a < grid_.size(); a++) {
      const Tiling::Axis& axis = grid_[a];
      if (++index_[a] < axis.count) {
        src += axis.src, dst += axis.dst, shape += index_[a] == axis.count - 1 ? axis.ragged : 0;
        return;
      }
      src -= (axis.count - 1) * axis.src, dst -= (axis.count - 1) * axis.dst, shape -= axis.count > 1 ? axis.ragged : 0;
      index_[a] = 0;
    }
  }

  i64 src, dst;
  int shape = 0;

 private:
  const std::vector<Tiling::Axis>& grid_;
  i64 index_[MAX_DIMS];
};

// Asks for the next tile's source a little at a time, so that reading it overlaps writing this one.
class Prefetcher {
 public:
  Prefetcher() = default;
  Prefetcher(const char* base, const Runs& runs, i64 written)
      : base_(base), run_(runs.offsets.data()), end_(run_ + runs.offsets.size()), span_(runs.length * runs.stride + LINE - 1),
        per_kib_(span_ * runs.offsets.size() * 1024 / written + 1) {}

  void keep_up(i64 written) {
    for (owed_ += written * per_kib_ >> 10; owed_ > 0 && run_ != end_; owed_ -= LINE) {
      __builtin_prefetch(base_ + *run_ + std::min(at_, span_ - LINE), 0, 2);
      if ((at_ += LINE) >= span_) at_ = 0, run_++;
    }
  }

 private:
  const char* base_ = nullptr;
  const i64 *run_ = nullptr, *end_ = nullptr;
  i64 span_ = 0, per_kib_ = 0, at_ = 0, owed_ = 0;
};

}  // namespace

// One thread's share of one run of a program.
class Pass {
 public:
  Pass(const Program& program, const char* src, char* dst, bool saturate)
      : kernels_(program.kernels_), from_(program.src_), to_(program.dst_), cast_(program.cast_), src_(src), dst_(dst),
        in_size_(from_.size()), out_size_(to_.size()), chunk_(std::min(CHUNK / out_size_, i64(sizeof space_.raw) / in_size_)),
        saturate_(saturate), streams_(program.bytes_ > UNCACHED), prefetches_(program.bytes_ > PF) {}

  ~Pass() {
    if (streams_) kernels_.fence();
  }

  void run(const Tiling& tiling, i64 first, i64 count) {
    Cursor at(tiling, first);
    if (tiling.shapes.empty())
      for (; count--; at.advance()) stretch(tiling, at);
    else
      while (count--) tile(tiling, at, count > 0);
  }

  bool overflowed = false;

 private:
  void stretch(const Tiling& tiling, const Cursor& at) {
    const Dim& dim = tiling.box.dims[0];
    const i64 count = at.shape ? (dim.size - 1) % tiling.stretch + 1 : tiling.stretch;
    if (tiling.zeros) return zero(at.dst, dim.dst, count);
    if (from_.dense(dim.src)) {
      write(src_ + at.src, bool(cast_), at.dst, dim.dst, count, false);
    } else {
      for (i64 done = 0; done < count; done += chunk_) {
        const i64 now = std::min(chunk_, count - done);
        from_.read(src_, at.src + done * dim.src, dim.src, now, space_.raw);
        write(space_.raw, bool(cast_), at.dst + done * dim.dst, dim.dst, now, false);
      }
    }
    if (tiling.box.pad && at.shape) zero(at.dst + count * dim.dst, dim.dst, tiling.box.pad);
  }

  void tile(const Tiling& tiling, Cursor& at, bool more) {
    const Tile& tile = tiling.shapes[at.shape];
    const i64 src = at.src, dst = at.dst, element = tiling.element;
    char* buffer = space_.first;
    for (i64 offset : tile.reads.offsets) {
      read(src + offset, tile.reads.stride, tile.reads.length, tiling.casts_first, buffer);
      buffer += tile.read_pitch;
    }
    const i64 rows = tile.rows.size(), length = tile.writes.length, volume = length * tile.writes.offsets.size();
    if (tile.width)
      kernels_.transpose(space_.first, space_.second, {tile.rows.data(), rows / tile.height, tile.height, tile.width, element, tile.pitch});
    else
      kernels_.collect(space_.first, space_.second, tile.rows.data(), rows, tile.bytes, tile.pad);

    at.advance();
    if (more && prefetches_ && from_.dense(tile.reads.stride))
      ahead_ = Prefetcher(src_ + at.src, tiling.shapes[at.shape].reads, volume * out_size_);
    bool casts = cast_ && !tiling.casts_first;
    buffer = space_.second;
    if (casts && length < 2 * CAST_BLOCK && volume * out_size_ <= TILE_LIMIT) {  // too short to cast one by one
      overflowed |= cast_(buffer, space_.first, volume, saturate_);
      buffer = space_.first, casts = false;
    }
    for (i64 offset : tile.writes.offsets) {
      write(buffer, casts, dst + offset, tile.writes.stride, length, true);
      buffer += length * (casts ? in_size_ : out_size_);
    }
    ahead_ = {};
  }

  void read(i64 offset, i64 stride, i64 count, bool casts, char* out) {
    if (from_.dense(stride)) {
      if (casts) overflowed |= cast_(src_ + offset, out, count, saturate_);
      else kernels_.copy(src_ + offset, out, count * in_size_);
    } else if (!casts) {
      from_.read(src_, offset, stride, count, out);
    } else {
      for (i64 done = 0; done < count; done += chunk_) {
        const i64 now = std::min(chunk_, count - done);
        from_.read(src_, offset + done * stride, stride, now, space_.raw);
        overflowed |= cast_(space_.raw, out + done * out_size_, now, saturate_);
      }
    }
  }

  void write(const char* in, bool casts, i64 offset, i64 stride, i64 count, bool tiled) {
    const bool dense = dst_ && to_.dense(stride), streams = dense && streams_ && count * out_size_ >= 4 * LINE;
    // Chunks after the first start on a cache line, so that none is written in two halves.
    i64 now = chunk_ - (streams ? std::uintptr_t(dst_ + offset) % LINE / out_size_ : 0);
    for (; count; count -= now, offset += now * stride, in += now * (casts ? in_size_ : out_size_), now = chunk_) {
      now = count < now + CAST_BLOCK ? count : now;
      if (tiled) ahead_.keep_up(now * out_size_);
      else if (prefetches_) for (i64 at = 0; at < now * in_size_; at += LINE) __builtin_prefetch(in + 4096 + at, 0, 2);
      const char* ready = in;
      if (casts) {
        char* out = dense && !streams ? dst_ + offset : space_.cast;
        overflowed |= cast_(in, out, now, saturate_);
        if (out != space_.cast) continue;
        ready = out;
      }
      if (dense) (streams ? kernels_.stream : kernels_.copy)(ready, dst_ + offset, now * out_size_);
      else if (dst_) to_.write(to_.swapped && !casts ? (char*)std::memcpy(space_.cast, ready, now * out_size_) : const_cast<char*>(ready), dst_, offset, stride, now);
    }
  }

  void zero(i64 offset, i64 stride, i64 count) {
    if (dst_ && to_.dense(stride) && !streams_) return void(std::memset(dst_ + offset, 0, count * out_size_));
    for (i64 done = 0, most = -ZERO_ROW / out_size_; dst_ && done < count; done += most)
      write(space_.zeros, false, offset + done * stride, stride, std::min(most, count - done), true);
  }

  const Kernels& kernels_;
  const Element from_, to_;
  const Cast& cast_;
  const char* const src_;
  char* const dst_;
  Workspace& space_ = Workspace::mine();
  const i64 in_size_, out_size_, chunk_;
  const bool saturate_, streams_, prefetches_;
  Prefetcher ahead_;
  DefaultRounding rounding_;
};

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
  // Each share is the same fraction of every box, so boxes that lie between each other meet in cache.
  const i64 shares = std::max<i64>(bytes_ / GRAIN, 1);
  std::atomic<i64> next{0};
  std::atomic<bool> overflowed{false};
  const auto work = [&] {
    Pass pass(*this, src, dst, saturate);
    for (i64 share; (share = next.fetch_add(1, std::memory_order_relaxed)) < shares;)
      for (size_t b = first; b < last; b++) {
        const auto cut = [&](i64 k) { return i64(__int128(boxes_[b].pieces) * k / shares); };
        if (const i64 begin = cut(share), end = cut(share + 1); begin < end) pass.run(boxes_[b], begin, end - begin);
      }
    if (pass.overflowed) overflowed = true;
  };
  if (shares < 4) work();
  else in_parallel(shares / 2, work);
  return overflowed;
}

}  // namespace devaddr
