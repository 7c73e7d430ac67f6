#include "pass.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <memory>

namespace devaddr {
namespace {

constexpr i64 CHUNK = 4096;  // the bytes of a long run that go through a buffer at a time

// A thread's buffers. Their sizes are staggered so that equal offsets do not share a cache set.
struct alignas(LINE) Workspace {
  char zeros[-ZERO_ROW], first[BUFFER + 17 * LINE], second[BUFFER + 17 * LINE];
  char raw[CHUNK + 9 * LINE], cast[CHUNK];
  Carry carries[MOST_CARRIES];

  static Workspace& mine() {
    thread_local const std::unique_ptr<Workspace> space = [] {
      std::unique_ptr<Workspace> fresh(new Workspace);
      std::memset(fresh->zeros, 0, sizeof fresh->zeros);
      return fresh;
    }();
    return *space;
  }
};

class Pass : Transfer {
 public:
  Pass(const Transfer& transfer, const Tiling& tiling) : Transfer(transfer), tiling_(tiling) {}

  bool run(Cursor at, i64 count) {
    if (tiling_.shapes.empty()) {
      for (; count--; at.advance()) stretch(at);
      return caster_.overflowed();
    }
    // A run finds its carry where the tile of one period earlier left it.
    const Tile& whole = tiling_.shapes[0];
    const i64 runs = whole.writes.offsets.size(), period = tiling_.period < count ? tiling_.period : 1;
    const i64 carries = streams_ && !whole.store && to_.dense(whole.writes.stride) ? period * runs : 0;
    for (i64 i = 0; i < carries; i++) space_.carries[i].end = nullptr;
    for (i64 slot = 0; count--; slot = slot + runs < carries ? slot + runs : 0)
      tile(at, carries ? space_.carries + slot : nullptr);
    std::for_each(space_.carries, space_.carries + carries, flush);
    return caster_.overflowed();
  }

 private:
  void stretch(const Cursor& at) {
    const Dim& dim = tiling_.box.dims[0];
    const i64 count = at.shape ? (dim.size - 1) % tiling_.stretch + 1 : tiling_.stretch;
    if (tiling_.zeros) return zero(at.dst, dim.dst, count);
    if (from_.dense(dim.src)) {
      prefetch_later_row(at, count);
      write(src + at.src, bool(cast_), at.dst, dim.dst, count);
    } else if (!cast_ && dst && to_.dense(dim.dst)) {
      from_.read(kernels, src, at.src, dim.src, count, dst + at.dst);
    } else {
      for (i64 done = 0; done < count; done += chunk_) {
        const i64 now = std::min(chunk_, count - done);
        from_.read(kernels, src, at.src + done * dim.src, dim.src, now, space_.raw);
        write(space_.raw, bool(cast_), at.dst + done * dim.dst, dim.dst, now);
      }
    }
    if (tiling_.box.pad && at.shape) zero(at.dst + count * dim.dst, dim.dst, tiling_.box.pad);
  }

  // The processor's own prefetcher needs longer runs than the rows of a slice of columns.
  // Unless it is inlined, GCC takes a function that only prefetches for one with no effect.
  [[gnu::always_inline]] void prefetch_later_row(const Cursor& at, i64 count) const {
    const auto& dims = tiling_.box.dims;
    if (dims.size() < 2 || count * in_size_ >= CHUNK) return;
    const i64 rows = ceil_div(CHUNK, count * in_size_);
    for (i64 i = 0; i < count * in_size_ + LINE - 1; i += LINE) prefetch(src, at.src + rows * dims[1].src + i);
    if (streams_ || !dst || !to_.dense(dims[0].dst)) return;
    for (i64 i = 0; i < count * out_size_; i += LINE) prefetch(dst, at.dst + rows * dims[1].dst + i);
  }

  void tile(Cursor& at, Carry* carries) {
    const Tile& tile = tiling_.shapes[at.shape];
    const Runs& writes = tile.writes;
    const i64 source = at.src, target = at.dst, runs = writes.offsets.size();
    at.advance();
    bool casts = cast_ && !tiling_.casts_first;
    const bool streams = carries && !tile.store && !(casts && runs == 1);  // `write` does that in one step

    char *in = space_.first, *spare = space_.second;
    bool regrouped = false;
    Wanted later{};
    if (tile.in_place && source + tile.reach <= tiling_.src_end) {
      // The next tile is prefetched now, or half of it while the result streams out.
      const Segments& next = tiling_.shapes[at.shape].fetch;
      const i64 all = conversion.prefetches() ? next.size() : 0, now = streams ? all / 2 : all;
      kernels.transpose(src + source, in, tile.in_place.matrices(), {src + at.src, next.list.data(), now});
      later = {src + at.src, next.list.data() + now, all - now};
    } else {
      regrouped = fetch(tile, source, at.src);
      if (tile.transposition) {
        const Tile& next = tiling_.shapes[at.shape];
        const Wanted start{src + at.src, next.fetch.list.data(), conversion.prefetches() ? next.lead : 0};
        kernels.transpose(in, spare, tile.transposition.matrices(), start), std::swap(in, spare);
      }
    }
    if (tile.regroup && !regrouped) {
      if (tiling_.box.pad) std::memset(spare, 0, writes.elements() * out_size_);
      kernels.rearrange(in, spare, tile.regroup.moves(), tile.regroup.bytes), std::swap(in, spare);
    }
    const Segments& store = tile.store;
    if (store.casts && dst && caster_.try_quick(in, dst + target, store.moves())) return;
    const bool copies = store && !store.casts;
    if (casts && (copies || streams)) caster_(in, spare, writes.elements()), in = spare, casts = false;

    if (streams) {
      kernels.stream(in, dst + target, {writes.offsets.data(), runs, writes.length * out_size_, carries}, later);
    } else if (!copies) {
      for (i64 run = 0; run < runs; run++, in += writes.length * (casts ? in_size_ : out_size_))
        write(in, casts, target + writes.offsets[run], writes.stride, writes.length);
    } else if (dst) {
      kernels.rearrange(in, dst + target, store.moves(), store.bytes);
    }
  }

