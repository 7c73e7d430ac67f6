#include "tiling.h"

#include <algorithm>
#include <cstdlib>
#include <stdexcept>

namespace devaddr {
namespace {

// All in bytes. Small tiles keep reads, arithmetic and writes going on together.
constexpr i64 MOVED_TILE = 2 << 10, TRANSPOSED_TILE = 8 << 10;
constexpr i64 LARGE_TILE = 16 << 10;  // if it takes that to get good runs
constexpr i64 GOOD_READ = 256, GOOD_WRITE = 512;
constexpr i64 LONG_RUN = 2048;  // a run that both sides share needs no tile from here on
constexpr i64 LONGEST_STRETCH = 64 << 10;

constexpr i64 PARTS = 4;          // of a box that would be read as one run
constexpr i64 MOST_MOVES = 2048;  // of a tile: the lists take room in the cache too

Extents sizes(const Box& box) {
  Extents all;
  for (const Dim& dim : box.dims) all.push_back(dim.size);
  return all;
}

Tiling stretches(const Box& box, const Conversion& conversion) {
  Tiling tiling;
  tiling.box = box;
  if (box.dims.empty()) tiling.box.dims.push_back({1, conversion.from.size(), conversion.to.size()});
  const auto& dims = tiling.box.dims;
  const i64 count = std::min(dims[0].size, LONGEST_STRETCH / std::max(conversion.from.size(), conversion.to.size()));
  tiling.stretch = count;
  tiling.grid.push_back({ceil_div(dims[0].size, count), count * dims[0].src, count * dims[0].dst, 1});
  for (size_t d = 1; d < dims.size(); d++) tiling.grid.push_back({dims[d].size, dims[d].src, dims[d].dst, 0});
  return tiling;
}

// Doubles `extents`, on the side that needs longer runs the most, until the tile is full.
Extents grow(Extents extents, const Cutter& cutter, const Box& box, const Conversion& conversion, i64 limit) {
  const auto& dims = box.dims;
  const i64 from = conversion.from.size(), to = conversion.to.size();
  for (;;) {
    const Cutter::Run reads = cutter.reads(extents), writes = cutter.writes(extents);
    const i64 read = reads.grows ? reads.length * from : BUFFER, written = writes.grows ? writes.length * to : BUFFER;
    const bool poor = read < GOOD_READ || written < GOOD_WRITE;
    const bool lengthens_reads =
        poor ? read * GOOD_WRITE < written * GOOD_READ : reads.grows && (reads.count >= STREAMS || read < written);
    const auto& order = lengthens_reads ? cutter.by_src : cutter.by_dst;
    const auto next = std::find_if(order.begin(), order.end(), [&](int d) { return extents[d] < dims[d].size; });
    if (next == order.end()) return extents;
    Extents larger = extents;
    larger[*next] = dims[*next].size <= 3 * extents[*next] ? dims[*next].size : 2 * extents[*next];
    const i64 room = poor ? LARGE_TILE : cutter.by_src[0] == 0 ? MOVED_TILE : TRANSPOSED_TILE;
    if (cutter.footprint(larger) > std::min(room, limit)) return extents;
    extents = larger;
  }
}

// Each tile spans at least `least`.
Tiling tiles(const Box& box, const Conversion& conversion, Extents least) {
  const auto& dims = box.dims;
  Tiling tiling;
  tiling.box = box;
  tiling.src_end = box.src + conversion.from.size();
  for (const Dim& dim : dims) tiling.src_end += std::max<i64>((dim.size - 1) * dim.src, 0);

  // The narrower type is transposed, unless that makes the reads short. Padding must not be cast.
  const Cutter early(box, conversion, true), late(box, conversion, false);
  const bool gains = conversion.to.size() <= conversion.from.size() || early.by_src[0] == 0;
  tiling.casts_first = conversion.cast && (box.pad || (gains && early.reads(sizes(box)).length >= SEGMENT));
  const Cutter& cutter = tiling.casts_first ? early : late;

  if (box.pad) least[0] = dims[0].size;
  if (cutter.footprint(least) > TILE_LIMIT) throw std::length_error("a padded run is too long for a tile");
  Extents extents = grow(least, cutter, box, conversion, TILE_LIMIT);
  Tile whole = cutter.cut(extents);
  if (const i64 moves = std::max({whole.fetch.size(), whole.regroup.size(), whole.store.size()}); moves > MOST_MOVES) {
    extents = grow(least, cutter, box, conversion, cutter.footprint(extents) * MOST_MOVES / moves);
    whole = cutter.cut(extents);
  }
  tiling.shapes.push_back(std::move(whole));

  // Tiles follow the source, in bands if too many written runs would be waiting for their next part.
  std::vector<int> order = cutter.by_src;
  int banded = -1;
  if (const Cutter::Run writes = cutter.writes(extents); writes.grows) {
    const auto onward = std::find(order.begin(), order.end(), writes.dims - 1);
    for (auto d = order.begin(); d != onward; d++) {
      const i64 count = ceil_div(dims[*d].size, extents[*d]);
      const i64 room = MOST_CARRIES / (tiling.period * writes.count);
      if (count <= room) {
        tiling.period *= count;
        continue;
      }
      if (room > 1) banded = *d++, tiling.period *= tiling.band = ceil_div(count, ceil_div(count, room));
      std::rotate(d, onward, onward + 1);
      break;
    }
  }
  std::vector<Extents> kinds{extents};
  for (int d : order) {
    if (extents[d] == dims[d].size) continue;
    const i64 rest = dims[d].size % extents[d];
    const int ragged = rest ? kinds.size() : 0;
    tiling.grid.push_back(
        {ceil_div(dims[d].size, extents[d]), extents[d] * dims[d].src, extents[d] * dims[d].dst, ragged});
    if (d == banded) tiling.banded = tiling.grid.size() - 1;
    for (int i = 0; i < ragged; i++) {
      kinds.push_back(kinds[i]), kinds.back()[d] = rest;
      tiling.shapes.push_back(cutter.cut(kinds.back()));
    }
  }
  return tiling;
}

Tiling stretches_or_tiles(const Box& box, const Conversion& conversion) {
  const i64 widest = std::max(conversion.from.size(), conversion.to.size());
  if (box.dims.size() <= 1) return stretches(box, conversion);
  const Dim& run = box.dims[0];
  if (!run.src && run.size * widest >= GOOD_READ) return stretches(box, conversion);  // one value, repeated
  Extents least(box.dims.size(), 1);
  if (source_order(box)[0] == 0) least[0] = run.size;
  const bool only_moves =
      !conversion.cast && !box.pad && conversion.from.dense(run.src) && conversion.to.dense(run.dst);
  const i64 long_run = only_moves && !conversion.streams() ? GOOD_READ : LONG_RUN;
  return least[0] * widest >= long_run ? stretches(box, conversion) : tiles(box, conversion, least);
}

// A source whose short innermost dim runs backwards, as the channels of BGR do, is dense if the destination
// runs backwards instead. That costs nothing where the destination's runs are long without that dim.
Box read_forwards(Box box, const Conversion& conversion) {
  if (box.dims.empty()) return box;
  Dim& inner = box.dims[source_order(box)[0]];
  if (&inner == &box.dims[0] || inner.src >= 0 || inner.dst < LONG_RUN ||
      inner.size * conversion.from.size() > GOOD_READ)
    return box;
  box.src += (inner.size - 1) * inner.src, box.dst += (inner.size - 1) * inner.dst;
  inner.src = -inner.src, inner.dst = -inner.dst;
  return box;
}

// AMD's processors with AVX-512. Zen 4 reads one dense run faster than several; Xeons and Zen 3 do the opposite.
bool prefers_one_run() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512f");
#else
  return false;
#endif
}

// Whether the time would go into reading one sequence of lines from memory. Only tiles prefetch a source
// that is not dense.
bool starves(const Tiling& tiling, const Conversion& conversion) {
  const i64 from = conversion.from.size(), to = conversion.to.size();
  const bool splits_help = conversion.uncached() && !prefers_one_run();
  if (const i64 stride = tiling.box.dims[0].src; tiling.shapes.empty())
    return conversion.from.dense(stride) ? splits_help && from >= to : stride && conversion.streams();
  const Runs &reads = tiling.shapes[0].reads, &writes = tiling.shapes[0].writes;
  return splits_help && reads.offsets.size() == 1 &&
         reads.length * std::abs(reads.stride) >= 2 * writes.elements() * to;
}

}  // namespace

