// Runs the tiles of backends/cuda/native/: rows in, convert, rows out. Only the middle step knows the dtypes,
// and shapes are data, so one compilation serves a pair of types. A block takes many tiles of one shape,
// so each thread works out its places in a tile once. kernels.py defines the macros.
#include "common.cuh"
#include "shortcut.cuh"

using namespace batch;

// The compiler fetches only the words that a shift needs, in several narrow loads.
CAST_INLINE uint4 whole(uint4 v) { return keep(v.x, v.y, v.z, v.w), v; }

// ---- Places. As in batch.h, lengths, strides and addresses count bytes, or nibbles on a packed side.

// The part of a row that one thread moves.
struct Slot {
  static constexpr u32 IDLE = 0xffff0000;  // a column past every row
  u32 offset;                              // in memory
  u32 halves;                              // the next two, in one register
  CAST_INLINE u32 column() const { return halves >> 16; }
  CAST_INLINE u32 place() const { return halves & 0xffff; }  // in the image
  CAST_INLINE u32 row() const { return offset - column(); }  // where the row starts in memory
};

// What thread `n` moves, when `threads` share a row of the image and each takes `length` of it.
CAST_INLINE Slot slot_of(const Image& image, u32 n, Divisor threads, u32 length) {
  const u32 column = threads.peel(n) * length;
  Slot slot{column, n < image.height ? column << 16 | (n * image.pitch + column) : Slot::IDLE};
#pragma unroll
  for (int d = 0; d < ROW_RANK; d++)
    slot.offset += (d + 1 < ROW_RANK ? image.rows[d].count.peel(n) : n) * image.rows[d].stride;
  return slot;
}

// A distance along a loop in the source, which may run backwards.
CAST_INLINE u32 directed(const Loop& loop, u32 distance) { return loop.backwards ? -distance : distance; }

// With a table, the batch runs once for each page. Its blocks are numbered along x, and the pages along y and z.
struct Page { u64 src, dst; };
struct Call { u64 dst, src; u32* flag; const Page* table; u32 pages, saturate; };
static_assert(sizeof(Call) + sizeof(Batch) <= 4096, "older drivers accept no more");

// How the rows of a tile are moved. Those AT_EDGE lie so near an end of the source that a vector could leave it.
enum Access : u16 { NO_ACCESS, ALIGNED_ROWS, RAGGED_ROWS, AT_EDGE };

// Where a tile starts, and which ends of its rows no neighbour writes.
struct Start { u64 src, dst; Access reads, writes; u16 heads, tails; };

// ---- Types. Those narrower than 16 bits are described at run time, so that they share kernels. The exceptions
// are the two destinations that a GPU may have an instruction for.

// Descriptions take registers: past a weight of 1, a third block on each multiprocessor would spill.
template <class T> constexpr int weight = 0;
template <> constexpr int weight<SmallInt> = 1;
template <> constexpr int weight<Float8> = 1;
template <> constexpr int weight<UFloat8> = 2;

// ---- Memory

