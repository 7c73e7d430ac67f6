// Runs the tiles of layout/tiling.py: rows in, convert, rows out. Only the middle step knows the dtypes,
// and shapes are data, so one compilation serves a pair of types. kernels.py defines the names in
// capitals that this file does not, and fills the structs.
#include "cast.h"

using namespace cast;

// Division by multiplication: `magic` is 2^(bits - 1) / size, rounded up.
struct Divisor {
  u32 size, magic;
  // Removes the lowest digit of `n`, and returns it.
  CAST_INLINE u32 peel(u32& n) const {
    const u32 whole = n;
    n = __umulhi(2 * n, magic);
    return whole - n * size;
  }
};

// Lengths, strides and addresses count bytes, or nibbles on a packed side.
struct Image {
  struct { Divisor count; u64 stride; } rows[ROW_RANK];
  Divisor slots, words;  // threads to a row when they move vectors, and when they move single words
  u32 height, run, pitch;
  u32 skew;  // the low bits that are set in any stride

  CAST_INLINE u64 offset(u32 row) const {
    u64 sum = 0;
#pragma unroll
    for (int d = 0; d < ROW_RANK - 1; d++) sum += rows[d].count.peel(row) * rows[d].stride;
    return sum + row * rows[ROW_RANK - 1].stride;
  }
};

struct Axis { u64 magic, src, dst; u32 tiles; u16 extent, overlap; };
struct Loop { u16 size, step, src, dst, lane_shift, lane_mask, warp_shift, warp_mask; };

struct Job {
  u64 src, dst;
  u64 span;  // of a tile in the source
  u32 blocks, dst_image;
  Image reading, writing;
  Loop loops[TILE_RANK];
  Axis grid[GRID_RANK];
  u16 rank, grouped, blank, unused;
};
static_assert(sizeof(Job) == JOB_BYTES, "kernels.py packs another layout");

struct Fields { i32 bits, is_signed, mantissa, bias, specials, unused; };

struct Batch {
  u64 low, high;  // the bytes of the source that may be read
  Fields src, dst;
  Job jobs[JOBS];
};

struct Call { u64 dst, src; u32* flag; u32 saturate, parity; };

// ---- Types. Those of 8 bits or fewer are described at run time, so that they share kernels.

template <class T> struct Fixed : T {
  CAST_INLINE Fixed(Fields) {}
};

struct NarrowInt : SmallInt {
  CAST_INLINE NarrowInt(Fields f) : SmallInt(f.bits, f.is_signed) {}
};

template <bool SIGNED> struct NarrowFloat : SmallFloat<u8, SIGNED> {
  CAST_INLINE NarrowFloat(Fields f) : SmallFloat<u8, SIGNED>{f.bits, f.mantissa, f.bias, f.specials} {}
};

// A GPU can branch around the work that only NaN and overflow need.
template <class T> struct Quick : T {
  using T::T;
  template <class V> CAST_INLINE typename T::Raw encode(V given, bool saturate, u32& bad) const {
    const float value = to_odd(given);
    const u32 code = T::nearest(bits<i32>(value) & MAGNITUDE);
    return code <= T::largest() ? T::with_sign(code, value) : T::encode(value, saturate, bad);
  }
};

// The hardware's conversions agree with cast.h on every number in range.
struct Half : Float16 {
  CAST_INLINE float decode(Raw raw) const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(raw));
    return value == value ? value : bits<float>(u32(raw) >> 15 << 31 | INF | 1 << 22);
  }
  template <class V> CAST_INLINE Raw encode(V given, bool saturate, u32& bad) const {
    const float value = to_odd(given);
    if (!(fabsf(value) <= 65504.0f)) return Float16::encode(value, saturate, bad);
    Raw raw;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(raw) : "f"(value));
    return raw;
  }
};

// ---- Memory

template <class Raw, int N> struct alignas(N * sizeof(Raw)) Group { Raw words[N]; };