  // Fills the first buffer, and returns whether the tile is regrouped already. It prefetches the rest of
  // this tile, and then the start of the `next`, unless a transposition follows and can do that.
  bool fetch(const Tile& tile, i64 source, i64 next) {
    const Runs& reads = tile.reads;
    const Segments& all = tile.fetch;
    const i64 early = conversion.prefetches() ? all.size() - tile.lead : 0;
    const char* const later = conversion.prefetches() && !tile.transposition ? src + next : nullptr;
    const Moves parts[]{{all.list.data(), early, src + source, tile.lead},
                        {all.list.data() + early, all.size() - early, later, -early}};
    const auto try_quick = [&](const Moves& part) {
      return !part.count || caster_.try_quick(src + source, space_.first, part);
    };
    if (tile.fetch_regroups && tiling_.box.pad) std::memset(space_.first, 0, tile.writes.elements() * out_size_);
    if (all.casts && try_quick(parts[0]) && try_quick(parts[1])) return tile.fetch_regroups;

    char* const raw = tiling_.casts_first ? space_.second : space_.first;
    const bool copies = all && !all.casts;
    if (copies) {
      for (const Moves& part : parts)
        if (part.count) kernels.rearrange(src + source, raw, part, all.bytes);
    } else {
      gather(reads, source, next, raw);
    }
    if (tiling_.casts_first) caster_(raw, space_.first, reads.elements());
    return tile.fetch_regroups && copies;
  }

  // Reads runs of any kind. Between them it prefetches those of the next tile into L2, a line of each in turn.
  void gather(const Runs& reads, i64 source, i64 next, char* out) {
    const bool close = conversion.prefetches() && !from_.packed && std::abs(reads.stride) <= LINE;
    const i64 span = close ? reads.length * std::abs(reads.stride) + LINE : 0, sign = reads.stride < 0 ? -1 : 1;
    const i64 runs = reads.offsets.size();
    for (i64 run = 0, turn = 0, at = 0; run < runs; run++, out += reads.length * in_size_) {
      for (i64 fetched = 0; fetched < span; fetched += LINE) {
        prefetch<2>(src, next + reads.offsets[turn] + sign * at);
        if (++turn == runs) turn = 0, at += LINE;
      }
      from_.read(kernels, src, source + reads.offsets[run], reads.stride, reads.length, out);
    }
  }

  // Writes dense values to one run of the destination.
  void write(const char* in, bool casts, i64 offset, i64 stride, i64 count) {
    const i64 size = casts ? in_size_ : out_size_;
    if (!dst || !to_.dense(stride)) {
      for (i64 done = 0; done < count; done += chunk_) {
        const i64 now = std::min(chunk_, count - done);
        const char* const ready = casts ? cast_to_buffer(in + done * size, now) : in + done * size;
        if (dst) to_.write(kernels, ready, dst, offset + done * stride, stride, now);
      }
      return;
    }
    char* const out = dst + offset;
    const auto cached = [&](i64 at, i64 some) {
      if (casts && some) caster_(in + at * size, out + at * out_size_, some);
      else if (some) kernels.copy(in + at * size, out + at * out_size_, some * out_size_);
    };
    if (!streams_ || count * out_size_ < 8 * LINE || std::uintptr_t(out) % out_size_) return cached(0, count);
    const i64 head = -std::uintptr_t(out) % LINE / out_size_;
    const i64 body = (count - head) & -std::max(CAST_BLOCK, LINE / out_size_);
    cached(0, head);
    stream_lines(in + head * size, casts, out + head * out_size_, body);
    cached(head + body, count - head - body);
  }

  void stream_lines(const char* in, bool casts, char* out, i64 count) {
    if (casts && cast_.is_quick()) return caster_(in, out, count, true);
    const i64 size = casts ? in_size_ : out_size_, start = 0;
    Carry none{};
    for (i64 done = 0; done < count; done += chunk_) {
      const i64 now = std::min(chunk_, count - done);
      const char* const ready = casts ? cast_to_buffer(in + done * size, now) : in + done * size;
      kernels.stream(ready, out + done * out_size_, {&start, 1, now * out_size_, &none}, {});
    }
  }

  const char* cast_to_buffer(const char* in, i64 count) {
    caster_(in, space_.cast, count);
    return space_.cast;
  }

  void zero(i64 offset, i64 stride, i64 count) {
    if (dst && to_.dense(stride)) return void(std::memset(dst + offset, 0, count * out_size_));
    for (i64 done = 0; dst && done < count; done += chunk_)
      write(space_.zeros, false, offset + done * stride, stride, std::min(chunk_, count - done));
  }

  const Tiling& tiling_;
  const Element &from_ = conversion.from, &to_ = conversion.to;
  const Cast& cast_ = conversion.cast;
  const bool streams_ = conversion.streams() && dst;
  const i64 in_size_ = from_.size(), out_size_ = to_.size();
  const i64 chunk_ = CHUNK / std::max(in_size_, out_size_);  // in elements
  Workspace& space_ = Workspace::mine();
  Caster caster_{cast_, saturate};
};

}  // namespace

void reserve_buffers() { Workspace::mine(); }

bool run_pieces(const Transfer& transfer, const Tiling& tiling, i64 first, i64 count) {
  return Pass(transfer, tiling).run(Cursor(tiling, first), count);
}

}  // namespace devaddr