// How one side is addressed.
template <class T, bool IS_PACKED> struct Side {
  using Type = T;
  using Raw = typename T::Raw;
  static constexpr bool PACKED = IS_PACKED;
  static constexpr u32 WORD = sizeof(Raw), VECTOR = 16 << PACKED, SECTOR = 32 << PACKED;
  template <int N> using Whole = typename Word<N * WORD>::Type;  // or the compiler takes groups apart

  template <int N> static CAST_INLINE Group<Raw, N> load(const u8* base, u32 at) {
    if constexpr (PACKED) {
      const u32 nibbles = N == 1   ? base[at / 2] >> at % 2 * 4
                          : N == 2 ? base[at / 2]
                                   : *reinterpret_cast<const u16*>(base + at / 2);
      Group<Raw, N> group;
      for (int i = 0; i < N; i++) group.words[i] = nibbles >> 4 * i & 15;
      return group;
    } else {
      return bits<Group<Raw, N>>(*reinterpret_cast<const Whole<N>*>(base + at));
    }
  }

  // A lone nibble must find zero there.
  template <int N> static CAST_INLINE void store(u8* base, u32 at, Group<Raw, N> group) {
    if constexpr (PACKED) {
      u32 nibbles = 0;
      for (int i = 0; i < N; i++) nibbles |= (group.words[i] & 15) << 4 * i;
      if (N == 1) atomicOr(reinterpret_cast<u32*>(base) + at / 8, nibbles << at % 8 * 4);
      else if (N == 2) base[at / 2] = nibbles;
      else *reinterpret_cast<u16*>(base + at / 2) = nibbles;
    } else {
      *reinterpret_cast<Whole<N>*>(base + at) = bits<Whole<N>>(group);
    }
  }

  template <class P> static CAST_INLINE P* global(u64 at) {
    return static_cast<P*>(__cvta_global_to_generic(at >> PACKED));
  }

  // Whether the aligned vectors that hold a range may all be read.
  static CAST_INLINE bool covered(u64 at, u32 length, Bounds bounds) {
    return at / VECTOR * 16 >= bounds.low && (at + length - 1) / VECTOR * 16 + 16 <= bounds.high;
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

// A thread's part in moving one image from or to global memory.
template <class S> struct Rows {
  static constexpr int DEPTH = SLOTS / THREADS;
  const Image& image;
  uint4* const vectors;
  Slot slots[DEPTH];

  CAST_INLINE Rows(const Image& image, uint4* vectors) : image(image), vectors(vectors) {
#pragma unroll
    for (int i = 0; i < DEPTH; i++) slots[i] = slot_of(image, threadIdx.x + i * THREADS, image.vectors, S::VECTOR);
  }

  CAST_INLINE void keep_slots() {
#pragma unroll
    for (Slot& slot : slots) keep(slot.offset, slot.halves);
  }

  CAST_INLINE u8* bytes() const { return reinterpret_cast<u8*>(vectors); }

  CAST_INLINE void clear() const {
#pragma unroll 1
    for (u32 i = threadIdx.x; i < u32(image.height) * image.pitch / S::VECTOR; i += THREADS) vectors[i] = {};
  }

  CAST_INLINE bool busy(int i) const { return slots[i].halves < u32(image.run) << 16; }
  CAST_INLINE uint4& shared(int i) const {
    return *reinterpret_cast<uint4*>(bytes() + (slots[i].place() >> S::PACKED));
  }
  CAST_INLINE u64 address(u64 start, int i) const { return start + slots[i].offset; }

  // Reads the aligned vectors that cover each row. All loads are issued before any is waited for.
  template <bool ALIGNED> CAST_INLINE void read(u64 start) const {
    uint4 low[DEPTH] = {}, high[DEPTH] = {};  // left unset, they would hold registers from tile to tile
    const auto skew = [&](int i) { return ALIGNED ? 0 : u32(address(start, i)) % S::VECTOR; };
#pragma unroll
    for (int i = 0; i < DEPTH; i++) {
      const uint4* from = S::template global<uint4>(address(start, i) - skew(i));
      if (busy(i)) low[i] = from[0];
      if (skew(i) && slots[i].column() + S::VECTOR < image.run + skew(i)) high[i] = from[1];
    }
#pragma unroll
    for (int i = 0; i < DEPTH; i++)
      if (busy(i)) shared(i) = ALIGNED ? low[i] : S::shifted(low[i], whole(high[i]), skew(i));
  }

  // For the tiles at the ends of the source, where a vector could leave the allocation.
  CAST_INLINE void read_within(u64 start, Bounds bounds) const {
#pragma unroll 1
    for (u32 i = threadIdx.x; i < image.height * image.vectors.size; i += THREADS) {
      const Slot slot = slot_of(image, i, image.vectors, S::VECTOR);
      const u64 at = start + slot.offset, end = bounds.high << S::PACKED;
      if (slot.column() >= image.run || at >= end) continue;  // the box around a tile's parts may pass the end
      const u32 length = least<u64>(least(image.run - slot.column(), S::VECTOR), end - at), skew = at % S::VECTOR;
      if (S::covered(at, length, bounds)) {
        const uint4* from = S::template global<uint4>(at - skew);
        vectors[slot.place() / S::VECTOR] = S::shifted(whole(from[0]), whole(from[skew + length > S::VECTOR]), skew);
        continue;
      }
#pragma unroll 1
      for (u32 done = 0; done < length; done += S::WORD << S::PACKED) {
        const auto* from = S::template global<typename S::Raw>(at + done);
        auto word = from[0];
        if constexpr (S::PACKED)
          if (at % 2) word = word >> 4 | (done + 1 < length ? from[1] << 4 : 0);
        *reinterpret_cast<typename S::Raw*>(bytes() + ((slot.place() + done) >> S::PACKED)) = word;
      }
    }
  }

  CAST_INLINE void write(u64 start) const {
#pragma unroll
    for (int i = 0; i < DEPTH; i++) {
      u64 at = address(start, i);
      keep(at);  // or the compiler branches around the sum
      if (busy(i)) *S::template global<uint4>(at) = shared(i);
    }
  }

  // The whole sectors of a row go as vectors. What is left at its ends goes by words, neighbours together.
  CAST_INLINE void write_ragged(const Start& tile, Divisor ends) const {
    const u64 start = tile.dst;
    const auto head = [&](Slot slot) { return least<u32>(-u32(start + slot.row()) % S::SECTOR, image.run); };
    const auto body = [&](Slot slot) { return (image.run - head(slot)) & -S::SECTOR; };
#pragma unroll
    for (const Slot& slot : slots) {
      if (slot.column() >= body(slot)) continue;
      const uint4* from = vectors + (slot.place() + head(slot)) / S::VECTOR;
      const u32 skew = head(slot) % S::VECTOR;
      *S::template global<uint4>(start + slot.offset + head(slot)) =
          S::shifted(whole(from[0]), whole(from[skew != 0]), skew);
    }
    const bool heads = tile.heads, tails = tile.tails;
    if (!heads && !tails) return;
#pragma unroll 1
    for (u32 i = threadIdx.x; i < image.height * ends.size; i += THREADS) {
      const Slot slot = slot_of(image, i, ends, S::WORD);
      const bool first = slot.column() < head(slot);
      const u32 jump = first ? 0 : body(slot), column = slot.column() + jump;
      if (column >= image.run || !(first ? heads : tails)) continue;
      const auto word = [&](i32 move) { return S::template load<1>(bytes(), slot.place() + jump + move).words[0]; };
      const u64 at = start + slot.offset + jump;
      auto* to = S::template global<typename S::Raw>(at);
      if constexpr (!S::PACKED) *to = word(0);
      else if (at % 2 ? column == 0 : column + 1 == image.run) write_nibble(at, word(0));
      else if (at % 2 == 0) *to = word(0) | word(1) << 4;
    }
  }
};

// The places in both images that one thread converts, of one part.
struct Share {
  const Loop* loops;
  u32 first_in, first_out, trips[TILE_RANK], busy = true;

  CAST_INLINE Share(const Loop* loops, const Part& part) : loops(loops), first_in(part.src), first_out(part.dst) {
#pragma unroll
    for (int d = 0; d < TILE_RANK; d++) {
      const Loop& loop = loops[d];
      const u32 i = (threadIdx.x >> loop.lane_shift & loop.lane_mask) |
                    (threadIdx.x >> loop.warp_shift & loop.warp_mask);
      first_in += directed(loop, i * loop.src), first_out += i * loop.dst, busy &= i < part.sizes[d];
      keep(trips[d] = ((part.sizes[d] - 1 - i) >> loop.log_step) + 1);
    }
    keep(first_in, first_out, busy);
  }

  // Calls `visit` where each run of the innermost loop starts.
  template <class F> CAST_INLINE void runs(F visit) const { nest<TILE_RANK - 1>(visit, first_in, first_out); }

  template <int D, class F> CAST_INLINE void nest(F visit, u32 in, u32 out) const {
    u32 left = trips[D];
#pragma unroll 1
    while (true) {
      if constexpr (D > 1) nest<D - 1>(visit, in, out);
      else visit(in, out);
      if (!--left) break;
      in += directed(loops[D], loops[D].src_step), out += loops[D].dst_step;
    }
  }
};

// How far in shared memory each of GROUP trips of the innermost loop lies from a thread's places in the images.
// That is the same in all threads, so an access adds it for free.
struct Burst {
  u8* origin;  // of shared memory
  u32 in[GROUP], out[GROUP];

  CAST_INLINE Burst(const Job& job, const Batch& batch, const uint4* images) {
    const Loop& loop = job.loops[0];
    u32 zero = 0, first = __cvta_generic_to_shared(images);
    keep(zero), origin = static_cast<u8*>(__cvta_shared_to_generic(zero));
#pragma unroll
    for (int i = 0; i < GROUP; i++) {
      in[i] = (first << Src::PACKED) + batch.counting[i] * directed(loop, loop.src_step);
      out[i] = (first << Dst::PACKED) + job.dst_image * Dst::VECTOR + batch.counting[i] * loop.dst_step;
    }
  }
};

template <int N>
CAST_INLINE Group<Dst::Raw, N> cast_all(Group<Src::Raw, N> given, Src::Type from, Dst::Type to, Shortcut& shortcut) {
  if constexpr (Dst::PACKED) {  // a nibble cannot be written again, so it takes no shortcut
    Group<Dst::Raw, N> result;
#pragma unroll
    for (int i = 0; i < N; i++)
      result.words[i] = to.encode(from.decode(given.words[i]), shortcut.saturate, shortcut.bad);
    return result;
  } else {
    decltype(from.decode(given.words[0])) values[N];
#pragma unroll
    for (int i = 0; i < N; i++) values[i] = shortcut.decode(from, given.words[i]);
    return shortcut.encode_all(to, values);
  }
}

// Returns whether a value overflowed.
CAST_INLINE bool convert(const Share& share, const Burst& burst, bool grouped, const Batch& batch, const u8* src,
                         u8* dst, bool saturate) {
  const auto from = make<Src::Type>(batch.src);
  const auto to = make<Dst::Type>(DST_FIELDS);
  const Loop& inner = share.loops[0];
  const u32 trips = share.trips[0], in_step = directed(inner, inner.src_step), out_step = inner.dst_step;
  Shortcut shortcut{saturate};

  share.runs([&](u32 in, u32 out) {
    if (grouped) {
      u32 done = 0;
#pragma unroll 1
      do {
        const auto given = Src::load<GROUP>(src, in + done * in_step);
        Dst::store(dst, out + done * out_step, cast_all(given, from, to, shortcut));
      } while (++done < trips);
      return;
    }
    const u32 end = out + trips / GROUP * GROUP * out_step;
#pragma unroll 1
    for (; out != end; in += GROUP * in_step, out += GROUP * out_step) {  // several trips, whose loads overlap
      keep(in, out);
      Group<Src::Raw, GROUP> given;
#pragma unroll
      for (int i = 0; i < GROUP; i++) given.words[i] = Src::load<1>(burst.origin, in + burst.in[i]).words[0];
      const auto result = cast_all(given, from, to, shortcut);
#pragma unroll
      for (int i = 0; i < GROUP; i++) Dst::store<1>(burst.origin, out + burst.out[i], {result.words[i]});
    }
#pragma unroll 1
    for (u32 i = 0; i < trips % GROUP; i++)
      Dst::store(dst, out + i * out_step, cast_all(Src::load<1>(src, in + i * in_step), from, to, shortcut));
  });

  if (shortcut.rare) {
    shortcut.bad = 0;
    share.runs([&](u32 in, u32 out) {
#pragma unroll 1
      for (u32 i = 0; i < trips * GROUP; i += grouped ? 1 : GROUP) {
        const u32 trip = i / GROUP, word = i % GROUP;
        const Src::Raw raw = Src::load<1>(src, in + trip * in_step + word * Src::WORD).words[0];
        const Dst::Raw exact = to.encode(from.decode(raw), saturate, shortcut.bad);
        Dst::store<1>(dst, out + trip * out_step + word * Dst::WORD, {exact});
      }
    });
  }
  return shortcut.bad;
}

extern "C" __global__ void __launch_bounds__(THREADS, weight<Src::Type> + weight<Dst::Type> > 1 ? 2 : 3)
transform(const Call call, const __grid_constant__ Batch batch) {
  extern __shared__ uint4 shared[];

  const u32 page = blockIdx.z * gridDim.y + blockIdx.y;
  if (page >= call.pages) return;
  u32 block = blockIdx.x, number = 0;
#pragma unroll 1
  while (block >= batch.jobs[number].blocks) block -= batch.jobs[number++].blocks;
  const Job& job = batch.jobs[number];

  // A block has at most a tile for each lane of a warp, so one warp finds where they all start at once.
  __shared__ Start starts[32];
  __shared__ Bounds readable;
  if (threadIdx.x < 32) {
    u64 src = call.src, dst = call.dst;
    if (call.table) src += call.table[page].src, dst += call.table[page].dst;
    const Bounds bounds{src + batch.readable.low, src + batch.readable.high};
    if (!threadIdx.x) readable = bounds;
    Start start{(src << Src::PACKED) + job.src, (dst << Dst::PACKED) + job.dst, NO_ACCESS, NO_ACCESS, true, true};
#pragma unroll 1
    for (u32 d = 0, n = block + threadIdx.x * job.blocks; d < job.rank; d++) {
      const Axis& axis = batch.axes[job.first_axis + d];
      const u32 rest = __umul64hi(2 * n, axis.magic), tile = n - rest * axis.tiles;
      const bool last = tile + 1 == axis.tiles;
      const u64 index = u64(tile) * axis.step - (last ? axis.overlap : 0);
      start.src += index * axis.src, start.dst += index * axis.dst, n = rest;
      if (job.halo && !d) start.heads = !tile, start.tails = last;
    }
    const auto access = [](u64 bits, u32 vector) { return bits % vector ? RAGGED_ROWS : ALIGNED_ROWS; };
    const bool covered = Src::covered(start.src, job.span, bounds);
    if (job.span) start.reads = covered ? access(start.src | job.reading.skew, Src::VECTOR) : AT_EDGE;
    if (call.dst) start.writes = access(start.dst | job.writing.skew | job.writing.run, Dst::VECTOR);
    starts[threadIdx.x] = start;
  }

  Rows<Src> reading(job.reading, shared);
  Rows<Dst> writing(job.writing, shared + job.dst_image);
  Share share(job.loops, job.parts[0]);
  const Burst burst(job, batch, shared);
  bool bad = false;
#pragma unroll 1
  for (u32 turn = 0; block + turn * job.blocks < job.tiles; turn++) {
    if (Dst::PACKED || !turn) {  // padding stays zero, but nibbles are ORed into zeros each time
      __syncthreads();
      if (job.blank) writing.clear();
    }
    reading.keep_slots(), writing.keep_slots();
    const Start& start = starts[turn];
    if (const Access reads = start.reads) {
      if (reads == ALIGNED_ROWS) reading.read<true>(start.src);
      else if (reads == RAGGED_ROWS) reading.read<false>(start.src);
      else reading.read_within(start.src, readable);
      __syncthreads();
      u32 part = 0;
#pragma unroll 1
      do {
        if (share.busy)
          bad |= convert(share, burst, job.grouped, batch, reading.bytes(), writing.bytes(), call.saturate);
        if (job.part_count == 1) break;
        part = part + 1 < job.part_count ? part + 1 : 0;
        share = Share(job.loops, job.parts[part]);
      } while (part);
    }
    __syncthreads();
    if (start.writes == ALIGNED_ROWS) writing.write(start.dst);
    else if (start.writes == RAGGED_ROWS) writing.write_ragged(start, job.ends);
  }
  if (bad && call.flag) *call.flag = 1;
}
