#include "jobs.h"

#include <cmath>
#include <map>
#include <set>
#include <stdexcept>
#include <tuple>

namespace devaddr::cuda {
namespace {

constexpr i64 MAX_TILES = i64(1) << batch::AXES;  // in a job: those of a launch can be numbered in 31 bits
constexpr size_t NEIGHBOURS = 32;                 // how many of the boxes after it a box may join

struct Placed {
  i64 src, dst;
  Piece piece;
};

Placed placed(Box box, std::optional<Unit> src, Unit dst) {
  const bool in_parts = src && src->word < src->step;
  if (in_parts) box.dims.insert(box.dims.begin(), {2, src->word, dst.word}), box = canonical(box);
  Piece piece{src, dst, {}, in_parts ? dst.word : dst.step, 1};
  for (const Dim& dim : box.dims) piece.dims.push_back(Side::whole(dim));
  return {box.src, box.dst, std::move(piece)};
}

// ---- The words that a piece writes

// Along each of its dims, and then along a cell.
std::vector<Dim> outline(const Piece& piece) {
  std::vector<Dim> dims;
  dims.reserve(piece.dims.size() + 1);
  for (const Side& dim : piece.dims) dims.push_back({dim.dst >= piece.cell ? dim.size + dim.pad : 1, 0, dim.dst});
  dims.push_back({piece.cell / piece.dst.word, 0, piece.dst.word});
  return dims;
}

i64 volume(const Piece& piece) {
  i64 words = piece.cell / piece.dst.word;
  for (const Side& dim : piece.dims) words *= dim.dst >= piece.cell ? dim.size + dim.pad : 1;
  return words;
}

// How far they extend, along the dims whose strides are no larger than this.
i64 reach(const Piece& piece, i64 stride) {
  i64 end = piece.dst.word;
  for (const Dim& dim : outline(piece)) end += dim.dst <= stride ? (dim.size - 1) * dim.dst : 0;
  return end;
}

bool same_elements(std::vector<Dim> first, std::vector<Dim> second) {
  const Box a = canonical({0, 0, std::move(first), 0}), b = canonical({0, 0, std::move(second), 0});
  const auto same = [](const Dim& x, const Dim& y) { return x.size == y.size && x.dst == y.dst; };
  return std::equal(a.dims.begin(), a.dims.end(), b.dims.begin(), b.dims.end(), same);
}

// ---- Joining two pieces

// The dim with this stride in the destination. If there is none, one of size 1 is added.
size_t dim_with(Piece& piece, i64 stride) {
  auto at = std::find_if(piece.dims.begin(), piece.dims.end(), [&](const Side& dim) { return dim.dst >= stride; });
  if (at == piece.dims.end() || at->dst != stride) at = piece.dims.insert(at, Side::whole({1, 0, stride}));
  return at - piece.dims.begin();
}

// One piece of the two, if the zeros continue the other along one dim, which may be a new one.
std::optional<Piece> padded(Piece piece, const Piece& zeros, i64 distance) {
  std::vector<Dim> dims = outline(piece);
  const auto end =
      std::find_if(dims.begin(), dims.end() - 1, [&](const Dim& dim) { return dim.size * dim.dst == distance; });
  const size_t along = dim_with(piece, end == dims.end() - 1 ? distance : end->dst);
  dims = outline(piece);
  const i64 more = volume(zeros) / (volume(piece) / dims[along].size);
  dims[along].size = more;
  std::rotate(dims.begin() + along, dims.begin() + along + 1, dims.end());
  if (!more || !same_elements(std::move(dims), outline(zeros))) return {};
  piece.dims[along].pad += more;
  if (piece.src) return piece;
  piece = placed(canonical({0, 0, outline(piece), 0}), {}, piece.dst).piece;
  piece.cell = piece.dst.word;
  return piece;
}

// One piece of two copies, if the second continues the first along one dim, as a remainder does its blocks.
std::optional<Piece> chained(const Piece& head, const Piece& tail, i64 src, i64 dst) {
  const auto ends_there = [&](const Dim& dim) { return dim.size * dim.src == src && dim.size * dim.dst == dst; };
  const auto found = std::find_if(head.dims.begin(), head.dims.end(), ends_there);
  const Dim edge = found == head.dims.end() ? Dim{1, src, dst} : Dim(*found);
  if (!head.src || head.parts + tail.parts > PARTS || src < 0 || std::max(head.cell, tail.cell) > edge.dst) return {};
  const auto runs_backwards = [](const Dim& dim) { return dim.src < 0; };
  for (const Piece* piece : {&head, &tail})
    if (std::any_of(piece->dims.begin(), piece->dims.end(), runs_backwards)) return {};

  Piece both = head, second = tail;
  dim_with(both, edge.dst);
  for (const Side& dim : tail.dims) dim_with(both, dim.dst);
  for (const Side& dim : both.dims) dim_with(second, dim.dst);
  for (size_t d = 0; d < both.dims.size(); d++) {
    Side &a = both.dims[d], &b = second.dims[d];
    const i64 move = a.dst == edge.dst ? edge.size : 0, step = move         ? edge.src
                                                               : a.size > 1 ? a.src
                                                               : b.size > 1 ? b.src
                                                                            : 0;
    if ((a.size > 1 && a.src != step) || (b.size > 1 && b.src != step)) return {};
    const i64 size = std::max(a.size, move + b.size);
    a.pad = std::max(a.size + a.pad, move + b.size + b.pad) - size, a.size = size, a.src = step;
    for (int p = 0; p < tail.parts; p++) a.parts[head.parts + p] = {b.parts[p].start + move, b.parts[p].stop + move};
  }
  both.parts += tail.parts;
  // An outline around the two is theirs alone if the volumes agree. Where the remainder is not padded, it is that of a
  // cell that ends with the remainder.
  const i64 longest = std::max(reach(head, edge.dst), dst + reach(tail, edge.dst));
  for (const i64 cell : {std::max(head.cell, tail.cell), longest}) {
    both.cell = cell;
    const auto lies_between = [&](const Dim& dim) { return edge.dst < dim.dst && dim.dst < cell; };
    const bool apart = std::any_of(both.dims.begin(), both.dims.end(), lies_between);
    if (!apart && volume(both) == volume(head) + volume(tail)) return both;
  }
  return {};
}

// ---- The schedule

// The boxes of a plan often have the same dims, so it remembers how it tiled each piece.
class Scheduler {
 public:
  Stage jobs(std::vector<Placed> pieces) {
    Stage stage;
    for (const auto& each : joined(std::move(pieces)))
      if (each) add_jobs(stage, *each);
    return stage;
  }

