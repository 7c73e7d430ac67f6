// Cutting a tensor into boxes that are strided in two layouts at once.
//
// A round of a format is linear wherever adding indices carries no digit. So the logical index space is cut into
// cells without carries, and then a cell's origin and steps go through the round like any index. Cutting for both
// layouts gives boxes that are strided on both sides, for any two formats.
#include "boxes.h"

#include <algorithm>
#include <array>
#include <map>
#include <numeric>
#include <tuple>

namespace devaddr {
namespace {

constexpr i64 LONGEST_PADDED_RUN = 256;  // in elements: a padded run must fit in a tile whole

enum Side { SRC, DST };
using Point = std::array<Index, 2>;  // a source index and a destination index

Point scaled(Point point, i64 factor) {
  for (Index& index : point)
    for (i64& at : index) at *= factor;
  return point;
}

// The points `origin + sum(i * step)`.
struct Cell {
  struct Axis {
    i64 size;
    Point step;
  };
  Point origin;
  std::vector<Axis> dims;

  Cell(const Index& low, const Index& high) : origin{low, low} {
    for (size_t axis = 0; axis < low.size(); axis++) {
      Index unit(low.size());
      unit[axis] = 1;
      if (high[axis] - low[axis] > 1) dims.push_back({high[axis] - low[axis], {unit, unit}});
    }
  }

  void advance(const Point& step, i64 count) {
    for (const Side side : {SRC, DST})
      for (size_t axis = 0; axis < step[side].size(); axis++) origin[side][axis] += count * step[side][axis];
  }

  // From index `first` of `dim` on, with that dim replaced by `count` runs of `length`.
  Cell part(size_t dim, i64 first, i64 count, i64 length) const {
    Cell cell = *this;
    const Point& step = dims[dim].step;
    cell.advance(step, first);
    if (length > 1) cell.dims[dim].size = length;
    else cell.dims.erase(cell.dims.begin() + dim);
    if (count > 1) cell.dims.insert(cell.dims.begin() + dim, {count, scaled(step, length)});
    return cell;
  }

  template <class Function> void map(Side side, Function function) {
    origin[side] = function(origin[side]);
    for (Axis& dim : dims) dim.step[side] = function(dim.step[side]);
  }

  // Runs a dim from its other end if it steps backwards on `side`, since carries are found going forwards.
  void face_forwards(Side side) {
    for (Axis& dim : dims) {
      if (std::none_of(dim.step[side].begin(), dim.step[side].end(), [](i64 move) { return move < 0; })) continue;
      advance(dim.step, dim.size - 1);
      dim.step = scaled(dim.step, -1);
    }
  }

  // Joins neighbouring dims where one continues the other, so that later rounds cut less.
  void merge() {
    std::vector<Axis> merged;
    for (Axis& dim : dims) {
      if (merged.empty() || merged.back().step != scaled(dim.step, dim.size)) merged.push_back(std::move(dim));
      else merged.back() = {merged.back().size * dim.size, std::move(dim.step)};
    }
    dims = std::move(merged);
  }

