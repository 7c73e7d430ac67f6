// Quantizes, dequantizes or measures a scaled tensor. Here a block is the values that share a scale, and a CUDA block
// is a CTA. A CTA takes a region of whole blocks, which regions.py chooses, through three steps:
//
//   1. Merge the extent of each chunk of values into a table in shared memory, which has an entry for each block.
//   2. A thread for each block finds or reads its scale and its zero point, and puts them in the table.
//   3. Convert each chunk by its entry.
//
// A chunk is what a thread loads at once. A tile is up to DEPTH chunks for each thread, and stays in shared memory
// from step 1 to step 3. The scheme is compiled in, and shapes are data. scaled.py defines the macros and fills `Job`.
#include "common.cuh"
#include "scaled.h"
#include "shortcut.cuh"

// ---- Parameters. Strides and addresses count bytes, or nibbles in a packed operand.

enum Kernel { QUANTIZE, DEQUANTIZE, MEASURE };
enum TensorFactor { NO_FACTOR, SCALE, DIVISOR };

constexpr bool FINDS_SCALES = RULE >= 0, MEASURES = FINDS_SCALES || KERNEL == MEASURE;

// As `Divisor`, for any number below 2^31: `magic` is 2^63 / size, rounded up.
struct WideDivisor {
  u64 size, magic;
  CAST_INLINE u32 peel(u32& n) const {
    const u32 before = n;
    n = __umul64hi(2 * n, magic);
    return before - n * u32(size);
  }
};

struct Axis {
  WideDivisor regions, tiles;             // in the tensor; in a region
  u64 size, region, blocks;               // elements in the tensor and in a region; blocks in the tensor
  u64 real, values, scales, zero_points;  // strides
  Divisor entries, block;                 // blocks in a region; elements in one, with a magic of 0 if it is alone
  u32 entry_stride, tile;
  u32 shift, mask;  // the bits of a thread's number that give its place along the axis
};

struct Job {
  Axis axes[3];
  u64 real_step, values_step;  // from one of a thread's chunks to the next
  Divisor block;               // this and the next two are those of the axis that the steps go along
  u32 entry_stride, axis;
  u32 log_step, depth;
  u32 tiles, entries;  // in a region
  u32 width;           // of a chunk, in elements
  u32 by_column;       // each element of a chunk is in a block of its own
  u32 lanes;           // a power of two: so many neighbouring threads are in the same block
  u32 saturate;
};
static_assert(sizeof(Job) == JOB_BYTES, "scaled.py packs another layout");

struct Call {
  u64 real, values, scales, zero_points;
  const float* factor;
  u32* flag;
};

// ---- Operands

template <class T, bool PACKED> struct Operand {
  using Raw = typename T::Raw;
  static constexpr int BITS = PACKED ? 4 : 8 * sizeof(Raw);

  static CAST_INLINE u64 address(u64 pointer) { return pointer << PACKED; }
  static CAST_INLINE void* pointer(u64 at) { return __cvta_global_to_generic(at >> PACKED); }

  static CAST_INLINE Raw load(u64 at) {
    if constexpr (PACKED) return *static_cast<const u8*>(pointer(at)) >> at % 2 * 4 & 15;
    else return *static_cast<const Raw*>(pointer(at));
  }
  static CAST_INLINE void store(u64 at, Raw raw) {
    if constexpr (PACKED) write_nibble(at, raw & 15);
    else *static_cast<Raw*>(pointer(at)) = raw;
  }
};

using Real = Operand<REAL_TYPE, false>;
using Values = Operand<VALUES_TYPE, VALUES_PACKED>;
using Scales = Operand<SCALES_TYPE, SCALES_PACKED>;
using ZeroPoints = Operand<VALUES_TYPE, ZERO_POINTS_PACKED>;

CAST_INLINE REAL_TYPE real_type() { return {}; }
CAST_INLINE VALUES_TYPE values_type() { return make<VALUES_TYPE>(VALUES_FIELDS); }
CAST_INLINE SCALES_TYPE scales_type() { return make<SCALES_TYPE>(SCALES_FIELDS); }