// How one side is addressed.
template <class T, bool IS_PACKED> struct Side {
  using Type = T;
  using Raw = typename T::Raw;
  static constexpr bool PACKED = IS_PACKED;
  static constexpr u32 WORD = sizeof(Raw), VECTOR = 16 << PACKED, SECTOR = 32 << PACKED;

  template <int N> static CAST_INLINE Group<Raw, N> load(const u8* base, u32 at) {
    if constexpr (PACKED) {
      const u32 nibbles = N == 1 ? base[at / 2] >> at % 2 * 4 : *reinterpret_cast<const u16*>(base + at / 2);
      Group<Raw, N> group;
      for (int i = 0; i < N; i++) group.words[i] = nibbles >> 4 * i & 15;
      return group;
    } else {
      return *reinterpret_cast<const Group<Raw, N>*>(base + at);
    }
  }

  // To shared memory. A lone nibble must find zero there.
  template <int N> static CAST_INLINE void store(u8* base, u32 at, Group<Raw, N> group) {
    if constexpr (PACKED) {
      u32 nibbles = 0;
      for (int i = 0; i < N; i++) nibbles |= (group.words[i] & 15) << 4 * i;
      if (N == 1) atomicOr(reinterpret_cast<u32*>(base) + at / 8, nibbles << at % 8 * 4);
      else *reinterpret_cast<u16*>(base + at / 2) = nibbles;
    } else {
      *reinterpret_cast<Group<Raw, N>*>(base + at) = group;
    }
  }

  template <class P> static CAST_INLINE P* global(u64 at) {
    P* pointer = reinterpret_cast<P*>(at >> PACKED);
    __builtin_assume(__isGlobal(pointer));
    return pointer;
  }

  // The vector that starts `skew` into `low`, and ends in `high`.
  static CAST_INLINE uint4 shifted(uint4 low, uint4 high, u32 skew) {
    const u32 shift = skew * (PACKED ? 4 : 8);
    if (shift & 64) low = {low.z, low.w, high.x, high.y}, high.x = high.z, high.y = high.w;
    if (shift & 32) low = {low.y, low.z, low.w, high.x}, high.x = high.y;
    if (WORD >= 4) return low;
    return {__funnelshift_r(low.x, low.y, shift), __funnelshift_r(low.y, low.z, shift),
            __funnelshift_r(low.z, low.w, shift), __funnelshift_r(low.w, high.x, shift)};
  }
};

using Src = Side<SRC_TYPE, SRC_PACKED>;
using Dst = Side<DST_TYPE, DST_PACKED>;

// ---- The three steps

// Reads the aligned vectors that cover each row. All loads are issued before any is waited for.
CAST_INLINE void read_vectors(const Image& rows, u64 start, u8* image) {
  constexpr int DEPTH = SLOTS / THREADS;
  constexpr u32 IDLE = ~0u;
  uint4 low[DEPTH], high[DEPTH];
  u32 places[DEPTH];  // in the image, with the skew in the low bits
#pragma unroll
  for (int i = 0; i < DEPTH; i++) {
    u32 row = threadIdx.x + i * THREADS;
    const u32 column = rows.slots.peel(row) * Src::VECTOR;
    places[i] = IDLE;
    if (row >= rows.height || column >= rows.run) continue;
    const u64 at = start + rows.offset(row) + column;
    const u32 skew = at % Src::VECTOR;
    const uint4* vectors = Src::global<uint4>(at - skew);
    low[i] = vectors[0];
    if (skew && skew + rows.run - column > Src::VECTOR) high[i] = vectors[1];
    places[i] = row * rows.pitch + column + skew;
  }
#pragma unroll
  for (int i = 0; i < DEPTH; i++) {
    if (places[i] == IDLE) continue;
    if (const u32 skew = places[i] % Src::VECTOR) low[i] = Src::shifted(low[i], high[i], skew);
    reinterpret_cast<uint4*>(image)[places[i] / Src::VECTOR] = low[i];
  }
}

// For the tiles at the ends of the source, where a vector could leave the allocation.
CAST_INLINE void read_words(const Image& rows, u64 start, u8* image) {
#pragma unroll 1
  for (u32 i = threadIdx.x; i < rows.height * rows.words.size; i += THREADS) {
    u32 row = i;
    const u32 column = rows.words.peel(row) * Src::WORD << Src::PACKED;
    const u64 at = start + rows.offset(row) + column;
    const Src::Raw* words = Src::global<Src::Raw>(at);
    Src::Raw word = words[0];
#if SRC_PACKED
    if (at % 2) word = word >> 4 | (column + 1 < rows.run ? words[1] << 4 : 0);
#endif
    *reinterpret_cast<Src::Raw*>(image + ((row * rows.pitch + column) >> Src::PACKED)) = word;
  }
}

struct Converter {
  const Src::Type from;
  const Dst::Type to;
  const u8* __restrict__ src;
  u8* __restrict__ dst;
  bool saturate;
  u32 bad;