  Box box() const {
    Box box{origin[SRC][0], origin[DST][0], {}, 0};
    for (const auto& [size, step] : dims) box.dims.push_back({size, step[SRC][0], step[DST][0]});
    return canonical(std::move(box));
  }
};

// Cuts a cell into some over which `index % block` never wraps.
void cut_at_carries(Cell whole, Side side, size_t axis, i64 block, std::vector<Cell>& done) {
  std::vector<Cell> todo;
  for (todo.push_back(std::move(whole)); !todo.empty();) {
    Cell cell = std::move(todo.back());
    todo.pop_back();
    const i64 room = block - 1 - cell.origin[side][axis] % block;
    i64 spare = room;
    std::tuple<i64, i64, size_t> widest{};
    for (size_t dim = 0; dim < cell.dims.size(); dim++) {
      const i64 move = cell.dims[dim].step[side][axis] % block, size = cell.dims[dim].size;
      spare -= move * (size - 1), widest = std::max(widest, {move, size, dim});
    }
    if (spare >= 0) {
      done.push_back(std::move(cell));
      continue;
    }
    const auto [move, size, dim] = widest;
    const i64 period = block / std::gcd(move, block);
    // Whole periods come back to the same remainder. Taken from mid-block, they would interleave.
    const bool in_periods = size > period && (room + move >= block || block % move);
    const i64 taken = in_periods ? size - size % period : std::max<i64>(size - (move - 1 - spare) / move, 1);
    todo.push_back(in_periods ? cell.part(dim, 0, size / period, period) : cell.part(dim, 0, 1, taken));
    if (taken < size) todo.push_back(cell.part(dim, taken, 1, size - taken));
  }
}

Index apply(const Round& round, const Index& index) {
  Index result(round.result.size());
  for (size_t axis = 0; axis < index.size(); axis++) {
    i64 rest = index[axis];
    for (const Digit& digit : round.digits[axis]) {
      const i64 value = &digit == &round.digits[axis].back() ? rest : rest % digit.size;
      for (size_t to = 0; to < result.size(); to++) result[to] += value * digit.weights[to];
      rest /= digit.size;
    }
  }
  return result;
}

std::vector<Cell> through(std::vector<Cell> cells, const Rounds& rounds, size_t first, Side side) {
  for (size_t number = first; number < rounds.size(); number++) {
    const Round& round = rounds[number];
    for (Cell& cell : cells) cell.face_forwards(side);
    for (size_t axis = 0; axis < round.digits.size(); axis++) {
      i64 block = 1;
      for (size_t digit = 0; digit + 1 < round.digits[axis].size(); digit++) {
        block *= round.digits[axis][digit].size;
        for (Cell& cell : std::exchange(cells, {})) cut_at_carries(std::move(cell), side, axis, block, cells);
      }
    }
    for (Cell& cell : cells) {
      cell.map(side, [&](const Index& index) { return apply(round, index); });
      for (size_t axis = 0; axis < round.origin.size(); axis++) cell.origin[side][axis] += round.origin[axis];
      if (number + 1 < rounds.size()) cell.merge();
    }
  }
  return cells;
}

Index padded(const Round& round) {
  Index sizes;
  for (const auto& digits : round.digits) {
    sizes.push_back(1);
    for (const Digit& digit : digits) sizes.back() *= digit.size;
  }
  return sizes;
}

i64 product(const Index& sizes) { return std::accumulate(sizes.begin(), sizes.end(), i64(1), std::multiplies()); }

i64 elements(const Box& box) {
  i64 count = 1;
  for (const Dim& dim : box.dims) count *= dim.size;
  return count;
}

}  // namespace

Round identity(const Index& shape) {
  Round round{shape, {}, shape, {}};
  for (size_t axis = 0; axis < shape.size(); axis++) {
    round.digits.push_back({{shape[axis], Index(shape.size())}});
    round.digits[axis][0].weights[axis] = 1;
  }
  return round;
}

// Digits that come out adjacent become one.
void add_strides(Round& last, const Index& strides) {
  for (auto& digits : last.digits)
    for (const Digit& digit : std::exchange(digits, {})) {
      const i64 stride = std::inner_product(strides.begin(), strides.end(), digit.weights.begin(), i64(0));
      if (!digits.empty() && stride == digits.back().size * digits.back().weights[0]) digits.back().size *= digit.size;
      else digits.push_back({digit.size, {stride}});
    }
  last.result = {0};
}

Box canonical(Box box) {
  std::vector<Dim> forward;
  for (Dim dim : std::exchange(box.dims, {})) {
    if (dim.size <= 1) continue;
    if (dim.dst < 0) {
      box.src += (dim.size - 1) * dim.src, box.dst += (dim.size - 1) * dim.dst;
      dim.src = -dim.src, dim.dst = -dim.dst;
    }
    const auto by_dst = [](const Dim& a, const Dim& b) { return a.dst < b.dst; };
    forward.insert(std::upper_bound(forward.begin(), forward.end(), dim, by_dst), dim);
  }
  for (const Dim& dim : forward) {
    Dim* last = box.dims.empty() ? nullptr : &box.dims.back();
    if (last && last->size * last->src == dim.src && last->size * last->dst == dim.dst) last->size *= dim.size;
    else box.dims.push_back(dim);
  }
  return box;
}

std::vector<Box> copy_boxes(const Rounds& src, const Rounds& dst) {
  std::vector<Cell> cells{{Index(src[0].shape.size()), src[0].shape}};
  // The side with fewer rounds goes first, so that dims can merge between the rounds of the other.
  for (const Side side : src.size() <= dst.size() ? std::array{SRC, DST} : std::array{DST, SRC})
    cells = through(std::move(cells), side == SRC ? src : dst, 0, side);
  std::vector<Box> boxes;
  for (const Cell& cell : cells) boxes.push_back(cell.box());
  return boxes;
}

// What each round adds at the ends of its axes, followed through the rounds after it.
std::vector<Box> padding_boxes(const Rounds& rounds) {
  std::vector<Box> boxes;
  for (size_t number = 0; number < rounds.size(); number++) {
    const Index &shape = rounds[number].shape, ends = padded(rounds[number]);
    std::vector<size_t> ragged;
    for (size_t axis = shape.size(); axis--;)
      if (ends[axis] > shape[axis]) ragged.push_back(axis);
    for (size_t corner = 1; corner < size_t(1) << ragged.size(); corner++) {  // a bit for each axis that is padding
      Index low(shape.size()), high = shape;
      for (size_t bit = 0; bit < ragged.size(); bit++)
        if (const size_t axis = ragged[bit]; corner >> bit & 1) low[axis] = shape[axis], high[axis] = ends[axis];
      std::vector<Cell> cells{{low, high}};
      cells[0].map(SRC, [](const Index&) { return Index{0}; });
      for (const Cell& cell : through(std::move(cells), rounds, number, DST)) boxes.push_back(cell.box());
    }
  }
  return boxes;
}

bool has_gaps(const Round& round) { return product(round.result) > product(padded(round)); }

void fuse(std::vector<Box>& copies, std::vector<Box>& zeros, i64 step) {
  const auto same = [](const Dim& a, const Dim& b) { return a.size == b.size && a.dst == b.dst; };
  std::map<i64, Box*> starting_at;
  for (Box& zero : zeros) starting_at[zero.dst] = &zero;
  for (Box& box : copies) {
    std::vector<Dim> dims = box.dims;
    if (dims.empty() || dims[0].dst != step) dims.insert(dims.begin(), {1, 0, step});
    const auto found = starting_at.find(box.dst + dims[0].size * step);
    if (found == starting_at.end()) continue;
    Box& zero = *found->second;
    const i64 pad = elements(zero) / (elements(box) / dims[0].size);
    Box after{0, zero.dst, dims, 0};
    after.dims[0].size = pad;
    for (Dim& dim : after.dims) dim.src = 0;
    after = canonical(std::move(after));
    if (pad <= 0 || pad > LONGEST_PADDED_RUN - dims[0].size ||
        !std::equal(after.dims.begin(), after.dims.end(), zero.dims.begin(), zero.dims.end(), same))
      continue;
    box.dims = std::move(dims), box.pad = zero.pad = pad;
    starting_at.erase(found);
  }
  zeros.erase(std::remove_if(zeros.begin(), zeros.end(), [](const Box& zero) { return zero.pad; }), zeros.end());
}

}  // namespace devaddr
