// A plan's boxes as jobs. Boxes that share rows are joined, so that one tile writes each row whole.
#pragma once

#include <memory>

#include "tiles.h"

namespace devaddr::cuda {

// Tiles of one shape, from these offsets on.
struct Job {
  i64 src, dst, tiles;
  std::shared_ptr<const Tile> tile;
  std::vector<Axis> grid;
};

using Stage = std::vector<Job>;  // whose jobs may run in any order

// `layered` says that zeros may lie under copies.
std::vector<Stage> schedule(Unit src, Unit dst, const std::vector<Box>& copies, const std::vector<Box>& zeros,
                            bool layered);

}  // namespace devaddr::cuda
