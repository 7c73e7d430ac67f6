#include "tile.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <stdexcept>

namespace devaddr {
namespace {

// All in bytes.
constexpr i64 SMALL_TILE = 16 << 10;  // stays in the first-level cache
constexpr i64 LARGE_TILE = 64 << 10;  // is worth the second level, if it takes that to get a GOOD_RUN
constexpr i64 GOOD_RUN = 1024;
constexpr i64 LONG_RUN = 2048;  // a run that both sides share needs no tile from here on
constexpr i64 STRETCH = 64 << 10;
constexpr i64 STRIP = 4096;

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
  Cutter(const Box& box, const Element& src, const Element& dst, bool casts_first)
      : dims_(box.dims),
        pad_(box.pad),
        src_(src),
        dst_(dst),
        casts_first_(casts_first),
        element_(casts_first ? dst.size() : src.size()),
        by_dst_(dims_.size()) {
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
    // Reading through a small gap is cheaper than starting a new run, but what lies there must not be cast.
    const i64 gap = reading && !casts_first_ && stride(0) == src_.size() ? LINE / src_.size() : 0;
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
  Extents choose() const {
    Extents extents(dims_.size(), 1);
    if (pad_ || by_src_[0] == 0) extents[0] = dims_[0].size;
    for (;;) {
      const Run reads = run(extents, true), writes = run(extents, false);
      const i64 read = reads.grows ? reads.length * src_.size() : INT64_MAX;
      const i64 written = writes.grows ? writes.length * dst_.size() : INT64_MAX;
      const auto& order = read < written ? by_src_ : by_dst_;
      const auto next = std::find_if(order.begin(), order.end(), [&](int d) { return extents[d] < dims_[d].size; });
      if (next == order.end()) return extents;
      Extents larger = extents;
      larger[*next] = dims_[*next].size <= 3 * extents[*next] ? dims_[*next].size : 2 * extents[*next];
      if (footprint(larger) > (std::min(read, written) < GOOD_RUN ? LARGE_TILE : SMALL_TILE)) return extents;
      extents = larger;
    }
  }

  Tile tile(const Extents& extents) const {
    if (footprint(extents) > LARGE_TILE) throw std::length_error("a padded run is too long for a tile");
    Tile tile{};
    const int inner = by_src_[0];
    const Run reads = run(extents, true), writes = run(extents, false);
    tile.reads = {{0}, reads.length, dims_[inner].src};
    tile.read_pitch = reads.length * element_;
    if (reads.length >= SHORT_RUN && tile.read_pitch % (4 * LINE) == 0)
      tile.read_pitch += LINE;  // to spread over the sets
    Extents buffered(dims_.size());
    for (size_t i = 0; i < dims_.size(); i++) {
      const int d = by_src_[i];
      if (i < reads.dims) buffered[d] = i ? dims_[d].src / dims_[inner].src * element_ : element_;
      else
        buffered[d] = tile.read_pitch * tile.reads.offsets.size(), spread(tile.reads.offsets, extents[d], dims_[d].src);
    }
    tile.writes = {{0}, writes.length, dims_[0].dst};
    for (size_t d = writes.dims; d < dims_.size(); d++) spread(tile.writes.offsets, extents[d], dims_[d].dst);

    const i64 height = std::accumulate(extents.begin() + 1, extents.begin() + std::max(inner, 1), extents[0] + pad_,
                                       std::multiplies<i64>());
    // A matrix that fills so little of the registers is quicker to move one element at a time.
    const bool tiny = height * element_ < VECTOR && extents[inner] * std::min(height, VECTOR / 2 / element_) < 24;
    if (inner != 0 && element_ <= 8 && !tiny) {
      tile.width = extents[inner], tile.height = height;
      tile.strip = ceil_div(STRIP, tile.height * VECTOR) * VECTOR / element_;
    } else {
      tile.bytes = inner == 0 ? extents[0] * element_ : element_;
      tile.pad = inner == 0 ? pad_ * element_ : 0;
      tile.strip = ceil_div(STRIP, tile.bytes + tile.pad);
    }
    tile.buffered = rows(tile, extents, buffered);
    if (permutes_in_place(extents)) {
      Extents strides;
      for (const Dim& dim : dims_) strides.push_back(dim.src);
      tile.in_place = rows(tile, extents, strides);
      const auto& offsets = tile.in_place.offsets;
      tile.reach = *std::max_element(offsets.begin(), offsets.end()) + extents[inner] * element_ + VECTOR;
    }
    return tile;
  }

 private:
  // In bytes, of the larger buffer.
  i64 footprint(const Extents& extents) const {
    const Run reads = run(extents, true);
    i64 in = reads.length, out = extents[0] + pad_;
    for (size_t i = reads.dims; i < dims_.size(); i++) in *= extents[by_src_[i]];
    for (size_t d = 1; d < dims_.size(); d++) out *= extents[d];
    return std::max(in, out) * element_;
  }

  Rows rows(const Tile& tile, const Extents& extents, const Extents& strides) const {
    const int inner = by_src_[0];
    const i64 zero_rows = inner == 0 ? 0 : pad_;
    Rows rows{{0}, 0};
    auto& offsets = rows.offsets;
    for (int d = 0; d < int(dims_.size()); d++)
      if (d != inner || (inner != 0 && !tile.width)) spread(offsets, extents[d] + (d ? 0 : zero_rows), strides[d]);
    for (size_t i = 0; zero_rows && i < offsets.size(); i += extents[0] + zero_rows)
      std::fill_n(offsets.begin() + i + extents[0], zero_rows, ZERO_ROW);
    if (tile.height > 1 && !zero_rows) rows.pitch = offsets[1] - offsets[0];
    for (i64 r = 2; r < tile.height; r++)
      if (offsets[r] - offsets[r - 1] != rows.pitch) rows.pitch = 0;
    return rows;
  }

  bool permutes_in_place(const Extents& extents) const {
    if (casts_first_ || (pad_ && by_src_[0] != 0) || !src_.dense(dims_[by_src_[0]].src)) return false;
    for (size_t d = 0; d < dims_.size(); d++) {
      const bool too_far = std::abs(dims_[d].src) > (1 << 26) / extents[d];  // for the table of rows
      const bool share_sets = extents[d] > 8 && dims_[d].src % (16 * LINE) == 0;
      if (extents[d] > 1 && (too_far || share_sets)) return false;
    }
    return true;
  }

  const std::vector<Dim>& dims_;
  const i64 pad_;
  const Element &src_, &dst_;
  const bool casts_first_;
  const i64 element_;
  std::vector<int> by_dst_, by_src_;
};

}  // namespace

Tiling::Tiling(Box given, const Element& src, const Element& dst, bool casts, bool zeros)
    : box(std::move(given)), zeros(zeros) {
  if (box.dims.empty()) box.dims.push_back({1, src.size(), dst.size()});
  const auto& dims = box.dims;
  const i64 widest = std::max(src.size(), dst.size());
  const Cutter early(box, src, dst, true), late(box, src, dst, false);

  if (zeros || dims.size() == 1 || (late.by_src()[0] == 0 && dims[0].size * widest >= LONG_RUN)) {
    stretch = std::min(dims[0].size, STRETCH / widest);
    grid.push_back({ceil_div(dims[0].size, stretch), stretch * dims[0].src, stretch * dims[0].dst, 1});
    for (size_t d = 1; d < dims.size(); d++) grid.push_back({dims[d].size, dims[d].src, dims[d].dst, 0});
    piece_bytes = stretch * (dst.size() + (zeros ? 0 : src.size())) + box.pad * dst.size();
  } else {
    // Permute the narrower type, unless that makes the reads short. Padding must not be cast.
    casts_first =
        casts && (box.pad || (dst.size() < src.size() && early.run(early.choose(), true).length >= SHORT_RUN));
    element = casts_first ? dst.size() : src.size();
    const Cutter& cutter = casts_first ? early : late;
    const Extents extents = cutter.choose();
    std::vector<Extents> kinds{extents};
    src_end = box.src + src.size();
    for (int d : cutter.by_src()) {
      const i64 rest = dims[d].size % extents[d], known = kinds.size();
      if (extents[d] < dims[d].size)
        grid.push_back({ceil_div(dims[d].size, extents[d]), extents[d] * dims[d].src, extents[d] * dims[d].dst,
                        rest ? int(known) : 0});
      for (i64 i = 0; rest && i < known; i++) kinds.push_back(kinds[i]), kinds.back()[d] = rest;
      src_end += std::max<i64>((dims[d].size - 1) * dims[d].src, 0);
    }
    for (const Extents& kind : kinds) shapes.push_back(cutter.tile(kind));
    piece_bytes = shapes[0].writes.elements() * dst.size() + shapes[0].reads.elements() * src.size();
  }
  for (const Axis& axis : grid) pieces *= axis.count;
}

}  // namespace devaddr
