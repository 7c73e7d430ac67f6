#include "warps.h"

namespace devaddr::cuda {
namespace {

using Counts = std::array<i64, TILE_RANK>;

i64 product(const Counts& counts) { return counts[0] * counts[1] * counts[2] * counts[3]; }

// Every way to arrange a power of two of threads in a tile.
std::vector<Counts> arrangements(i64 count) {
  std::vector<Counts> all;
  for (i64 a = count; a; a /= 2)
    for (i64 b = count / a; b; b /= 2)
      for (i64 c = count / a / b; c; c /= 2) all.push_back({a, b, c, count / a / b / c});
  return all;
}

// How many extra passes shared memory needs, at worst, for one access of `nbytes` by each lane; or `limit`, if less.
i64 conflicts(const Counts& lanes, const Counts& sizes, const Counts& strides, i64 nbytes, i64 per_byte, i64 limit) {
  struct Place {
    i64 lane, offset;
  } places[WARP] = {};
  int count = 1;
  for (i64 d = 0, first = 1; d < TILE_RANK; first *= lanes[d++]) {
    const int before = count;
    for (i64 i = 1; i < std::min(lanes[d], sizes[d]); i++)
      for (int p = 0; p < before; p++)
        places[count++] = {places[p].lane + i * first, places[p].offset + i * strides[d]};
  }
  const i64 bank = std::max<i64>(nbytes, 4), banks = LINE / bank;  // also how many lanes are served together
  i64 worst = 0;
  for (i64 start = 0; start < bank; start += std::max<i64>(nbytes, 1)) {
    i64 words[WARP][WARP];  // the different ones that each bank serves, in each turn
    int lengths[WARP] = {};
    for (int p = 0; p < count; p++) {
      const i64 word = (start + (places[p].offset >> (per_byte - 1))) >> (bit_length(bank) - 1);
      const i64 queue = (places[p].lane & -banks) | (word & (banks - 1));
      i64* const end = words[queue] + lengths[queue];
      if (std::find(words[queue], end, word) != end) continue;
      *end = word, worst = std::max<i64>(worst, lengths[queue]++);
      if (worst >= limit) return limit;
    }
  }
  return worst;
}

}  // namespace

Sharing share(const Index& extents, i64 width, const Candidates& src, const Candidates& dst) {
  std::array<int, TILE_RANK> dims{-1, -1, -1, -1};
  Counts sizes{1, 1, 1, 1};
  const auto scale = [&](int dim) { return dim ? 1 : width; };
  for (size_t dim = 0, d = 0; dim < extents.size(); dim++)
    if (extents[dim] > 1) dims[d] = dim, sizes[d++] = extents[dim] / scale(dim);

  const auto strides = [&](const Image& image) {
    Counts each{};
    for (int d = 0; d < TILE_RANK && dims[d] >= 0; d++) each[d] = image.strides[dims[d]] * scale(dims[d]);
    return each;
  };
  const auto trips = [&](const Counts& lanes, const Counts& warps = {1, 1, 1, 1}) {
    Counts each;
    for (int d = 0; d < TILE_RANK; d++) each[d] = ((sizes[d] - 1) >> (bit_length(lanes[d] * warps[d]) - 1)) + 1;
    return each;
  };
  // The first image with the fewest conflicts, and their number. None if each has at least `limit`.
  const auto calmest = [&](const Counts& lanes, const Candidates& side, i64 limit) {
    const Image* best = nullptr;
    const i64 nbytes = width * side.unit.word / side.unit.per_byte;
    for (auto image = side.images.begin(); image != side.images.end() && limit; image++) {
      const i64 found = conflicts(lanes, sizes, strides(*image), nbytes, side.unit.per_byte, limit);
      if (found < limit) best = &*image, limit = found;
    }
    return std::pair(best, limit);
  };

  static const auto all_lanes = arrangements(WARP), all_warps = arrangements(THREADS / WARP);
  std::vector<std::pair<i64, const Counts*>> by_steps;
  by_steps.reserve(all_lanes.size());
  for (const Counts& each : all_lanes) by_steps.emplace_back(product(trips(each)), &each);
  std::sort(by_steps.begin(), by_steps.end());

  // A conflict costs as much as two steps.
  const Image *reading = nullptr, *writing = nullptr;
  Counts lanes{};
  i64 least = std::numeric_limits<int>::max();
  for (const auto& [steps, each] : by_steps) {
    if (least <= steps) break;
    const i64 limit = ceil_div(least - steps, 2 * steps);
    const auto [from, reads] = calmest(*each, src, limit);
    const auto [to, writes] = calmest(*each, dst, limit - reads);
    if (from && to) least = steps * (1 + 2 * (reads + writes)), lanes = *each, reading = from, writing = to;
  }

  const auto work = [&](const Counts& warps) {
    const Counts each = trips(lanes, warps);
    const i64 inner = *std::max_element(each.begin(), each.end());
    const i64 burst = width == 1 ? group(src.unit, dst.unit) : 1;  // lone words are converted this many trips at a time
    return product(each) / inner * (round_up(inner, burst) + 1);
  };
  const auto less_work = [&](const Counts& a, const Counts& b) { return work(a) < work(b); };
  const Counts warps = *std::min_element(all_warps.begin(), all_warps.end(), less_work), turns = trips(lanes, warps);

  std::array<Loop, TILE_RANK> loops;
  const Counts from = strides(*reading), to = strides(*writing);
  for (i64 d = 0, lane = 1, warp = WARP; d < TILE_RANK; lane *= lanes[d], warp *= warps[d], d++) {
    i64 place = 0;  // the loop with the most trips is innermost
    for (int other = 0; other < TILE_RANK; other++)
      place += turns[other] > turns[d] || (turns[other] == turns[d] && other < d);
    loops[place] = {dims[d], from[d], to[d], lanes[d], warps[d], lane, warp};
  }
  return {*reading, *writing, loops};
}

}  // namespace devaddr::cuda
