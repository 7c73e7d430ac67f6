// What to do with one tile: a part of a box that fits the first-level cache.
//
// It is fetched as runs of the source into a buffer, put in the destination's order there, and written
// out as runs. So memory only ever sees whole cache lines, in a few sequences.
#pragma once

#include <vector>

#include "caster.h"

namespace devaddr {

// As in box.py: the destination's innermost dim comes first.
struct Dim {
  i64 size, src, dst;
};
struct Box {
  i64 src, dst;
  std::vector<Dim> dims;
  i64 pad;  // zeros to write after each run along the first dim, which is then there even if its size is 1
};

// What all the boxes of a program share.
struct Conversion {
  Element from, to;
  Cast cast;
  i64 bytes, cache;  // read plus written; and how many of those the caches can be counted on to hold

  bool prefetches() const { return bytes > cache / 12; }  // more than a core's own cache holds
  bool streams() const { return bytes > cache; }          // the result would not stay in cache
  bool uncached() const { return bytes > 2 * cache; }     // the source cannot be there
};

// In bytes: the most that a tile takes while it is permuted, and while it is cast.
constexpr i64 TILE_LIMIT = 64 << 10, BUFFER = 4 * TILE_LIMIT;
constexpr i64 ZERO_ROW = -TILE_LIMIT;  // where zeros lie, from the first buffer
constexpr i64 STREAMS = 8;             // the runs that a core reads best side by side

// Lines of one length and stride.
struct Runs {
  std::vector<i64> offsets;
  i64 length, stride;

  i64 elements() const { return length * offsets.size(); }
};

// As in `Moves`.
struct Segments {
  std::vector<Move> list;
  i64 bytes = 0;       // that each reads
  bool casts = false;  // each is a `SEGMENT` of values, for a quick cast

  explicit operator bool() const { return !list.empty(); }
  i64 size() const { return list.size(); }
  Moves moves() const { return {list.data(), size(), nullptr, 0}; }
};

// As in `Matrices`.
struct Transposition {
  std::vector<std::int32_t> rows;
  i64 height, width, element, pitch;

  explicit operator bool() const { return !rows.empty(); }
  Matrices matrices() const { return {rows.data(), i64(rows.size()) / height, height, width, element, pitch}; }
};

// The steps in their order. A tile has only those that it needs.
struct Tile {
  Runs reads;
  Segments fetch;       // does the `reads` faster
  bool fetch_regroups;  // and what `regroup` would do as well
  i64 lead;             // how many segments it prefetches ahead
  Transposition transposition;
  Transposition in_place;  // the same from the source itself, which spares the fetch
  i64 reach;               // how far into the source that reads
  Segments regroup;        // into the destination's order, around the padding
  Segments store;          // does the `writes` faster, unless they are long or streamed
  Runs writes;
};

using Extents = std::vector<i64>;  // a number for each dim of a box

// The dims of a box, from the source's innermost on.
std::vector<int> source_order(const Box& box);

// Cuts tiles of any extents from one box.
class Cutter {
 public:
  // If it `casts_first`, it does so before the permutation rather than after.
  Cutter(const Box& box, const Conversion& conversion, bool casts_first);

  // The leading dims that form one run on a side.
  struct Run {
    int dims;
    i64 length;  // the elements that it spans
    i64 count;   // of such runs in the tile
    bool grows;  // whether a larger tile would make it longer
  };
  Run reads(const Extents& extents) const;
  Run writes(const Extents& extents) const;
  i64 footprint(const Extents& extents) const;  // to compare with `TILE_LIMIT`
  Tile cut(const Extents& extents) const;

  const std::vector<int> by_src, by_dst;

 private:
  Run run(const Extents& extents, const std::vector<int>& order, i64 Dim::* stride, i64 pad, i64 gap) const;
  Segments fetch(const Extents& extents, Run run, i64 stride, const Extents& to) const;
  Segments store(const Extents& extents, Run run, const Extents& from) const;
  Transposition transposition(const Extents& extents, Extents& strides) const;
  Transposition in_place(const Extents& extents) const;

  const std::vector<Dim>& dims_;
  const int rank_;
  const i64 pad_;
  const Element &src_, &dst_;
  const bool casts_first_, fetch_casts_, store_casts_, streams_;
  const i64 element_;  // the size of what is permuted
};

}  // namespace devaddr
