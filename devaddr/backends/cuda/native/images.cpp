#include "images.h"

#include <numeric>

namespace devaddr::cuda {
namespace {

constexpr i64 MAX_IMAGE = 23 << 10;   // bytes, gaps included: any GPU lets a block have two, and a little more
constexpr i64 MAX_SPAN = 0xffffffff;  // so that threads can keep their offsets in 32 bits
constexpr i64 LINE_VECTORS = LINE / VECTOR;

}  // namespace

Face::Face(Unit unit, Index own_strides, Index pads, i64 cell, i64 slack)
    : unit(unit),
      strides(std::move(own_strides)),
      order(strides.size()),
      pads_(std::move(pads)),
      cell_(cell),
      slack_(slack) {
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(),
            [&](i64 a, i64 b) { return std::pair(strides[a], a) < std::pair(strides[b], b); });
}

// Rows grow until they are `longest`, and lie `gap` vectors apart.
Image Face::lay_out(const Index& extents, i64 longest, i64 gap, bool with_strides) const {
  Image image{cell_, 0, 0, 1, 0, 0, {}, Index(with_strides ? extents.size() : 0)};
  image.rows.fill({1, 0});
  std::array<i64, ROW_RANK> row_dims;
  for (const i64 dim : order) {
    const i64 count = extents[dim] + pads_[dim], stride = strides[dim];
    if (count == 1) continue;
    if (stride < cell_ || (stride <= image.run + slack_ && stride < longest)) {
      if (with_strides) image.strides[dim] = stride;
      if (stride >= cell_) image.run += (count - 1) * stride;
    } else {
      if (image.rank < ROW_RANK) image.rows[image.rank] = {count, stride}, row_dims[image.rank] = dim;
      image.rank++, image.height *= count, image.span += (count - 1) * stride;
    }
  }
  image.span += image.run;
  // Threads that are served together must not meet in a bank: they share a row, or whole dense rows.
  const i64 vectors = (image.run + unit.vector() - 1) >> (bit_length(unit.vector()) - 1);
  const i64 together = std::min(LINE_VECTORS, i64(1) << bit_length(vectors - 1));
  image.slots = (vectors + together - 1) & -together;
  image.pitch = (image.slots >= LINE_VECTORS ? vectors + gap : image.slots) * unit.vector();
  for (i64 i = 0, stride = image.pitch; with_strides && i < std::min(image.rank, ROW_RANK);
       stride *= image.rows[i++].size)
    image.strides[row_dims[i]] = stride;
  return image;
}

bool Face::holds(const Image& image) const {
  return image.rank <= ROW_RANK && image.span <= MAX_SPAN && image.height <= SLOTS &&
         image.height * image.slots <= SLOTS && image.height * image.pitch <= MAX_IMAGE * unit.per_byte;
}

std::vector<Image> Face::images(const Index& extents) const {
  const i64 run = image(extents).run;
  Index lengths{run};  // a row may be cut where all that follows is whole sectors
  for (auto dim = order.begin(); dim != order.end(); dim++) {
    const bool aligned = std::all_of(dim, order.end(), [&](i64 d) { return strides[d] % unit.sector() == 0; });
    if (0 < strides[*dim] && strides[*dim] < run && aligned) lengths.push_back(strides[*dim]);
  }
  std::vector<Image> all;
  for (const i64 longest : lengths) {
    for (i64 gap = 0; gap < LINE_VECTORS; gap++) {
      Image made = lay_out(extents, longest, gap, true);
      const auto same = [&](const Image& other) { return other.run == made.run && other.pitch == made.pitch; };
      if (holds(made) && std::none_of(all.begin(), all.end(), same)) all.push_back(std::move(made));
    }
  }
  return all;
}

}  // namespace devaddr::cuda