  // Copies that write the zeros under them too, if those are equal cells that each start with a copied value.
  std::vector<Placed> in_cells(std::vector<Placed> copies, const std::vector<Box>& under) {
    if (under.size() != 1 || under[0].dst || under[0].dims.size() != 1) return {};
    std::set<i64> cells;
    for (const Placed& each : copies)
      for (const Side& dim : each.piece.dims)
        if (dim.dst > each.piece.dst.step) cells.insert(dim.dst);
    for (const i64 cell : cells) {
      const auto starts_cells = [&](const Placed& each) {
        const auto crosses = [&](const Dim& dim) { return dim.dst >= cell && dim.dst % cell; };
        const auto& dims = each.piece.dims;
        return each.dst % cell == 0 && reach(each.piece, cell - 1) <= cell &&
               std::none_of(dims.begin(), dims.end(), crosses);
      };
      if (!std::all_of(copies.begin(), copies.end(), starts_cells)) continue;
      std::vector<Placed> widened = copies;
      i64 words = 0;
      for (Placed& each : widened) each.piece.cell = cell, words += volume(each.piece);
      const Unit unit = copies[0].piece.dst;
      const bool covers = under[0].dims[0].size == words * unit.word / unit.step && under[0].dims[0].dst == unit.step;
      const auto can_be_tiled = [&](const Placed& each) { return std::isfinite(cost(each.piece)); };
      if (covers && std::all_of(widened.begin(), widened.end(), can_be_tiled)) return widened;
    }
    return {};
  }

 private:
  struct Tiling {
    Choice choice;
    std::shared_ptr<const Tile> tile;  // made when a job needs it
  };

