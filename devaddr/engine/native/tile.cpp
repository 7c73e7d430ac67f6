#include "tile.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <stdexcept>

namespace devaddr {
i64 tune(const char* n, i64 d) { const char* v = getenv(n); return v ? atoll(v) : d; }
namespace {

const i64 TILE_BYTES = tune("T_TILE", 8 << 10);   // what tiles aim for: two of them, and the lines in flight, share L1
const i64 LONG_RUN = tune("T_LONG", 256);         // in bytes: from here on a run needs no tile
constexpr i64 STRETCH = 64 << 10;     // in bytes
constexpr i64 LINE = 64;

using Extents = std::vector<i64>;

i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }

// Every sum of one multiple of each stride, the first varying fastest.
template <class T> void spread(std::vector<T>& offsets, i64 count, i64 stride) {
  const size_t inner = offsets.size();
  offsets.resize(inner * count);
  for (size_t i = inner; i < offsets.size(); i++) offsets[i] = offsets[i - inner] + stride;
}

class Cutter {
 public:
  Cutter(const Box& box, const Element& src, const Element& dst, bool skips_gaps)
      : dims_(box.dims), pad_(box.pad), src_(src), dst_(dst), skips_gaps_(skips_gaps), by_dst_(dims_.size()) {
    std::iota(by_dst_.begin(), by_dst_.end(), 0);
    by_src_ = by_dst_;
    const auto distance = [&](int d) { return dims_[d].src ? std::abs(dims_[d].src) : INT64_MAX; };
    std::stable_sort(by_src_.begin(), by_src_.end(), [&](int a, int b) { return distance(a) < distance(b); });
  }

  const std::vector<int>& by_src() const { return by_src_; }

  // The leading dims that form one run on a side, and how many elements it spans.
  struct Run {
    size_t dims;
    i64 length;
    bool grows;  // whether a larger tile would make it longer
  };

  Run run(const Extents& extents, bool reading) const {
    const auto& order = reading ? by_src_ : by_dst_;
    const auto stride = [&](size_t i) { return reading ? dims_[order[i]].src : dims_[order[i]].dst; };
    // Reading through a small gap is cheaper than starting a new run.
    const i64 gap = reading && skips_gaps_ && stride(0) == src_.size() ? LINE / src_.size() : 0;
    i64 length = extents[order[0]] + (reading ? 0 : pad_);
    for (size_t i = 1;; i++) {
      if (extents[order[i - 1]] < dims_[order[i - 1]].size) return {i, length, true};
      if (i == order.size() || !stride(0) || stride(i) % stride(0)) return {i, length, false};
      const i64 pitch = stride(i) / stride(0);
      if (pitch < length || pitch > length + gap) return {i, length, false};
      length += (extents[order[i]] - 1) * pitch;
    }
  }

  // Doubles the side whose runs are shorter until the tile is full.
  Extents choose(i64 element) const {
    Extents extents(dims_.size(), 1);
    if (pad_ || by_src_[0] == 0) extents[0] = dims_[0].size;
    for (;;) {
      const Run reads = run(extents, true), writes = run(extents, false);
      const bool reading = reads.grows && (!writes.grows || reads.length * src_.size() * tune("T_RB", 1) < writes.length * dst_.size() * tune("T_WB", 1));
      const auto& order = reading ? by_src_ : by_dst_;
      const auto next = std::find_if(order.begin(), order.end(), [&](int d) { return extents[d] < dims_[d].size; });
      if (next == order.end()) return extents;
      Extents larger = extents;
      larger[*next] = dims_[*next].size <= 3 * extents[*next] ? dims_[*next].size : 2 * extents[*next];
      if (footprint(larger) * element > TILE_BYTES * 3 / 2) return extents;
      extents = larger;
    }
  }