// N neighbouring elements of an operand, as they lie in memory.
template <class O, int N> struct Chunk {
  using Raw = typename O::Raw;
  using Memory = typename Word<N * O::BITS / 8>::Type;
  static constexpr int PER_WORD = N * O::BITS < 32 ? N : 32 / O::BITS, WORDS = N / PER_WORD;
  u32 words[WORDS];

  static CAST_INLINE Chunk of(Memory memory) {
    if constexpr (WORDS == 1) return {memory};
    else return bits<Chunk>(memory);
  }
  CAST_INLINE Memory memory() const {
    if constexpr (WORDS == 1) return words[0];
    else return bits<Memory>(*this);
  }
  static CAST_INLINE Memory load(u64 at) {
    if constexpr (N * O::BITS < 8) return O::load(at);
    else return *static_cast<const Memory*>(O::pointer(at));
  }
  CAST_INLINE void store(u64 at) const { *static_cast<Memory*>(O::pointer(at)) = memory(); }

  CAST_INLINE Raw get(int i) const {
    u32 word = words[0];
#pragma unroll
    for (int w = 1; w < WORDS; w++)
      word = choose(i / PER_WORD == w, words[w], word);  // an index would need local memory
    if constexpr (O::BITS == 32) return bits<Raw>(word);
    else return word >> i % PER_WORD * O::BITS & ((1 << O::BITS) - 1);
  }
};

// ---- The table

// The greatest bits of 0 and some real values, each at the top of a word. As signed numbers, they give the greatest
// value, and as unsigned numbers the least, if that is negative. NaN and infinity lie beyond all others.
struct Maxima {
  i32 as_signed;
  u32 as_unsigned;

  CAST_INLINE void merge(Maxima other) {
    as_signed = max(as_signed, other.as_signed), as_unsigned = max(as_unsigned, other.as_unsigned);
  }
  CAST_INLINE void merge_into(Maxima& to) const {
    atomicMax(&to.as_signed, as_signed), atomicMax(&to.as_unsigned, as_unsigned);
  }
  static CAST_INLINE float value(u32 word) {
    if constexpr (Real::BITS == 32) return bits<float>(word);
    else return Shortcut{}.decode(real_type(), Real::Raw(word >> 16));
  }
};

union Entry {
  struct {
    Maxima maxima;
    u32 has_special;  // only of MEASURE, which keeps NaN and infinity out of the maxima
  } measured;         // after step 1
  struct {
    float scale, zero_point;  // the scale has the tensor's factor in it
    float reciprocal;         // for `divide`; NaN if that might fail in the block
  } scaling;                  // after step 2
};

extern __shared__ uint4 shared[];  // the tile, then the table

// Where a chunk spans blocks, a gap after every 32 entries keeps its threads out of each other's banks.
template <int BLOCKS> CAST_INLINE Entry* entry(const Job& job, u32 number) {
  return reinterpret_cast<Entry*>(shared + job.depth * CTA_SIZE) + (number + (BLOCKS > 1 ? number / 32 : 0));
}

CAST_INLINE bool is_finite(float x) { return fabsf(x) <= 0x1.fffffep127f; }

CAST_INLINE scaled::Extent extent_of(const Entry& entry) {
  const Maxima maxima = entry.measured.maxima;
  const float low = i32(maxima.as_unsigned) < 0 ? Maxima::value(maxima.as_unsigned) + 0 : 0;  // never -0
  const float high = Maxima::value(maxima.as_signed);
  const bool has_special = KERNEL == MEASURE ? entry.measured.has_special : !is_finite(low) | !is_finite(high);
  return {low, high, has_special ? bits<float>(scaled::QUIET_NAN) : 0};
}

// The bits of `x / scale`: a product with the rounded reciprocal, corrected once by its remainder, is correctly
// rounded (Brisebarre, Muller and Raina, 2004). With a scale between 2^-64 and 2^64, a step can underflow only
// for a quotient that is stored as zero, and its sign is kept. Any other failure gives NaN or infinity.
CAST_INLINE float divide(float x, float scale, float reciprocal) {
  const float rough = x * reciprocal;
  return __fmaf_rn(-__fmaf_rn(scale, rough, -x), reciprocal, rough);
}

// The bits of each field of an extent grow with its magnitude.
CAST_INLINE void widen(float& field, float value) { atomicMax(reinterpret_cast<u32*>(&field), bits<u32>(value)); }

// The region's number along each axis.
struct Region {
  u32 index[3];
  CAST_INLINE Region(const Job& job) {
    u32 n = blockIdx.x;
    index[2] = job.axes[2].regions.peel(n), index[1] = job.axes[1].regions.peel(n), index[0] = n;
  }
};

