#include "tile.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>

namespace devaddr {
namespace {

// A shorter run is not worth a call of its own.
constexpr i64 SHORT_RUN = 4 * LINE;     // the bytes of one that is dense
constexpr i64 SHORT_CACHED_RUN = 2048;  // of one that is written, and not streamed
constexpr i64 SHORT_STRIDED_RUN = 24;   // the elements of one that is not dense

constexpr i64 WORTH_A_SQUARE = 24;  // elements in the registers; fewer are quicker to move one at a time
constexpr i64 LEAD = 6 << 10;       // bytes. From further ahead, runs a power of two apart would evict each other.

Move operator+(Move a, Move b) { return {a.from + b.from, a.to + b.to}; }

std::vector<int> indices(size_t count) {
  std::vector<int> all(count);
  std::iota(all.begin(), all.end(), 0);
  return all;
}

// Every sum of one multiple of each stride, the first varying fastest.
template <class T, class Stride> void spread(std::vector<T>& offsets, i64 count, Stride stride) {
  const size_t inner = offsets.size();
  offsets.resize(inner * count);
  for (size_t i = inner; i < offsets.size(); i++) offsets[i] = offsets[i - inner] + stride;
}

// Segments that cover a run. The last one moves back to fit, and does some work twice.
std::vector<Move> cover(i64 length, i64 segment, Move stride) {
  std::vector<Move> moves((length + segment - 1) / segment);
  for (i64 i = 0; i < i64(moves.size()); i++) {
    const i64 at = std::min(i * segment, length - segment);
    moves[i] = {at * stride.from, at * stride.to};
  }
  return moves;
}

// The segments that copy a run of elements of `size` bytes.
Segments copy_run(i64 length, i64 size, Move stride) {
  if (stride.from != size || stride.to != size) return {cover(length, 1, stride), size};
  const i64 bytes = length * size, segment = std::min(LINE, i64(1) << (63 - __builtin_clzll(bytes)));
  return {cover(bytes, segment, {1, 1}), segment};
}

// Whether segments can do the runs of a side, and do them better than `Element` would.
bool suits_segments(const Element& side, const Runs& runs) {
  return side.dense(runs.stride) || (side.dense(side.size()) && runs.length < SHORT_STRIDED_RUN);
}

// Takes a line from each of a few runs in turn. A core reads memory half again as fast that way.
std::vector<Move> in_turn(const std::vector<Move>& moves, i64 runs, i64 per_line) {
  const i64 each = moves.size() / runs;
  std::vector<Move> mixed;
  mixed.reserve(moves.size() + 1);
  for (i64 first = 0; first < runs; first += STREAMS)
    for (i64 line = 0; line < each; line += per_line)
      for (i64 run = first; run < std::min(first + STREAMS, runs); run++)
        for (i64 i = line; i < std::min(line + per_line, each); i++) mixed.push_back(moves[run * each + i]);
  return mixed;
}

}  // namespace

std::vector<int> source_order(const Box& box) {
  const auto distance = [&](int d) { return box.dims[d].src ? std::abs(box.dims[d].src) : INT64_MAX; };
  std::vector<int> order = indices(box.dims.size());
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return distance(a) < distance(b); });
  return order;
}

Cutter::Cutter(const Box& box, const Conversion& conversion, bool casts_first)
    : by_src(source_order(box)),
      by_dst(indices(box.dims.size())),
      dims_(box.dims),
      rank_(dims_.size()),
      pad_(box.pad),
      src_(conversion.from),
      dst_(conversion.to),
      casts_first_(casts_first),
      fetch_casts_(casts_first && conversion.cast.is_quick() && src_.dense(dims_[by_src[0]].src)),
      store_casts_(!casts_first && conversion.cast.is_quick() && dst_.dense(dims_[0].dst)),
      streams_(conversion.streams()),
      element_(casts_first ? dst_.size() : src_.size()) {}

Cutter::Run Cutter::reads(const Extents& extents) const {
  // Reading through a small gap is cheaper than starting a new run, but what lies there must not be cast.
  const bool bridges = !casts_first_ && dims_[by_src[0]].src == src_.size();
  return run(extents, by_src, &Dim::src, 0, bridges ? LINE / src_.size() : 0);
}

Cutter::Run Cutter::writes(const Extents& extents) const { return run(extents, by_dst, &Dim::dst, pad_, 0); }

