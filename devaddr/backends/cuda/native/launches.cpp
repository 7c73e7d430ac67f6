// A plan's jobs as the parameters of launches, for kernels.py.
#include <nanobind/nanobind.h>

#include "jobs.h"

namespace devaddr {

namespace nb = nanobind;

std::vector<Box> to_boxes(nb::handle boxes);

namespace cuda {
namespace {

int log2(i64 power) { return bit_length(power) - 1; }

batch::Divisor divisor(i64 size) { return {batch::u32(size), batch::u32(ceil_div(i64(1) << 31, size))}; }

batch::Image pack(const Image& image) {
  batch::Image packed{};
  for (int d = 0; d < ROW_RANK; d++) {
    packed.rows[d].count = divisor(image.rows[d].size), packed.rows[d].stride = image.rows[d].stride;
    packed.skew |= image.rows[d].stride & 0xff;
  }
  packed.vectors = divisor(image.slots), packed.height = image.height, packed.run = image.run,
  packed.pitch = image.pitch;
  return packed;
}

batch::Loop pack(const Loop& loop) {
  const i64 step = loop.lanes * loop.warps;
  batch::Loop packed{};
  packed.log_step = log2(step), packed.backwards = loop.src < 0, packed.src = std::abs(loop.src), packed.dst = loop.dst;
  packed.src_step = step * std::abs(loop.src),
  packed.dst_step = step * loop.dst;  // one that does not fit is never made
  packed.lane_shift = log2(loop.first_lane), packed.lane_mask = loop.lanes - 1;
  packed.warp_shift = log2(loop.first_warp / loop.lanes), packed.warp_mask = step - loop.lanes;
  return packed;
}

batch::Axis pack(const Axis& axis) {
  batch::Axis packed{};
  packed.magic = ((1ull << 63) - 1) / axis.tiles + 1, packed.src = axis.src, packed.dst = axis.dst;
  packed.tiles = axis.tiles, packed.step = axis.step, packed.overlap = axis.overlap;
  return packed;
}

class Schedule {
 public:
  // A side is its `Unit` and its `Fields`, in one tuple.
  Schedule(nb::tuple src, nb::tuple dst, nb::handle copies, nb::handle zeros, bool layered)
      : src_(unit(src)), dst_(unit(dst)), src_fields_(fields(src)), dst_fields_(fields(dst)) {
    const std::vector<Box> boxes = to_boxes(copies);
    stages_ = schedule(src_, dst_, boxes, to_boxes(zeros), layered);
    for (const Box& box : boxes) {
      i64 low = box.src, high = box.src;
      for (const Dim& dim : box.dims) (dim.src < 0 ? low : high) += (dim.size - 1) * dim.src;
      low_ = std::min(low_, low), high_ = std::max(high_, high);
    }
    if (boxes.empty()) low_ = high_ = 0;
  }

  nb::list launches(nb::callable resident, bool writes) const {
    nb::list all;
    for (auto stage = writes ? stages_.begin() : stages_.end() - 1; stage != stages_.end(); stage++) {
      std::vector<const Job*> jobs;
      size_t axes = 0;
      for (const Job& job : *stage) {
        if (!writes && job.tile->parts.empty()) continue;
        if (jobs.size() == batch::JOBS || axes + job.grid.size() > batch::AXES)
          all.append(launch(jobs, resident)), jobs.clear(), axes = 0;
        jobs.push_back(&job), axes += job.grid.size();
      }
      if (!jobs.empty()) all.append(launch(jobs, resident));
    }
    return all;
  }

  nb::list jobs() const {
    nb::list all;
    for (const Stage& stage : stages_) {
      for (const Job& job : stage) {
        const Image& image = job.tile->sharing.writing;
        nb::list rows, grid;
        for (const Image::Rows& each : image.rows) rows.append(nb::make_tuple(each.size, each.stride));
        for (const Axis& axis : job.grid) grid.append(nb::make_tuple(axis.tiles, axis.step, axis.overlap, axis.dst));
        all.append(nb::make_tuple(job.dst, image.run, rows, grid));
      }
    }
    return all;
  }