// Step 2, for one block.
CAST_INLINE void settle(const Job& job, const Call& call, const Region& region, scaled::Factor factor, u32 number,
                        Entry& own) {
  u64 scale_at = Scales::address(call.scales), zero_point_at = ZeroPoints::address(call.zero_points);
  bool exists = true;
#pragma unroll
  for (int d = 2; d >= 0; d--) {
    const Axis& axis = job.axes[d];
    const u64 index = u64(region.index[d]) * axis.entries.size + (d ? axis.entries.peel(number) : number);
    exists &= index < axis.blocks, scale_at += index * axis.scales, zero_point_at += index * axis.zero_points;
  }
  if (!exists) return;
  if constexpr (KERNEL == MEASURE) {
    const scaled::Extent extent = extent_of(own);
    auto& result = *static_cast<scaled::Extent*>(Scales::pointer(scale_at));
    if (gridDim.y == 1) result = extent;
    else widen(result.low, extent.low), widen(result.high, extent.high), widen(result.special, extent.special);
    return;
  }
  float scale, zero_point = 0, amax = 0;
  if constexpr (FINDS_SCALES) {
    const auto rule = scaled::Rule(RULE);
    const scaled::Extent extent = extent_of(own);
    const scaled::Limits limits = scaled::limits(values_type());
    const auto found = scaled::find_scale(rule, extent, limits, scales_type(), factor);
    Scales::store(scale_at, found.raw);
    scale = factor.apply(scales_type().decode(found.raw));
    if (ZERO_POINTS) {
      const float wanted = scaled::find_zero_point(rule, extent, limits, {scale}, found.is_usable);
      const Values::Raw raw = scaled::quantize(wanted, 0, values_type());
      ZeroPoints::store(zero_point_at, raw);
      zero_point = values_type().decode(raw);
    }
    amax = fmaxf(-extent.low, extent.high) + extent.special;
    if (amax == 0 && scale > 0) scale = 1;  // zeros may get a scale too small for `divide`
  } else {
    scale = factor.apply(scales_type().decode(Scales::load(scale_at)));
    if (ZERO_POINTS) zero_point = values_type().decode(ZeroPoints::load(zero_point_at));
  }
  const bool divides = scale >= 0x1p-64f && scale <= 0x1p64f && amax <= 0x1p60f && is_finite(zero_point);
  own.scaling = {scale, zero_point, KERNEL == QUANTIZE && divides ? 1 / scale : bits<float>(scaled::QUIET_NAN)};
}

// ---- A word of elements from quotients that are not NaN, as `scaled::quantize` gives them

template <int N, class T> CAST_INLINE u32 pack(T type, const float* quotients, const float* zero_points) {
  const scaled::Limits limits = scaled::limits(type);
  u32 word = 0;
#pragma unroll
  for (int i = 0; i < N; i++) {
    // From 2^23 on, floats are whole numbers, and their low bits are those of the integer.
    const float whole = quotients[i] + 0x1.8p23f - (0 - zero_points[i]);
    const float clamped = fminf(fmaxf(whole, limits.low + 0x1.8p23f), limits.high + 0x1.8p23f);
    word = __funnelshift_r(word, bits<u32>(clamped), Values::BITS);
  }
  return word >> (32 - N * Values::BITS) & ~0u / ((1 << Values::BITS) - 1) * u32(limits.high - limits.low);
}

template <int N> CAST_INLINE u32 pack(Float8 type, const float* quotients, const float* zero_points) {
  float shifted[N];
#pragma unroll
  for (int i = 0; i < N; i++) shifted[i] = quotients[i] - (0 - zero_points[i]);
  return pack_floats<Values::BITS, N>(type, shifted);
}

// ---- Steps 1 and 3

constexpr u32 RIVALS = 4;  // so many threads of a warp may update one entry, which is cheaper than more shuffles

template <bool FIRST, class A, class B> struct Either {
  using Type = A;
};
template <class A, class B> struct Either<false, A, B> {
  using Type = B;
};