Cutter::Run Cutter::run(const Extents& extents, const std::vector<int>& order, i64 Dim::* stride, i64 pad,
                        i64 gap) const {
  const i64 step = dims_[order[0]].*stride;
  Run run{1, extents[order[0]] + pad, 1, false};
  for (;; run.dims++) {
    run.grows = extents[order[run.dims - 1]] < dims_[order[run.dims - 1]].size;
    if (run.grows || run.dims == rank_ || !step) break;
    const int d = order[run.dims];
    const i64 pitch = dims_[d].*stride / step;
    if (dims_[d].*stride % step || pitch < run.length || pitch > run.length + gap) break;
    run.length += (extents[d] - 1) * pitch;
  }
  for (int i = run.dims; i < rank_; i++) run.count *= extents[order[i]];
  return run;
}

i64 Cutter::footprint(const Extents& extents) const {
  const Run reading = reads(extents), writing = writes(extents);
  const i64 in = reading.length * reading.count, out = writing.length * writing.count;
  return std::max(std::max(in, out) * element_, std::max(in * src_.size(), out * dst_.size()) * TILE_LIMIT / BUFFER);
}

Tile Cutter::cut(const Extents& extents) const {
  const int inner = by_src[0];
  const Run reading = reads(extents), writing = writes(extents);
  Tile tile{};

  // The strides of the tile in a buffer: as it is read, and as it is written.
  Extents read(rank_), written(rank_, element_);
  tile.reads = {{0}, reading.length, dims_[inner].src};
  for (int i = 0; i < rank_; i++) {
    const int d = by_src[i];
    if (i < reading.dims) read[d] = i ? dims_[d].src / dims_[inner].src * element_ : element_;
    else read[d] = tile.reads.elements() * element_, spread(tile.reads.offsets, extents[d], dims_[d].src);
  }
  tile.writes = {{0}, writing.length, dims_[0].dst};
  for (int d = 1; d < rank_; d++) written[d] = written[d - 1] * (extents[d - 1] + (d == 1 ? pad_ : 0));
  for (int d = writing.dims; d < rank_; d++) spread(tile.writes.offsets, extents[d], dims_[d].dst);

  Extents held = read;
  tile.transposition = transposition(extents, held);
  if (tile.transposition && (tile.in_place = in_place(extents)).width != tile.transposition.width) tile.in_place = {};
  if (const Transposition& t = tile.in_place)
    tile.reach = *std::max_element(t.rows.begin(), t.rows.end()) + t.width * t.element + VECTOR;

  const bool lacks_padding = pad_ && !tile.transposition;
  int placed = 0;  // the leading dims that lie as they will be written
  i64 length = 1;
  while (placed < (lacks_padding ? 1 : rank_) && (held[placed] == written[placed] || extents[placed] == 1))
    length *= extents[placed] + (placed || lacks_padding ? 0 : pad_), placed++;
  if (placed < rank_ || lacks_padding) {
    tile.regroup = copy_run(length, element_, {element_, element_});
    for (int d = placed; d < rank_; d++) spread(tile.regroup.list, extents[d], Move{held[d], written[d]});
  }

  if (suits_segments(src_, tile.reads)) {
    tile.fetch_regroups =
        tile.regroup && !tile.transposition && (!casts_first_ || (fetch_casts_ && inner == 0 && extents[0] >= SEGMENT));
    const Run innermost{1, extents[inner], reading.count, false};
    tile.fetch = tile.fetch_regroups ? fetch(extents, innermost, written[inner], written)
                                     : fetch(extents, reading, element_, read);
    tile.lead = std::min(LEAD / tile.fetch.bytes, tile.fetch.size()) & -2;
  }
  const bool long_runs =
      dst_.dense(dims_[0].dst) && writing.length * dst_.size() >= (streams_ ? SHORT_RUN : SHORT_CACHED_RUN);
  if (suits_segments(dst_, tile.writes) && !long_runs) tile.store = store(extents, writing, written);
  return tile;
}

// `from` has the strides in the buffer, before any cast.
Segments Cutter::store(const Extents& extents, Run run, const Extents& from) const {
  const bool casts = store_casts_ && run.length >= SEGMENT;
  const Move step{casts ? element_ : dst_.size(), dims_[0].dst};
  Segments all = casts ? Segments{cover(run.length, SEGMENT, step), SEGMENT * element_, true}
                       : copy_run(run.length, dst_.size(), step);
  for (int d = run.dims; d < rank_; d++)
    spread(all.list, extents[d], Move{from[d] / element_ * step.from, dims_[d].dst});
  if (casts && all.size() % 2) all.list.push_back(all.list.back());
  return all;
}