  template <int N, int D = TILE_RANK - 1> CAST_INLINE void run(const Loop* loops, u32 in = 0, u32 out = 0) {
    if constexpr (D < 0) {
      const auto given = Src::load<N>(src, in);
      Group<Dst::Raw, N> result;
#pragma unroll
      for (int i = 0; i < N; i++) result.words[i] = to.encode(from.decode(given.words[i]), saturate, bad);
      Dst::store(dst, out, result);
    } else {
      const Loop loop = loops[D];
      u32 i = (threadIdx.x >> loop.lane_shift & loop.lane_mask) | (threadIdx.x >> loop.warp_shift & loop.warp_mask);
#pragma unroll 1
      for (; i < loop.size; i += loop.step) run<N, D - 1>(loops, in + i * loop.src, out + i * loop.dst);
    }
  }
};

// Whole sectors of a row go as vectors. What is left at its ends goes word by word, neighbours together.
CAST_INLINE void write(const Image& rows, u64 start, const u8* image, u32 parity) {
  const bool ragged = (u32(start) | rows.skew | rows.run) % Dst::VECTOR;
  const u32 mask = (ragged ? Dst::SECTOR : Dst::VECTOR) - 1;
  const auto head = [&](u64 at) { return least(-u32(at) & mask, rows.run); };
  const auto body = [&](u64 at) { return (rows.run - head(at)) & ~mask; };

#pragma unroll 1
  for (u32 i = threadIdx.x; i < rows.height * rows.slots.size; i += THREADS) {
    u32 row = i, column = rows.slots.peel(row) * Dst::VECTOR;
    const u64 at = start + rows.offset(row);
    if (column >= body(at)) continue;
    column += head(at);
    const uint4* vectors = reinterpret_cast<const uint4*>(image) + (row * rows.pitch + column) / Dst::VECTOR;
    uint4 vector = vectors[0];
    if (const u32 skew = column % Dst::VECTOR) vector = Dst::shifted(vector, vectors[1], skew);
    *Dst::global<uint4>(at + column) = vector;
  }
  if (!ragged) return;

#pragma unroll 1
  for (u32 i = threadIdx.x; i < rows.height * rows.words.size; i += THREADS) {
    u32 row = i, column = rows.words.peel(row) * Dst::WORD;
    const u64 at = start + rows.offset(row);
    if (column >= head(at)) column += body(at);
    if (column >= rows.run) continue;
    const auto word_at = [&](u32 column) { return Dst::load<1>(image, row * rows.pitch + column).words[0]; };
    Dst::Raw* place = Dst::global<Dst::Raw>(at + column);
#if DST_PACKED
    // Two blocks may each own half of a byte. A launch settles one half of every byte, so neither is lost.
    if ((at + column) % 2 != parity) continue;
    const u32 partner = parity ? column - 1 : column + 1, shift = 4 * parity;
    *place = word_at(column) << shift | (partner < rows.run ? word_at(partner) << (4 - shift) : *place & 0xf0 >> shift);
#else
    *place = word_at(column);
#endif
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) transform(const Call call, const Batch batch) {
  extern __shared__ uint4 shared[];

  u32 block = blockIdx.x, number = 0;
#pragma unroll 1
  while (block >= batch.jobs[number].blocks) block -= batch.jobs[number++].blocks;
  const Job& job = batch.jobs[number];

  u64 src = (call.src << Src::PACKED) + job.src, dst = (call.dst << Dst::PACKED) + job.dst;
#pragma unroll 1
  for (u32 d = 0; d < job.rank; d++) {
    const Axis& axis = job.grid[d];
    const u32 rest = __umul64hi(2 * block, axis.magic), tile = block - rest * axis.tiles;
    const u64 index = u64(tile) * axis.extent - (tile + 1 == axis.tiles ? axis.overlap : 0);
    src += index * axis.src, dst += index * axis.dst, block = rest;
  }

  u8* const src_image = reinterpret_cast<u8*>(shared);
  u8* const dst_image = src_image + job.dst_image;
  if (job.blank) {
#pragma unroll 1
    for (u32 i = threadIdx.x; i < job.writing.height * job.writing.pitch / Dst::VECTOR; i += THREADS)
      reinterpret_cast<uint4*>(dst_image)[i] = {};
  }
  if (job.span) {
    const u64 first = src / Src::VECTOR * 16, last = (src + job.span - 1) / Src::VECTOR * 16;
    if (first >= call.src + batch.low && last + 16 <= call.src + batch.high) read_vectors(job.reading, src, src_image);
    else read_words(job.reading, src, src_image);
    __syncthreads();
    Converter converter{batch.src, batch.dst, src_image, dst_image, call.saturate != 0, 0};
    if (job.grouped) converter.run<GROUP>(job.loops);
    else converter.run<1>(job.loops);
    if (converter.bad && call.flag) *call.flag = 1;
  }
  __syncthreads();
  if (call.dst) write(job.writing, dst, dst_image, call.parity);
}
