#include "tiles.h"

#include <cmath>
#include <numeric>
#include <set>

namespace devaddr::cuda {
namespace {

constexpr double PART_COST = 64;  // in sectors: a guess at what a block spends on setting out, once a tile and a part

// That of the destination, then any of the source.
std::vector<Face> faces_of(const Piece& piece) {
  const size_t rank = piece.dims.size();
  Index src(rank), dst(rank), pads(rank);
  for (size_t d = 0; d < rank; d++)  // rows are read forwards, however they are converted
    src[d] = std::abs(piece.dims[d].src), dst[d] = piece.dims[d].dst, pads[d] = piece.dims[d].pad;
  std::vector<Face> faces;
  faces.reserve(2);
  faces.emplace_back(piece.dst, std::move(dst), std::move(pads), piece.cell, 0);
  // A gap shorter than a vector is read anyway.
  if (const auto& unit = piece.src)
    faces.emplace_back(*unit, std::move(src), Index(rank), unit->word, unit->vector() - 1);
  return faces;
}

// Finds full tiles with each length of the destination's rows, and the source's as long as that allows.
class Shapes {
 public:
  Shapes(const Piece& piece, const std::vector<Face>& faces)
      : piece_(piece), faces_(faces), extents_(piece.dims.size()) {}

  std::set<Index> all() {
    const Index least = piece_.least();
    if (!fits(least)) return {};
    i64 full = std::numeric_limits<i64>::max();
    for (const Face& face : faces_) full = std::min(full, SLOTS * face.unit.vector() / face.unit.word);
    std::set<Index> shapes;
    Index seed;
    std::optional<Index> before;
    for (int halves = 0; halves < 2 * bit_length(full) && before != least; halves++) {
      grow(seed = least, faces_[0], full / std::exp2(halves / 2.0));
      if (seed == before) continue;
      before = seed;
      grow(seed, faces_.back(), full), grow(seed, faces_[0], full);
      shapes.insert(seed);
    }
    return shapes;
  }

 private:
  bool fits(const Index& shape) const {
    return shape.size() - std::count(shape.begin(), shape.end(), 1) <= TILE_RANK &&
           std::all_of(faces_.begin(), faces_.end(), [&](const Face& face) { return face.holds(face.image(shape)); });
  }

  // For each number of tiles, the least extent that keeps them aligned, so that the last repeats little.
  const Index& extents(i64 dim) {
    Index& found = extents_[dim];
    if (!found.empty()) return found;
    const i64 size = piece_.dims[dim].size;
    i64 unit = 1, tiles = 0;
    for (const Face& face : faces_)
      unit = std::max(unit, face.unit.sector() / std::gcd(face.unit.sector(), face.strides[dim]));
    // Those with at most four significant bits.
    for (i64 n = 1; n < std::min<i64>(size, 1 << 16); n += i64(1) << std::max(bit_length(n) - 4, 0))
      if ((n < unit || !(n & (unit - 1))) && std::exchange(tiles, ceil_div(size, n)) != tiles) found.push_back(n);
    found.push_back(size);
    return found;
  }

  // Along the dims of `face` in order, while it fits and holds at most `volume` elements.
  void grow(Index& shape, const Face& face, double volume) {
    for (const i64 dim : face.order) {
      const i64 own = shape[dim];
      const double most = volume * own / std::accumulate(shape.begin(), shape.end(), i64(1), std::multiplies());
      const Index& choices = extents(dim);
      const auto first = std::upper_bound(choices.begin(), choices.end(), own);
      auto last = std::upper_bound(first, choices.end(), most);
      const auto is_usable = [&](i64 extent) { return shape[dim] = extent, fits(shape); };
      if (first != last && !is_usable(last[-1])) last = std::partition_point(first, last, is_usable);
      shape[dim] = first == last ? own : last[-1];
      if (shape[dim] < piece_.dims[dim].size) break;
    }
  }

