#include "pass.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <memory>

namespace devaddr {
namespace {

constexpr i64 CHUNK = 2048;      // bytes written at a time, between prefetches
constexpr i64 LOOKAHEAD = 4096;  // bytes, along a long run
constexpr int MAX_DIMS = 64;     // no dim has size 1, and sizes fit in 63 bits

// A thread's buffers. Their sizes are staggered so that equal offsets do not share a cache set.
struct alignas(LINE) Workspace {
  char zeros[-ZERO_ROW], first[TILE_LIMIT + 17 * LINE], second[TILE_LIMIT + 17 * LINE];
  char raw[4 * CHUNK + 9 * LINE], cast[4 * CHUNK];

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

void prefetch(std::uintptr_t address) { __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2); }

// Asks for the lines of some runs a few at a time, so that fetching them overlaps other work.
class Prefetcher {
 public:
  Prefetcher() = default;
  // Spread over `steps` calls of `step`.
  Prefetcher(const char* base, const Runs& runs, i64 steps)
      : base_(std::uintptr_t(base) + std::min<i64>((runs.length - 1) * runs.stride, 0)),
        run_(runs.offsets.data()),
        end_(run_ + runs.offsets.size()),
        span_(runs.length * std::abs(runs.stride)),
        lines_((span_ / LINE + 1) * i64(runs.offsets.size()) / steps + 1) {}

  void step() {
    for (i64 owed = lines_; owed > 0;) {
      if (at_ >= stop_) {
        if (run_ == end_) return;
        const std::uintptr_t start = base_ + *run_++;
        at_ = start / LINE * LINE, stop_ = start + span_;
      }
      const std::uintptr_t stop = std::min(stop_, at_ + owed * LINE), from = at_;
      std::uintptr_t at = from;
      for (; at < stop; at += LINE) prefetch(at);
      owed -= (at - from) / LINE, at_ = at;
    }
  }

 private:
  std::uintptr_t base_ = 0;
  const i64 *run_ = nullptr, *end_ = nullptr;
  i64 span_ = 0, lines_ = 0;
  std::uintptr_t at_ = 0, stop_ = 0;
};

// Fills the second buffer with a tile in destination order, no further than it is asked to.
class Permuter {
 public:
  Permuter(const Kernels& kernels, const Tile& tile, const Rows& rows, i64 element, const char* in, char* out)
      : kernels_(kernels), tile_(tile), rows_(rows), element_(element), in_(in), out_(out) {}

  void reach(i64 bytes) {
    while (done_ < bytes) tile_.width ? transpose() : collect();
  }

 private:
  void collect() {
    const i64 slot = tile_.bytes + tile_.pad, count = std::min<i64>(tile_.strip, rows_.offsets.size() - row_);
    kernels_.collect(in_, out_ + done_, &rows_.offsets[row_], count, tile_.bytes, tile_.pad);
    row_ += count, done_ += count * slot;
  }

  // A strip is some columns of one matrix, or else some whole matrices.
  void transpose() {
    const i64 left = tile_.width - column_, columns = left < 2 * tile_.strip ? left : tile_.strip;
    const i64 count = tile_.strip <= tile_.width
                          ? 1
                          : std::min<i64>(tile_.strip / tile_.width, (rows_.offsets.size() - row_) / tile_.height);
    kernels_.transpose(in_ + column_ * element_, out_ + done_,
                       {&rows_.offsets[row_], count, tile_.height, columns, element_, rows_.pitch});
    done_ += count * columns * tile_.height * element_;
    if ((column_ += columns) == tile_.width) column_ = 0, row_ += count * tile_.height;
  }

  const Kernels& kernels_;
  const Tile& tile_;
  const Rows& rows_;
  const i64 element_;
  const char* const in_;
  char* const out_;
  i64 done_ = 0, row_ = 0, column_ = 0;
};

class Pass : Transfer {
 public:
  explicit Pass(const Transfer& transfer) : Transfer(transfer) {}

  bool run(const Tiling& tiling, Cursor at, i64 count) {
    if (tiling.shapes.empty())
      for (; count--; at.advance()) stretch(tiling, at);
    else
      while (count--) tile(tiling, at);
    return overflowed_;
  }

 private:
  static void nothing(i64, i64) {}

  void stretch(const Tiling& tiling, const Cursor& at) {
    const Dim& dim = tiling.box.dims[0];
    const i64 count = at.shape ? (dim.size - 1) % tiling.stretch + 1 : tiling.stretch;
    if (tiling.zeros) return zero(at.dst, dim.dst, count);
    if (from.dense(dim.src) && dst && to.dense(dim.dst) && !streams) {
      read(at.src, dim.src, count, bool(cast), dst + at.dst);
    } else if (from.dense(dim.src)) {
      write(src + at.src, bool(cast), at.dst, dim.dst, count, [&](i64 done, i64 now) {
        const std::uintptr_t ahead = std::uintptr_t(src + at.src) + done * in_size_ + LOOKAHEAD;
        for (i64 line = 0; streams && line < now * in_size_; line += LINE) prefetch(ahead + line);
      });
    } else {
      for (i64 done = 0; done < count; done += chunk_) {
        const i64 now = std::min(chunk_, count - done);
        from.read(kernels, src, at.src + done * dim.src, dim.src, now, space_.raw);
        write(space_.raw, bool(cast), at.dst + done * dim.dst, dim.dst, now, nothing);
      }
    }
    if (tiling.box.pad && at.shape) zero(at.dst + count * dim.dst, dim.dst, tiling.box.pad);
  }

