// Copies of dense bytes: to and from the buffers, and past the caches.
#pragma once

#include "vector.h"

namespace devaddr {
namespace {

constexpr i64 LONG_COPY = 8 << 10;  // bytes

INLINE bool is_intel() {
#ifdef __x86_64__
  return __builtin_cpu_is("intel");
#else
  return false;
#endif
}

template <int BYTES = 1> void rearrange(const char* in, char* out, const Moves& moves, i64 bytes) {
  if constexpr (BYTES < LINE)
    if (BYTES < bytes) return rearrange<2 * BYTES>(in, out, moves, bytes);
  const auto [list, count, later, ahead] = moves;
  _Pragma("GCC unroll 4") for (const Move* move = list; move < list + count; move++) {
    const auto [from, to] = *move;
    for (int at = 0; later && at <= BYTES; at += LINE) prefetch(later, move[ahead].from + at);
    if (BYTES < WIDTH) __builtin_memcpy(out + to, in + from, BYTES);
    for (int at = 0; at + WIDTH <= BYTES; at += WIDTH) store(out + to + at, load(in + from + at));
  }
}

// memcpy's string instructions start slowly, and on Zen 3 crawl at some alignments. On Intel's processors they are the
// quickest way for long runs, since they do not read the lines that they overwrite.
void copy(const char* in, char* out, i64 bytes) {
  if (bytes < 2 * WIDTH || (bytes >= LONG_COPY && is_intel())) return void(__builtin_memcpy(out, in, bytes));
  const auto two = [&](i64 at) { store(out + at, load(in + at)), store(out + at + WIDTH, load(in + at + WIDTH)); };
  // A store that straddles two vectors costs two. And a load waits for a recent store at the same place in
  // another page, so a destination that is just ahead of its source there is written backwards.
  const i64 first = 2 * WIDTH - std::uintptr_t(out) % WIDTH, last = bytes - 2 * WIDTH;
  if ((std::uintptr_t(out) - std::uintptr_t(in)) % 4096 < 4 * LINE)
    for (i64 at = last - std::uintptr_t(out + last) % WIDTH; at > 0; at -= 2 * WIDTH) two(at);
  else
    for (i64 at = first; at < last; at += 2 * WIDTH) two(at);
  two(0), two(last);
}

// Only whole lines may bypass the caches. A line that two runs share is put together from the `Carry`
// of the first, if it is still there, since an ordinary store would have to read the line from memory.
void stream(const char* in, char* base, const Streams& streams, const Wanted& wanted) {
  const auto [offsets, count, bytes, carries] = streams;
  VectorOf<std::int8_t>::type index;
  for (int i = 0; i < WIDTH; i++) index[i] = i;
  Prefetcher ahead(wanted, count * (bytes / LINE));
  for (i64 run = 0; run < count; run++, in += bytes) {
    Carry& carry = carries[run];
    char* const out = base + offsets[run];
    const i64 lead = std::uintptr_t(out) % LINE;
    i64 at = (LINE - lead) % LINE;
    if (carry.end == out) {
      for (int i = 0; i < LINE; i += WIDTH)
        bypass(out - lead + i, index < std::int8_t(lead - i) ? load(carry.line + i) : load(in - lead + i));
    } else {
      flush(carry);
      if (at) copy(in, out, at);
    }
    for (; at + LINE <= bytes; at += LINE) {
      ahead.step();
      for (int i = 0; i < LINE; i += WIDTH) bypass(out + at + i, load(in + at + i));
    }
    if (at < bytes)
      for (int i = 0; i < LINE; i += WIDTH) store(carry.line + i, load(in + at + i));
    carry.end = at < bytes ? out + bytes : nullptr;
  }
}

void fence() {
#ifdef __x86_64__
  _mm_sfence();
#endif
}

}  // namespace
}  // namespace devaddr