// One thread's chunks of a tile. Each has N elements, which lie in one block or in N.
template <int N, int BLOCKS> struct Share {
  using In = Chunk<Either<KERNEL == DEQUANTIZE, Values, Real>::Type, N>;
  const Job& job;
  u64 real, values;  // where the first chunk lies
  u32 first_entry;   // of the first block on the axis of the steps
  u32 start, count;  // the first chunk's place on that axis; how many chunks lie within the region

  CAST_INLINE typename In::Memory& held(u32 turn) const {
    return reinterpret_cast<typename In::Memory*>(shared)[turn * CTA_SIZE + threadIdx.x];
  }
  CAST_INLINE Entry* entries(u32 turn) const {
    return entry<BLOCKS>(job, first_entry + job.block.quotient(start + (turn << job.log_step)) * job.entry_stride);
  }

  // Brings a tile to shared memory. All loads are issued before any is waited for.
  CAST_INLINE void fetch(const Call& call, const Region& region, u32 tile) {
    real = call.real, values = Values::address(call.values), first_entry = 0, count = job.depth;
#pragma unroll
    for (int d = 2; d >= 0; d--) {
      const Axis& axis = job.axes[d];
      const u32 in_tile = (threadIdx.x >> axis.shift & axis.mask) * (d == 2 ? N : 1);
      const u64 corner = region.index[d] * axis.region;
      const u64 at = corner + u64(d ? axis.tiles.peel(tile) : tile) * axis.tile + in_tile;
      const i64 left = least(corner + axis.region, axis.size) - at;
      real += at * axis.real, values += at * axis.values;
      if (d != job.axis) first_entry += axis.block.quotient(in_tile) * axis.entry_stride;
      else start = in_tile, count = least<u64>(count, ((left - 1) >> job.log_step) + 1);
      if (left <= 0) count = 0;
    }
    typename In::Memory chunks[DEPTH] = {};
    u64 at = KERNEL == DEQUANTIZE ? values : real;
#pragma unroll
    for (u32 turn = 0; turn < DEPTH; turn++) {
      if (turn < count) chunks[turn] = In::load(at);
      keep(at += KERNEL == DEQUANTIZE ? job.values_step : job.real_step);
    }
#pragma unroll
    for (u32 turn = 0; turn < DEPTH; turn++)
      if (turn < job.depth) held(turn) = chunks[turn];
  }
  CAST_INLINE u64 real_at(u32 turn) const { return real + turn * job.real_step; }
  CAST_INLINE u64 values_at(u32 turn) const { return values + turn * job.values_step; }

  // Chunks outside the region are zeros, which change no maximum, so all threads of a warp can shuffle.
  CAST_INLINE void measure() const {
    const u32 together = job.block.magic ? 1 : job.depth;  // so many of a thread's chunks lie in the same blocks
    const bool leads = (threadIdx.x & (job.lanes - 1)) < RIVALS;
#pragma unroll 1
    for (u32 first = 0; first < job.depth; first += together) {
      Maxima maxima[BLOCKS] = {};
      u32 turn = first, specials = 0;
#pragma unroll 1
      do {
        const In chunk = In::of(held(turn));
#pragma unroll
        for (int i = 0; i < N; i++) {
          u32 word = chunk.words[i / In::PER_WORD] << (32 - Real::BITS * (i % In::PER_WORD + 1));
          if (KERNEL == MEASURE && !is_finite(Maxima::value(word))) specials |= 1 << i % BLOCKS, word = 0;
          maxima[i % BLOCKS].merge({i32(word), word});
        }
      } while (++turn < first + together);
#pragma unroll 1
      for (u32 lane = RIVALS; BLOCKS == 1 && lane < job.lanes; lane *= 2) {
        const auto [as_signed, as_unsigned] = maxima[0];
        maxima[0].merge({__shfl_xor_sync(~0u, as_signed, lane), __shfl_xor_sync(~0u, as_unsigned, lane)});
      }
      Entry* const to = entries(first);
#pragma unroll
      for (int i = 0; i < BLOCKS; i++) {
        if (leads && first < count) maxima[i].merge_into(to[i].measured.maxima);
        if (specials >> i & 1) atomicOr(&to[i].measured.has_special, 1);
      }
    }
  }

  // These two return whether a value overflowed.
  CAST_INLINE bool quantize() const {
    using Out = Chunk<Values, N>;
    bool bad = false;
#pragma unroll 1
    for (u32 turn = 0; turn < count; turn++) {
      const In chunk = In::of(held(turn));
      const Entry* const table = entries(turn);
      float quotients[N], zero_points[N];
      bool ordinary = true;
#pragma unroll
      for (int i = 0; i < N; i++) {
        const auto by = table[i % BLOCKS].scaling;
        quotients[i] = divide(Shortcut{}.decode(real_type(), chunk.get(i)), by.scale, by.reciprocal);
        zero_points[i] = ZERO_POINTS ? by.zero_point : 0;
        ordinary &= is_finite(FINDS_SCALES ? by.reciprocal : quotients[i]);
      }
      Out result;
      if (ordinary) {
#pragma unroll
        for (int i = 0; i < N; i += Out::PER_WORD)
          result.words[i / Out::PER_WORD] = pack<Out::PER_WORD>(values_type(), quotients + i, zero_points + i);
      } else {
        u64 codes = 0;
#pragma unroll 1
        for (int i = 0; i < N; i++) {
          const auto by = table[i % BLOCKS].scaling;
          const float x = real_type().decode(chunk.get(i));
          const u8 code = scaled::quantize(scaled::Divisor{by.scale}(x), by.zero_point, values_type());
          bad |= !is_finite(x), codes |= u64(code) << i * Values::BITS;
        }
        result = bits<Out>(codes);
      }
      if constexpr (N * Values::BITS < 8) held(turn) = result.words[0];
      else result.store(values_at(turn));
    }
    if constexpr (N * Values::BITS < 8) write_nibbles();
    return bad;
  }

  // Of two lanes with the halves of a byte, the first writes it.
  CAST_INLINE void write_nibbles() const {
    const u32 row_mask = job.axes[2].mask & 31, lane = threadIdx.x & row_mask;
#pragma unroll 1
    for (u32 turn = 0; turn < job.depth; turn++) {
      constexpr u32 ABSENT = 16;
      const u32 own = turn < count ? u32(held(turn)) : ABSENT, next = __shfl_down_sync(~0u, own, 1);
      const u64 at = values_at(turn);
      if (own == ABSENT) continue;
      if (at % 2 ? lane == 0 : lane == row_mask || next == ABSENT) write_nibble(at, own);
      else if (at % 2 == 0) *static_cast<u8*>(Values::pointer(at)) = own | next << 4;
    }
  }

  CAST_INLINE bool dequantize() const {
    Shortcut shortcut{job.saturate != 0};
#pragma unroll 1
    for (u32 turn = 0; turn < count; turn++) {
      const In chunk = In::of(held(turn));
      const Entry* const table = entries(turn);
      float results[N];
      shortcut.rare = false;
#pragma unroll
      for (int i = 0; i < N; i++) {
        const auto by = table[i % BLOCKS].scaling;
        results[i] = (shortcut.decode(values_type(), chunk.get(i)) - (ZERO_POINTS ? by.zero_point : 0)) * by.scale;
        if (Real::BITS == 32) shortcut.rare |= results[i] != results[i];
      }
      using Memory = typename Chunk<Real, N>::Memory;
      *static_cast<Memory*>(Real::pointer(real_at(turn))) = bits<Memory>(shortcut.encode_all(real_type(), results));
      if (!shortcut.rare) continue;
#pragma unroll 1
      for (int i = 0; i < N; i++) {
        const auto by = table[i % BLOCKS].scaling;
        const float x = scaled::dequantize(values_type().decode(chunk.get(i)), by.zero_point, by.scale);
        Real::store(real_at(turn) + i * sizeof(Real::Raw), real_type().encode(x, job.saturate, shortcut.bad));
      }
    }
    return shortcut.bad;
  }
};

