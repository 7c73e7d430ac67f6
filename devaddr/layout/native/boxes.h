// The planner, which every new shape pays for. box.py describes a `Box`, and pattern.py a `Round`.
#pragma once

#include <utility>

#include "../../engine/native/tile.h"

namespace devaddr {

using Index = std::vector<i64>;

struct Digit {
  i64 size;
  Index weights;  // on each axis of the result
};

struct Round {
  Index shape;
  std::vector<std::vector<Digit>> digits;  // for each axis, the least significant first
  Index result;
  Index origin;  // added to the result, unless it is empty
};

using Rounds = std::vector<Round>;

Round identity(const Index& shape);
void add_strides(Round& last, const Index& strides);  // so that its result is an offset

Box canonical(Box box);
std::vector<Box> copy_boxes(const Rounds& src, const Rounds& dst);
std::vector<Box> padding_boxes(const Rounds& rounds);
bool has_gaps(const Round& round);  // between its data, and not only at the ends of its axes

// Folds zeros that continue a copy's runs into its `pad`, so that each line is written once.
void fuse(std::vector<Box>& copies, std::vector<Box>& zeros, i64 step);

}  // namespace devaddr