i64 Tiling::pieces() const {
  i64 count = 1;
  for (const Axis& axis : grid) count *= axis.count;
  return count;
}

void Cursor::seek(i64 piece) {
  piece_ = piece, src = tiling_.box.src, dst = tiling_.box.dst, shape = 0;
  for (size_t a = 0; a < grid_.size(); piece /= grid_[a++].count) {
    if (a != tiling_.banded) {
      index_[a] = piece % grid_[a].count;
      continue;
    }
    const i64 count = grid_[a].count, next = grid_[a + 1].count, within = piece % (count * next);
    band_.first = within / (tiling_.band * next) * tiling_.band,
    band_.end = std::min(band_.first + tiling_.band, count);
    const i64 in_band = within - band_.first * next, length = band_.end - band_.first;
    index_[a] = band_.first + in_band % length, index_[a + 1] = in_band / length;
    piece /= count, a++;
  }
  for (size_t a = 0; a < grid_.size(); a++) {
    src += index_[a] * grid_[a].src, dst += index_[a] * grid_[a].dst;
    if (index_[a] == grid_[a].count - 1) shape += grid_[a].ragged;
  }
}

Tiling tile_zeros(const Box& box, const Conversion& conversion) {
  Tiling tiling = stretches(box, conversion);
  tiling.zeros = true;
  return tiling;
}

std::vector<Tiling> tile_copy(const Box& given, const Conversion& conversion) {
  const Box box = read_forwards(given, conversion);
  Tiling plain = stretches_or_tiles(box, conversion);
  if (box.dims.empty() || !starves(plain, conversion)) return {std::move(plain)};

  // The source's outermost dim is split, and each tile takes from all the parts.
  const int outer = source_order(box).back();
  const Dim dim = box.dims[outer];
  i64 part = dim.size / PARTS;
  // An odd number of lines apart, long parts are aligned alike and do not share cache sets.
  if (part > LINE * LINE) part = ((part / LINE - 1) | 1) * LINE;
  if (!part || (outer == 0 && box.pad)) return {std::move(plain)};
  Box most = box, rest = box;
  most.dims[outer].size = part;
  most.dims.insert(most.dims.begin() + outer + 1, {PARTS, part * dim.src, part * dim.dst});
  rest.dims[outer].size -= PARTS * part, rest.src += PARTS * part * dim.src, rest.dst += PARTS * part * dim.dst;
  Extents least(most.dims.size(), 1);
  least[outer + 1] = PARTS;
  std::vector<Tiling> all{tiles(most, conversion, least)};
  if (rest.dims[outer].size) all.push_back(stretches_or_tiles(rest, conversion));
  return all;
}

}  // namespace devaddr