  const Piece& piece_;
  const std::vector<Face>& faces_;
  std::vector<Index> extents_;
};

Axis cut(const Dim& dim, i64 extent, i64 step) {
  const i64 moves = ceil_div(dim.size - extent, step);
  return {moves + 1, step, moves * step + extent - dim.size, dim.src, dim.dst};
}

// What divides the length and the start of every row.
i64 alignment(const Image& image, const std::vector<Axis>& grid, i64 Axis::* side) {
  i64 bits = image.run;
  for (const Image::Rows& rows : image.rows) bits |= rows.stride;
  for (const Axis& axis : grid) bits |= axis.step * axis.*side;
  return bits & -bits;
}

// Tries a shape without a halo; and with one, if the destination's rows are not aligned and the first axis cuts them.
void consider(const Piece& piece, const std::vector<Face>& faces, const Index& shape, Choice& best) {
  const Image images[] = {faces[0].image(shape), faces.back().image(shape)}, &writing = images[0];
  const Unit dst = piece.dst;
  const double ends = 2 + std::min(writing.run, 2 * dst.sector()) / 8.0 / dst.word;  // two sectors written in part
  std::vector<Axis> grid;
  size_t first = 0;
  for (size_t d = 0; d < shape.size(); d++) {
    if (shape[d] == piece.dims[d].size) continue;
    if (grid.empty()) first = d;
    grid.push_back(cut(piece.dims[d], shape[d], shape[d]));
  }

  // `ragged` is the share of rows whose ends go word by word.
  const auto offer = [&](double ragged, bool halo) {
    double cost = PART_COST * (1 + piece.parts) + ragged * writing.height * ends;
    for (size_t f = 0; f < faces.size(); f++) {
      const i64 sector = faces[f].unit.sector(), aligned = alignment(images[f], grid, f ? &Axis::src : &Axis::dst);
      const double touched = 1 + double(images[f].run - std::min(sector, aligned)) / sector;
      cost += images[f].height * (touched + 1);  // so that long rows are preferred
    }
    i64 tiles = 1;
    for (const Axis& axis : grid) tiles *= axis.tiles;
    if (cost * tiles < best.cost) best = {cost * tiles, shape, grid, halo};
  };
  const bool ragged = alignment(writing, grid, &Axis::dst) < dst.vector();
  offer(ragged, false);
  if (!ragged || grid.empty()) return;
  const i64 extent = shape[first], halo = ceil_div(dst.sector(), grid[0].dst);
  if (extent < 2 * halo || writing.run != extent * grid[0].dst) return;
  grid[0] = cut(piece.dims[first], extent, extent - halo);
  offer(1.0 / grid[0].tiles, true);
}

}  // namespace

Index Piece::least() const {
  Index shape;
  for (const Side& dim : dims) {
    const auto is_partial = [&](Span span) { return span.start || span.stop != dim.size; };
    const bool varies =
        dim.pad || dim.dst < cell || std::any_of(dim.parts.begin(), dim.parts.begin() + parts, is_partial);
    shape.push_back(varies ? dim.size : 1);
  }
  return shape;
}

Choice choose(const Piece& piece) {
  const std::vector<Face> faces = faces_of(piece);
  Choice best;
  for (const Index& shape : Shapes(piece, faces).all()) consider(piece, faces, shape, best);
  return best;
}

Tile make_tile(const Piece& piece, const Choice& choice) {
  const std::vector<Face> faces = faces_of(piece);
  const Index& shape = choice.shape;
  if (!piece.src) return {{{}, faces[0].image(shape), {}}, {}, false, true, choice.halo};
  const auto span = [&](int part, size_t d) {
    return Span{piece.dims[d].parts[part].start, std::min(piece.dims[d].parts[part].stop, shape[d])};
  };

  const Candidates src{*piece.src, faces[1].images(shape)}, dst{piece.dst, faces[0].images(shape)};
  i64 width = shape.empty() || piece.dims[0].src < 0 ? 1 : group(src.unit, dst.unit);
  for (const Candidates* side : {&src, &dst}) {
    const Index& strides = side->images[0].strides;
    for (size_t d = 0; d < strides.size(); d++)
      if (d ? strides[d] % (width * side->unit.word) : strides[d] != side->unit.word) width = 1;
  }
  for (int part = 0; part < piece.parts && width > 1; part++)
    if (span(part, 0).stop % width) width = 1;

  Tile tile{share(shape, width, src, dst), {}, width > 1, piece.dst.per_byte > 1 && width == 1, choice.halo};
  auto& [reading, writing, loops] = tile.sharing;
  for (Loop& loop : loops)
    if (loop.dim >= 0 && piece.dims[loop.dim].src < 0) loop.src = -loop.src;
  i64 written = 0;
  for (int p = 0; p < piece.parts; p++) {
    Part& part = tile.parts.emplace_back();
    i64 volume = 1;
    for (size_t d = 0; d < shape.size(); d++) {
      const auto [start, stop] = span(p, d);
      part.src += (start + (piece.dims[d].src < 0 ? shape[d] - 1 : 0)) * reading.strides[d];
      part.dst += start * writing.strides[d], volume *= stop - start;
    }
    for (int l = 0; l < TILE_RANK; l++) {
      const int d = loops[l].dim;
      part.sizes[l] = d < 0 ? 1 : (span(p, d).stop - span(p, d).start) / (d ? 1 : width);
    }
    written += volume * piece.dst.word;
  }
  tile.blank |= writing.height * writing.run > written;
  return tile;
}

}  // namespace devaddr::cuda