  Tile tile(const Extents& extents, i64 element) const {
    Tile tile{};
    Extents buffered(dims_.size());  // the strides in the first buffer
    const int inner = by_src_[0];
    const Run reads = run(extents, true), writes = run(extents, false);
    tile.reads = {{0}, reads.length, dims_[inner].src};
    tile.read_pitch = reads.length * element;
    if (tile.read_pitch % (4 * LINE) == 0) tile.read_pitch += LINE;  // or the rows would share cache sets
    for (size_t i = 0; i < dims_.size(); i++) {
      const int d = by_src_[i];
      buffered[d] = !i ? element : i < reads.dims ? dims_[d].src / dims_[inner].src * element
                                                  : tile.read_pitch * i64(tile.reads.offsets.size());
      if (i >= reads.dims) spread(tile.reads.offsets, extents[d], dims_[d].src);
    }
    tile.writes = {{0}, writes.length, dims_[0].dst};
    for (size_t d = writes.dims; d < dims_.size(); d++) spread(tile.writes.offsets, extents[d], dims_[d].dst);

    const bool transposes = inner != 0 && element <= 8;
    const i64 zero_rows = inner == 0 ? 0 : pad_;
    tile.rows = {0};
    for (int d = 0; d < int(dims_.size()); d++) {
      if (d == inner && transposes) tile.height = tile.rows.size(), tile.width = extents[d];
      else if (d != inner || inner != 0) spread(tile.rows, extents[d] + (d ? 0 : zero_rows), buffered[d]);
    }
    for (size_t i = 0; zero_rows && i < tile.rows.size(); i += extents[0] + zero_rows)
      std::fill_n(tile.rows.begin() + i + extents[0], zero_rows, ZERO_ROW);
    tile.bytes = inner == 0 ? extents[0] * element : element;
    tile.pad = (pad_ - zero_rows) * element;
    tile.pitch = tile.height > 1 ? tile.rows[1] - tile.rows[0] : 0;
    for (i64 r = 2; r < tile.height; r++)
      if (tile.rows[r] - tile.rows[r - 1] != tile.pitch) tile.pitch = 0;
    if (tile.read_pitch * i64(tile.reads.offsets.size()) > TILE_LIMIT / 2 || footprint(extents) * element > TILE_LIMIT / 2)
      throw std::length_error("a padded run is too long for a tile");
    return tile;
  }

 private:
  // In elements, of the larger buffer.
  i64 footprint(const Extents& extents) const {
    const Run reads = run(extents, true);
    i64 in = reads.length, out = extents[0] + pad_;
    for (size_t i = reads.dims; i < dims_.size(); i++) in *= extents[by_src_[i]];
    for (size_t d = 1; d < dims_.size(); d++) out *= extents[d];
    return std::max(in, out);
  }

  const std::vector<Dim>& dims_;
  const i64 pad_;
  const Element &src_, &dst_;
  const bool skips_gaps_;
  std::vector<int> by_dst_, by_src_;
};

}  // namespace

Tiling::Tiling(Box given, const Element& src, const Element& dst, bool casts, bool zeros) : box(std::move(given)), zeros(zeros) {
  if (box.dims.empty()) box.dims.push_back({1, src.size(), dst.size()});
  const auto& dims = box.dims;
  const i64 widest = std::max(src.size(), dst.size()), traffic = dst.size() + (zeros ? 0 : src.size());
  const Cutter exact(box, src, dst, false);

  if (zeros || dims.size() == 1 || (exact.by_src()[0] == 0 && dims[0].size * widest >= LONG_RUN)) {
    stretch = std::min(dims[0].size, STRETCH / widest);
    grid.push_back({ceil_div(dims[0].size, stretch), stretch * dims[0].src, stretch * dims[0].dst, 1});
    for (size_t d = 1; d < dims.size(); d++) grid.push_back({dims[d].size, dims[d].src, dims[d].dst, 0});
    piece_bytes = stretch * traffic + box.pad * dst.size();
  } else {
    // Permute the narrower type, unless runs are too short to cast one by one. Padding must not be cast.
    const bool long_reads = exact.run(exact.choose(widest), true).length >= CAST_BLOCK;
    casts_first = casts && (box.pad || (dst.size() < src.size() && long_reads));
    element = casts_first ? dst.size() : src.size();
    const Cutter cutter(box, src, dst, !casts_first);  // what lies in gaps must not be cast either
    const Extents extents = cutter.choose(element);
    std::vector<Extents> kinds{extents};
    std::vector<int> order = cutter.by_src();
    if (tune("T_DST", 0)) std::sort(order.begin(), order.end());
    for (int d : order) {
      const i64 rest = dims[d].size % extents[d], known = kinds.size();
      if (extents[d] < dims[d].size)
        grid.push_back({ceil_div(dims[d].size, extents[d]), extents[d] * dims[d].src, extents[d] * dims[d].dst, rest ? int(known) : 0});
      for (i64 i = 0; rest && i < known; i++) kinds.push_back(kinds[i]), kinds.back()[d] = rest;
    }
    for (const Extents& kind : kinds) shapes.push_back(cutter.tile(kind, element));
    piece_bytes = shapes[0].writes.length * shapes[0].writes.offsets.size() * dst.size() +
                  shapes[0].reads.length * shapes[0].reads.offsets.size() * src.size();
  }
  for (const Axis& axis : grid) pieces *= axis.count;
}

}  // namespace devaddr