// The CTAs along y share a region's tiles. If there are several, `settle` of MEASURE merges into what is there.
template <int N, int BLOCKS> CAST_INLINE void run(const Job& job, const Call& call) {
  const Region region(job);
  const scaled::Factor factor{FACTOR == NO_FACTOR ? 1 : *call.factor, FACTOR == DIVISOR};
  Share<N, BLOCKS> share{job};
  u32 tile = blockIdx.y;
  if constexpr (MEASURES) {
#pragma unroll 1
    for (u32 i = threadIdx.x; i < job.entries; i += CTA_SIZE) entry<BLOCKS>(job, i)->measured = {};
    __syncthreads();
#pragma unroll 1
    for (u32 next = tile; next < job.tiles; next += gridDim.y) share.fetch(call, region, tile = next), share.measure();
    __syncthreads();
  } else {
    share.fetch(call, region, tile);
  }
#pragma unroll 1
  for (u32 i = threadIdx.x; i < job.entries; i += CTA_SIZE)
    settle(job, call, region, factor, i, *entry<BLOCKS>(job, i));
  if (KERNEL == MEASURE || !call.values) return;
  __syncthreads();

  // The tile in shared memory comes first. After step 1 the others follow backwards, while the cache has them.
  bool bad = false;
#pragma unroll 1
  while (true) {
    if constexpr (KERNEL == DEQUANTIZE) bad |= share.dequantize();
    else bad |= share.quantize();
    tile += MEASURES ? -gridDim.y : gridDim.y;
    if (tile >= job.tiles) break;
    share.fetch(call, region, tile);
  }
  if (bad && call.flag) *call.flag = 1;
}

extern "C" __global__ void __launch_bounds__(CTA_SIZE, 4)
    convert_scaled(const Call call, const __grid_constant__ Job job) {
  constexpr int WIDTH = 128 / Real::BITS;
  if (job.width == 1) run<1, 1>(job, call);
  else if (job.by_column) run<WIDTH, WIDTH>(job, call);
  else run<WIDTH, 1>(job, call);
}