  Tiling& tiling(const Piece& piece) {
    Index key{piece.src.has_value(), piece.cell, piece.parts};
    for (const Side& dim : piece.dims) {
      key.insert(key.end(), {dim.size, dim.src, dim.dst, dim.pad});
      for (int p = 0; p < piece.parts; p++) key.insert(key.end(), {dim.parts[p].start, dim.parts[p].stop});
    }
    const auto [found, is_new] = known_.try_emplace(std::move(key));
    if (is_new) found->second.choice = choose(piece);
    return found->second;
  }
  double cost(const Piece& piece) { return tiling(piece).choice.cost; }

  // Each piece takes in those that continue it in the destination, nearest first, unless that costs more.
  std::vector<std::optional<Placed>> joined(std::vector<Placed> pieces) {
    std::stable_sort(pieces.begin(), pieces.end(), [](const Placed& a, const Placed& b) { return a.dst < b.dst; });
    std::vector<std::tuple<i64, size_t, size_t>> pairs;
    for (size_t i = 0; i < pieces.size(); i++)
      for (size_t j = i + 1; j <= i + NEIGHBOURS && j < pieces.size(); j++)
        pairs.emplace_back(pieces[j].dst - pieces[i].dst, i, j);
    std::sort(pairs.begin(), pairs.end());
    std::vector<std::optional<Placed>> left(std::move_iterator(pieces.begin()), std::move_iterator(pieces.end()));
    for (const auto& [distance, i, j] : pairs) {
      if (!left[i] || !left[j]) continue;
      Piece &first = left[i]->piece, &second = left[j]->piece;
      auto both =
          second.src ? chained(first, second, left[j]->src - left[i]->src, distance) : padded(first, second, distance);
      if (both && (!both->src || (std::isfinite(cost(*both)) && cost(*both) <= cost(first) + cost(second))))
        first = std::move(*both), left[j].reset();
    }
    return left;
  }

  void add_jobs(Stage& stage, const Placed& whole) {
    const Piece& piece = whole.piece;
    auto& [choice, tile] = tiling(piece);
    if (!std::isfinite(choice.cost)) throw std::logic_error("a box has no tile");
    i64 lowest = whole.src, tiles = 1;
    for (size_t d = 0; d < piece.dims.size(); d++)
      lowest += (choice.shape[d] - 1) * std::min<i64>(piece.dims[d].src, 0);
    for (const Axis& axis : choice.grid) tiles *= axis.tiles;
    if (tiles <= MAX_TILES) {
      if (!tile) tile = std::make_shared<Tile>(make_tile(piece, choice));
      stage.push_back({lowest, whole.dst, tiles, tile, choice.grid});
      return;
    }
    Index room = piece.least();  // halve the longest dim that may be cut
    for (size_t d = 0; d < room.size(); d++) room[d] = room[d] < piece.dims[d].size ? piece.dims[d].size : 0;
    const size_t d = std::max_element(room.begin(), room.end()) - room.begin();
    const Dim dim = piece.dims[d];
    for (const auto [start, stop] : {Span{0, dim.size / 2}, Span{dim.size / 2, dim.size}}) {
      Placed half{whole.src + start * dim.src, whole.dst + start * dim.dst, piece};
      half.piece.dims[d] = Side::whole({stop - start, dim.src, dim.dst});
      add_jobs(stage, half);
    }
  }

  std::map<Index, Tiling> known_;
};

}  // namespace

std::vector<Stage> schedule(Unit src, Unit dst, const std::vector<Box>& copies, const std::vector<Box>& zeros,
                            bool layered) {
  std::vector<Placed> copied, cleared;
  for (const Box& box : copies) copied.push_back(placed(box, src, dst));
  for (const Box& box : zeros) cleared.push_back(placed(box, {}, dst));
  Scheduler scheduler;
  if (!layered) {
    copied.insert(copied.end(), cleared.begin(), cleared.end());
    return {scheduler.jobs(std::move(copied))};
  }
  if (auto cells = scheduler.in_cells(copied, zeros); !cells.empty()) return {scheduler.jobs(std::move(cells))};
  return {scheduler.jobs(std::move(cleared)), scheduler.jobs(std::move(copied))};
}

}  // namespace devaddr::cuda