  void tile(const Tiling& tiling, Cursor& at) {
    const Tile& tile = tiling.shapes[at.shape];
    const i64 source = at.src, target = at.dst, element = tiling.element;
    const i64 length = tile.writes.length, runs = tile.writes.offsets.size();
    const bool in_place = tile.reach && source + tile.reach <= tiling.src_end;
    at.advance();
    Prefetcher ahead;
    if (prefetches && !from.packed && std::abs(tile.reads.stride) <= LINE) {
      const i64 steps = (in_place ? 0 : tile.reads.offsets.size()) + runs * std::max<i64>(length / chunk_, 1);
      ahead = Prefetcher(src + at.src, tiling.shapes[at.shape].reads, steps);
    }
    if (!in_place) gather(tile, source, tiling.casts_first, ahead);

    Permuter permuter(kernels, tile, in_place ? tile.in_place : tile.buffered, element,
                      in_place ? src + source : space_.first, space_.second);
    const char* in = space_.second;
    bool casts = cast && !tiling.casts_first;
    if (length < SHORT_RUN && runs * length * out_size_ <= TILE_LIMIT) {
      permuter.reach(runs * length * element);
      if (casts) overflowed_ |= cast(in, space_.first, runs * length, saturate), in = space_.first, casts = false;
      if (dst && to.dense(tile.writes.stride)) {
        for (i64 offset : tile.writes.offsets)
          ahead.step(), kernels.copy(in, dst + target + offset, length * out_size_), in += length * out_size_;
        return;
      }
    }
    // A strip at a time is permuted and written, so that the stores drain while the next is worked on.
    for (i64 run = 0; run < runs; run++, in += length * (casts ? in_size_ : out_size_))
      write(in, casts, target + tile.writes.offsets[run], tile.writes.stride, length, [&](i64 done, i64 now) {
        permuter.reach((run * length + done + now) * element);
        ahead.step();
      });
  }

  void gather(const Tile& tile, i64 source, bool casts, Prefetcher& ahead) {
    const Runs& reads = tile.reads;
    const bool together = casts && reads.length < SHORT_RUN && reads.elements() * in_size_ <= TILE_LIMIT;
    char* out = together ? space_.second : space_.first;
    for (i64 offset : reads.offsets) {
      ahead.step();
      read(source + offset, reads.stride, reads.length, casts && !together, out);
      out += together ? reads.length * in_size_ : tile.read_pitch;
    }
    if (together) overflowed_ |= cast(space_.second, space_.first, reads.elements(), saturate);
  }

  void read(i64 offset, i64 stride, i64 count, bool casts, char* out) {
    if (from.dense(stride)) {
      if (casts) overflowed_ |= cast(src + offset, out, count, saturate);
      else kernels.copy(src + offset, out, count * in_size_);
    } else if (!casts) {
      from.read(kernels, src, offset, stride, count, out);
    } else {
      for (i64 done = 0; done < count; done += chunk_) {
        const i64 now = std::min(chunk_, count - done);
        from.read(kernels, src, offset + done * stride, stride, now, space_.raw);
        overflowed_ |= cast(space_.raw, out + done * out_size_, now, saturate);
      }
    }
  }

  // `before(done, now)` is called ahead of each chunk.
  template <class F> void write(const char* in, bool casts, i64 offset, i64 stride, i64 count, F before) {
    const bool dense = dst && to.dense(stride), bypass = dense && streams && count * out_size_ >= 4 * LINE;
    // The first chunk ends on a cache line, so that no line is written in two halves.
    const i64 head = bypass ? -std::uintptr_t(dst + offset) % LINE / out_size_ : 0;
    for (i64 done = 0, now = head + chunk_; done < count; done += now, now = chunk_) {
      if (count - done < now + SHORT_RUN) now = count - done;
      before(done, now);
      const char* ready = in + done * (casts ? in_size_ : out_size_);
      char* const out = dense ? dst + offset + done * stride : nullptr;
      if (casts && dense && !(bypass && (std::uintptr_t(out) % LINE || now % CAST_BLOCK || !cast.can_stream()))) {
        overflowed_ |= cast(ready, out, now, saturate, bypass);
        continue;
      }
      if (casts) overflowed_ |= cast(ready, space_.cast, now, saturate), ready = space_.cast;
      if (dense) (bypass ? kernels.stream : kernels.copy)(ready, out, now * out_size_);
      else if (dst) to.write(kernels, ready, dst, offset + done * stride, stride, now);
    }
  }

  void zero(i64 offset, i64 stride, i64 count) {
    if (dst && to.dense(stride)) return void(std::memset(dst + offset, 0, count * out_size_));
    for (i64 done = 0, most = 4 * CHUNK / out_size_; dst && done < count; done += most)
      write(space_.zeros, false, offset + done * stride, stride, std::min(most, count - done), nothing);
  }

  Workspace& space_ = Workspace::mine();
  const i64 in_size_ = from.size(), out_size_ = to.size();
  const i64 chunk_ = std::min(CHUNK / out_size_, 4 * CHUNK / in_size_);  // in elements
  bool overflowed_ = false;
};

}  // namespace

void reserve_buffers() { Workspace::mine(); }

bool run_pieces(const Transfer& transfer, const Tiling& tiling, i64 first, i64 count) {
  return Pass(transfer).run(tiling, Cursor(tiling, first), count);
}

}  // namespace devaddr
