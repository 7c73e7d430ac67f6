// The parameter of transform.cu, which native/ fills. Lengths, strides and addresses count bytes, or nibbles on a
// packed side.
#pragma once

namespace batch {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

constexpr int THREADS = 256;        // in a block
constexpr int SLOTS = 4 * THREADS;  // the most vectors in an image
constexpr int ROW_RANK = 3, TILE_RANK = 4;
constexpr int PARTS = 3;              // the most boxes in a tile
constexpr int JOBS = 13, AXES = 27;  // with a `Call`, they fill the 4 KiB of parameters that every driver accepts

// Division by multiplication: `magic` is 2^31 / size, rounded up.
struct Divisor {
  u32 size, magic;
#ifdef __CUDACC__
  __device__ u32 quotient(u32 n) const { return __umulhi(2 * n, magic); }
  // Removes the lowest digit of `n`, and returns it.
  __device__ u32 peel(u32& n) const {
    const u32 before = n;
    n = quotient(n);
    return before - n * size;
  }
#endif
};

// A row of the dtype table.
struct Fields { int bits, is_signed, mantissa, bias, specials; };

struct Image {
  struct { Divisor count; u32 stride; } rows[ROW_RANK];
  Divisor vectors;  // threads to a row
  u16 height, run, pitch;
  u16 skew;  // the low bits that are set in any stride
};

struct Axis { u64 magic, src, dst; u32 tiles; u16 step, overlap; };  // magic: 2^63 / tiles, rounded up
struct Loop {
  u8 log_step, backwards;
  u16 src, dst, src_step, dst_step;
  u8 lane_shift, lane_mask, warp_shift, warp_mask;
};
struct Part { u16 src, dst, sizes[TILE_RANK]; };

struct Job {
  u64 src, dst;
  Image reading, writing;
  Divisor ends;  // threads to a row of the destination, one for each word that its ends may have
  u32 span;      // of a tile in the source; 0 for zeros
  u32 tiles, blocks;
  Loop loops[TILE_RANK];
  Part parts[PARTS];
  u16 dst_image;  // where it starts, in vectors
  u8 first_axis, rank, part_count, grouped, blank, halo;
};

struct Bounds { u64 low, high; };  // in bytes

struct Batch {
  Bounds readable;  // counted from the source's pointer
  Fields src, dst;
  u16 counting[4];  // 0, 1, 2, 3. From constants, the compiler would make a chain of sums in each thread
  Job jobs[JOBS];
  Axis axes[AXES];
};

}  // namespace batch
