// Random plans, of the kind that layout/plan.py makes: one strided tensor to another, cut into boxes, with padding.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <string>
#include <vector>

#include "oracle.h"

namespace plans {

using namespace devaddr;
using oracle::u64;

// SplitMix64. A seed must mean the same plan everywhere, so no expression may draw twice in an unspecified order.
struct Random {
  u64 state;

  u64 bits() {
    u64 z = state += 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9, z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
  }
  i64 below(i64 end) { return (unsigned __int128)bits() * end >> 64; }
  i64 between(i64 low, i64 high) { return low + below(high - low + 1); }
  bool one_in(i64 count) { return !below(count); }
  i64 of_bits(i64 low, i64 high) {  // each length as likely as another
    const i64 least = i64(1) << between(low, high) >> 1;
    return least + below(least);
  }
  template <class T> T pick(const std::vector<T>& choices) { return choices[below(choices.size())]; }
};

// The table of dtypes.py. The common types come first.
constexpr int COMMON_TYPES = 8;
inline const std::vector<Type> TYPES = [] {
  using namespace oracle;
  std::vector<Type> all{{Kind::Float, 64, 1, 52, 1023, IEEE},   {Kind::Float, 32, 1, 23, 127, IEEE},
                        {Kind::Float, 16, 1, 10, 15, IEEE},     {Kind::Float, 16, 1, 7, 127, IEEE},
                        {Kind::Int, 4, 1, 0, 0, IEEE},          {Kind::Int, 8, 1, 0, 0, IEEE},
                        {Kind::Int, 32, 1, 0, 0, IEEE},         {Kind::Int, 8, 0, 0, 0, IEEE},
                        {Kind::Float, 8, 1, 4, 3, IEEE},        {Kind::Float, 8, 1, 3, 7, IEEE},
                        {Kind::Float, 8, 1, 2, 15, IEEE},       {Kind::Float, 8, 1, 3, 7, TOP_NAN},
                        {Kind::Float, 8, 0, 3, 15, TOP_NAN},    {Kind::Float, 8, 0, 0, 127, TOP_NAN},
                        {Kind::Float, 8, 1, 3, 8, ZERO_NAN},    {Kind::Float, 8, 1, 3, 11, ZERO_NAN},
                        {Kind::Float, 8, 1, 2, 16, ZERO_NAN},   {Kind::Float, 6, 1, 3, 1, NONE},
                        {Kind::Float, 6, 1, 2, 3, NONE},        {Kind::Float, 4, 1, 1, 1, NONE},
                        {Kind::Complex, 64, 1, 52, 1023, IEEE}, {Kind::Complex, 32, 1, 23, 127, IEEE},
                        {Kind::Complex, 16, 1, 10, 15, IEEE},   {Kind::Complex, 16, 1, 7, 127, IEEE},
                        {Kind::Bool, 1, 0, 0, 0, IEEE}};
  for (int bits : {1, 2, 16, 64}) all.push_back({Kind::Int, bits, 1, 0, 0, IEEE});
  for (int bits : {1, 2, 4, 16, 32, 64}) all.push_back({Kind::Int, bits, 0, 0, 0, IEEE});
  return all;
}();

inline int parts(const Element& element) { return element.type.kind == Kind::Complex ? 2 : 1; }
inline int part_size(const Element& element) { return (element.type.bits + 7) / 8; }
inline int step(const Element& element) { return parts(element) * part_size(element); }  // a nibble is one unit too

// A tensor in a buffer that has not a byte to spare at either end.
struct Side {
  Element element;
  std::vector<i64> strides;
  i64 first = 0;   // the offset of the first element, from the pointer that the engine gets
  i64 origin = 0;  // where that pointer is, in bytes
  i64 bytes = 0;
};

struct Plan {
  Side src, dst;
  bool casts, layered;
  std::vector<Box> copies, zeros;
};

inline std::vector<i64> random_shape(Random& random, i64 elements) {
  const std::vector<i64> usual{1, 2, 3, 3, 4, 7, 8, 9, 16, 16, 17, 31, 32, 33, 49, 64, 128, 224, 256, 512, 1024};
  const i64 rank = random.one_in(20) ? random.between(7, 14) : random.between(elements > 1, 6);
  std::vector<i64> shape;
  for (i64 left = rank; left; left--) {
    i64 size = rank > 6 ? random.between(1, 4) : random.one_in(3) ? random.of_bits(1, 10) : random.pick(usual);
    if (left == 1 || size > elements) size = elements;
    shape.insert(shape.begin() + random.below(shape.size() + 1), size), elements /= size;
  }
  return shape;
}

inline std::vector<int> random_order(Random& random, int rank) {  // the innermost axis first
  std::vector<int> order(rank);
  std::iota(order.begin(), order.end(), 0);
  for (i64 swaps = rank ? random.below(rank + 1) : 0; swaps--;) {
    const i64 one = random.below(rank);
    std::swap(order[one], order[random.below(rank)]);
  }
  return order;
}

inline Side random_side(Random& random, const Type& type, const std::vector<i64>& shape, const std::vector<int>& order,
                        bool is_source) {
  const bool packed = type.bits == 4 && !random.one_in(3), swapped = type.bits > 8 && random.one_in(10);
  Side side{{type, packed, swapped}, std::vector<i64>(shape.size())};
  const bool dense = random.one_in(2);
  const i64 unit = step(side.element);
  i64 stride = unit, low = 0, high = 0, gaps = 0;
  for (int axis : order) {
    if (!dense && gaps < 2 && random.one_in(3)) {  // a stepped slice, a part of each row, or a field of a record
      const i64 kind = random.below(4), few = random.between(1, 3);
      stride += kind == 0 ? stride : kind == 1 ? few : few * unit, gaps++;
    }
    i64& own = side.strides[axis] = stride;
    if (!dense && is_source && random.one_in(8)) own = random.one_in(3) ? unit : 0;  // a sliding window, a broadcast
    else stride *= shape[axis];
    if (!dense && random.one_in(5)) own = -own;
    (own < 0 ? low : high) += (shape[axis] - 1) * own;
  }
  if (packed) side.first = random.one_in(3) - low, side.bytes = (side.first + high) / 2 + 1;
  else side.origin = -low, side.bytes = high - low + unit;
  return side;
}

// As box.py promises: the destination's strides ascend, no size is 1, and no two dims could merge. A padded run stays.
inline Box canonical(Box box) {
  std::vector<Dim> given = box.dims;
  for (Dim& dim : given)
    if (dim.dst < 0)
      box.src += (dim.size - 1) * dim.src, box.dst += (dim.size - 1) * dim.dst, dim = {dim.size, -dim.src, -dim.dst};
  std::stable_sort(given.begin(), given.end(), [](const Dim& a, const Dim& b) { return a.dst < b.dst; });
  box.dims.clear();
  for (const Dim& dim : given) {
    Dim* last = box.dims.empty() ? nullptr : &box.dims.back();
    if (last && last->size * last->src == dim.src && last->size * last->dst == dim.dst) last->size *= dim.size;
    else if (dim.size > 1 || (box.pad && !last)) box.dims.push_back(dim);
  }
  return box;
}

inline Plan random_plan(Random& random, int from, int to, i64 elements) {
  const std::vector<i64> shape = random_shape(random, elements);
  const int rank = shape.size();
  const std::vector<int> src_order = random_order(random, rank), dst_order = random_order(random, rank);
  std::vector<i64> padded = shape;
  for (int count = rank ? random.below(3) : 0; count--;) {
    const int axis = random.one_in(2) ? dst_order[0] : random.below(rank);
    const i64 block = count ? 4 : random.pick<i64>({4, 5, 16, 16, 32});
    padded[axis] = (shape[axis] + block - 1) / block * block;
  }
  Plan plan{random_side(random, TYPES[from], shape, src_order, true),
            random_side(random, TYPES[to], padded, dst_order, false),
            from != to,
            padded != shape && random.one_in(6),
            {},
            {}};

  using Cell = std::vector<std::pair<i64, i64>>;  // a range of each axis
  const auto box = [&](const Cell& cell, bool reads, i64 pad = 0) {
    Box box{reads * plan.src.first, plan.dst.first, {}, pad};
    for (int axis : dst_order) {
      const Dim dim{cell[axis].second - cell[axis].first, reads * plan.src.strides[axis], plan.dst.strides[axis]};
      box.src += cell[axis].first * dim.src, box.dst += cell[axis].first * dim.dst, box.dims.push_back(dim);
    }
    return canonical(box);
  };
  Cell data, whole;
  for (int axis = 0; axis < rank; axis++) data.push_back({0, shape[axis]}), whole.push_back({0, padded[axis]});

  const int inner = rank ? dst_order[0] : 0;
  const bool fuses = !plan.layered && rank && padded[inner] > shape[inner] && padded[inner] <= 256 &&
                     plan.dst.strides[inner] == step(plan.dst.element) && !random.one_in(4);
  if (plan.layered) plan.zeros.push_back(box(whole, false));
  else
    for (auto axis = dst_order.rbegin(); axis != dst_order.rend(); whole[*axis] = data[*axis], axis++) {
      whole[*axis].first = shape[*axis];
      if (padded[*axis] > shape[*axis] && !(fuses && *axis == inner)) plan.zeros.push_back(box(whole, false));
    }

  std::vector<Cell> cells{data};
  for (int cuts = rank ? random.below(4) : 0; cuts--;) {
    Cell& cell = cells[random.below(cells.size())];
    const int axis = random.below(rank);
    if (cell[axis].second - cell[axis].first < 2) continue;
    Cell rest = cell;
    cell[axis].second = rest[axis].first = random.between(cell[axis].first + 1, cell[axis].second - 1);
    cells.push_back(rest);
  }
  for (const Cell& cell : cells)
    plan.copies.push_back(
        box(cell, true, fuses && cell[inner].second == shape[inner] ? padded[inner] - shape[inner] : 0));
  if (!plan.zeros.empty() && random.one_in(30)) plan.copies.clear();
  return plan;
}

inline std::string describe(const Side& side) {
  using std::to_string;
  const Type& type = side.element.type;
  const char* const kinds[]{"bool", "int", "float", "complex"};
  return std::string(type.is_signed ? "" : "unsigned ") + kinds[int(type.kind)] + " of " + to_string(type.bits) +
         " bits, mantissa " + to_string(type.mantissa) + ", bias " + to_string(type.bias) + ", specials " +
         to_string(type.specials) + (side.element.packed ? ", packed" : "") + (side.element.swapped ? ", swapped" : "");
}

inline std::string describe(const Plan& plan) {
  using std::to_string;
  std::string text;
  for (const Side* side : {&plan.src, &plan.dst})
    text += (side == &plan.src ? "  from " : "  to ") + describe(*side) + ", at byte " + to_string(side->origin) +
            " of " + to_string(side->bytes) + "\n";
  for (const auto* boxes : {&plan.copies, &plan.zeros})
    for (const Box& box : *boxes) {
      text += boxes == &plan.copies ? "  copy" : plan.layered ? "  layered zeros" : "  zeros";
      text += " src " + to_string(box.src) + ", dst " + to_string(box.dst) + ", pad " + to_string(box.pad) + ", dims";
      for (const Dim& dim : box.dims)
        text += " (" + to_string(dim.size) + ", " + to_string(dim.src) + ", " + to_string(dim.dst) + ")";
      text += "\n";
    }
  return text;
}

}  // namespace plans