// In the buffer, the elements of a run lie `stride` apart, and the other dims as `to` says. Both hold
// once the values are cast, which a fetch may leave for later.
Segments Cutter::fetch(const Extents& extents, Run run, i64 stride, const Extents& to) const {
  const bool casts = fetch_casts_ && run.length >= SEGMENT;
  const auto placed = [&](i64 bytes) { return casts ? bytes : bytes / element_ * src_.size(); };
  const Move step{dims_[by_src[0]].src, placed(stride)};
  Segments all = casts ? Segments{cover(run.length, SEGMENT, step), SEGMENT * src_.size(), true}
                       : copy_run(run.length, src_.size(), step);
  for (int i = run.dims; i < rank_; i++)
    spread(all.list, extents[by_src[i]], Move{dims_[by_src[i]].src, placed(to[by_src[i]])});
  all.list = in_turn(all.list, run.count, std::max<i64>(LINE / all.bytes, 1));
  if (casts && all.size() % 2) all.list.push_back(all.list.back());
  return all;
}

// The columns are the source's innermost dims, and the rows those that come before them in the
// destination. `strides` change from where the tile lies before to where it lies after.
Transposition Cutter::transposition(const Extents& extents, Extents& strides) const {
  // A run of a few bytes that both sides share moves as one element.
  const bool shares_run = by_src[0] == 0;
  const int first = shares_run ? 1 : 0;  // of the dims that are left
  const i64 element = shares_run ? extents[0] * element_ : element_;
  if (first == rank_ || (shares_run && pad_) || element > 8 || element & (element - 1)) return {};
  const int inner = by_src[first];
  if (inner == first || strides[inner] != element) return {};

  std::vector<int> columns{inner};
  i64 width = extents[inner], height = 1;
  const bool narrow = width * element < VECTOR / 2;  // then more columns are worth a `regroup` afterwards
  for (int i = first + 1; i < rank_; i++) {
    const int d = by_src[i], last = columns.back();
    if (extents[d] == 1) continue;
    if (d < inner || strides[d] != width * element) break;
    const bool follows = d > last && std::all_of(&extents[last + 1], &extents[d], [](i64 n) { return n == 1; });
    if (!follows && !narrow) break;
    columns.push_back(d), width *= extents[d];
  }
  const auto size = [&](int d) { return extents[d] + (d ? 0 : pad_); };
  for (int d = first; d < inner; d++) height *= size(d);
  if (height * element < VECTOR && width * std::min(height, VECTOR / 2 / element) < WORTH_A_SQUARE) return {};

  Transposition result{{0}, height, width, element, 0};
  auto& rows = result.rows;
  i64 next = element;
  const auto place = [&](int d) { strides[d] = next, next *= size(d); };
  for (int d = first; d < inner; d++) spread(rows, size(d), strides[d]), place(d);
  for (int d : columns) place(d);
  for (int d = inner; d < rank_; d++)
    if (!std::count(columns.begin(), columns.end(), d)) spread(rows, size(d), strides[d]), place(d);

  for (size_t i = 0; pad_ && i < rows.size(); i += size(0)) std::fill_n(rows.begin() + i + extents[0], pad_, ZERO_ROW);
  if (height > 1 && !pad_) result.pitch = rows[1] - rows[0];
  for (i64 r = 2; r < height; r++)
    if (rows[r] - rows[r - 1] != result.pitch) result.pitch = 0;
  return result;
}

Transposition Cutter::in_place(const Extents& extents) const {
  if (casts_first_ || pad_ || !src_.dense(dims_[by_src[0]].src)) return {};
  Extents strides;
  for (int d = 0; d < rank_; d++) {
    const bool too_far = std::abs(dims_[d].src) > (1 << 26) / extents[d];  // for the table of rows
    const bool share_sets = extents[d] > 8 && dims_[d].src % (16 * LINE) == 0;
    if (extents[d] > 1 && (too_far || share_sets)) return {};
    strides.push_back(dims_[d].src);
  }
  return transposition(extents, strides);
}

}  // namespace devaddr