 private:
  static Unit unit(const nb::tuple& side) {
    return {nb::cast<i64>(side[0]), nb::cast<i64>(side[1]), nb::cast<i64>(side[2])};
  }
  static batch::Fields fields(const nb::tuple& side) {
    const auto at = [&](int i) { return nb::cast<int>(side[3 + i]); };
    return {at(0), at(1), at(2), at(3), at(4)};
  }
  static i64 nbytes(const Image& image, Unit unit) { return image.height * image.pitch / unit.per_byte; }

  nb::tuple launch(const std::vector<const Job*>& jobs, const nb::callable& resident) const {
    i64 shared = 0, tiles = 0, blocks = 0;
    for (const Job* job : jobs) {
      const Sharing& sharing = job->tile->sharing;
      shared = std::max(shared, nbytes(sharing.reading, src_) + nbytes(sharing.writing, dst_)), tiles += job->tiles;
    }
    // As few blocks as keep the device full, in whole waves. Each job rounds up, and a block has at most WARP tiles.
    const i64 room = std::max<i64>(nb::cast<i64>(resident(THREADS, shared)) - jobs.size(), 1);
    const i64 each = ceil_div(tiles, room * ceil_div(tiles, room * WARP));

    const int packed = src_.per_byte - 1;
    batch::Batch made{{batch::u64(low_ >> packed), batch::u64((high_ >> packed) + src_.step)},
                      src_fields_,
                      dst_fields_,
                      {0, 1, 2, 3},
                      {},
                      {}};
    for (size_t j = 0, axes = 0; j < jobs.size(); j++) {
      batch::Job& job = made.jobs[j] = pack_job(*jobs[j]);
      job.first_axis = axes, blocks += job.blocks = ceil_div(job.tiles, each);
      for (const Axis& axis : jobs[j]->grid) made.axes[axes++] = pack(axis);
    }
    return nb::make_tuple(nb::bytes(reinterpret_cast<const char*>(&made), sizeof made), blocks, THREADS, shared);
  }

  batch::Job pack_job(const Job& job) const {
    const Tile& tile = *job.tile;
    const auto& [reading, writing, loops] = tile.sharing;
    const bool copies = !tile.parts.empty();
    batch::Job packed{};
    packed.src = job.src, packed.dst = job.dst, packed.reading = pack(copies ? reading : writing),
    packed.writing = pack(writing);
    packed.ends = divisor(std::min(writing.run, 2 * (dst_.sector() - dst_.word)) / dst_.word);
    packed.span = reading.span, packed.tiles = job.tiles, packed.dst_image = nbytes(reading, src_) / VECTOR;
    for (int l = 0; l < TILE_RANK && copies; l++) packed.loops[l] = pack(loops[l]);
    for (const Part& part : tile.parts) {
      batch::Part& own = packed.parts[packed.part_count++];
      own.src = part.src, own.dst = part.dst, std::copy(part.sizes.begin(), part.sizes.end(), own.sizes);
    }
    packed.rank = job.grid.size(), packed.grouped = tile.grouped, packed.blank = tile.blank, packed.halo = tile.halo;
    return packed;
  }

  Unit src_, dst_;
  batch::Fields src_fields_, dst_fields_;
  i64 low_ = std::numeric_limits<i64>::max(), high_ = std::numeric_limits<i64>::min();  // of the source's offsets
  std::vector<Stage> stages_;
};

}  // namespace
}  // namespace cuda

void bind_cuda(nb::module_& m) {
  nb::class_<cuda::Schedule>(m, "CudaSchedule")
      .def(nb::init<nb::tuple, nb::tuple, nb::handle, nb::handle, bool>())
      .def("launches", &cuda::Schedule::launches)
      .def("jobs", &cuda::Schedule::jobs);
}

}  // namespace devaddr
