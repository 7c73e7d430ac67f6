#include "line.h"

#include <algorithm>
#include <cstring>
#include <type_traits>

namespace devaddr {
namespace {

using u8 = std::uint8_t;

// Calls `f` with an element's size as a constant, so that its memcpy becomes one move.
template <class F> void with_size(i64 size, F f) {
  switch (size) {
    case 1: return f(std::integral_constant<int, 1>());
    case 2: return f(std::integral_constant<int, 2>());
    case 4: return f(std::integral_constant<int, 4>());
    case 8: return f(std::integral_constant<int, 8>());
    default: return f(std::integral_constant<int, 16>());
  }
}

void copy_strided(const char* in, i64 in_stride, char* out, i64 out_stride, i64 count, i64 size) {
  if (in_stride == size && out_stride == size) return void(std::memcpy(out, in, count * size));
  with_size(size, [=](auto bytes) {
#pragma GCC unroll 4
    for (i64 i = 0; i < count; i++) std::memcpy(out + i * out_stride, in + i * in_stride, bytes);
  });
}

void copy_swapped(const char* in, i64 in_stride, char* out, i64 out_stride, i64 count, i64 size) {
  with_size(size, [=](auto bytes) {
    constexpr int part = std::min<int>(bytes, 8);
    for (i64 i = 0; i < count; i++) {
      std::uint64_t word = 0;
      std::memcpy(&word, in + i * in_stride, part);
      word = __builtin_bswap64(word) >> (64 - 8 * part);
      std::memcpy(out + i * out_stride, &word, part);
    }
  });
}

void copy_line(const Element& element, const char* in, i64 in_stride, char* out, i64 out_stride, i64 count) {
  if (!element.swapped) return copy_strided(in, in_stride, out, out_stride, count, element.size());
  const i64 part = element.size() / element.parts();
  for (i64 at = 0; at < element.size(); at += part) copy_swapped(in + at, in_stride, out + at, out_stride, count, part);
}

void read_nibbles(const u8* __restrict base, i64 offset, i64 stride, i64 count, u8* __restrict out) {
  const auto one = [&](i64 i) { out[i] = base[(offset + i * stride) >> 1] >> (offset + i * stride) % 2 * 4 & 15; };
  const i64 head = stride == 1 ? offset % 2 : count, pairs = (count - head) / 2;
  for (i64 i = 0; i < head; i++) one(i);
  const u8* bytes = base + (offset + 1) / 2;
  for (i64 i = 0; i < pairs; i++) out[head + 2 * i] = bytes[i] & 15, out[head + 2 * i + 1] = bytes[i] >> 4;
  if ((count - head) % 2) one(count - 1);
}

void write_nibbles(const u8* __restrict in, u8* __restrict base, i64 offset, i64 stride, i64 count) {
  const auto one = [&](i64 i) {
    const i64 at = offset + i * stride, shift = at % 2 * 4;
    u8 old = __atomic_load_n(base + at / 2, __ATOMIC_RELAXED);
    while (!__atomic_compare_exchange_n(base + at / 2, &old, u8((old & 0xf0 >> shift) | (in[i] & 15) << shift), true,
                                        __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {}
  };
  const i64 head = stride == 1 ? offset % 2 : count, pairs = (count - head) / 2;
  for (i64 i = 0; i < head; i++) one(i);
  u8* bytes = base + (offset + 1) / 2;
  for (i64 i = 0; i < pairs; i++) bytes[i] = (in[head + 2 * i] & 15) | in[head + 2 * i + 1] << 4;
  if ((count - head) % 2) one(count - 1);
}

}  // namespace

void Element::read(const char* base, i64 offset, i64 stride, i64 count, char* out) const {
  if (packed) return read_nibbles((const u8*)base, offset, stride, count, (u8*)out);
  copy_line(*this, base + offset, stride, out, size(), count);
}

void Element::write(const char* in, char* base, i64 offset, i64 stride, i64 count) const {
  if (packed) return write_nibbles((const u8*)in, (u8*)base, offset, stride, count);
  copy_line(*this, in, size(), base + offset, stride, count);
}

Cast::Cast(const Kernels& kernels, const Element& from, const Element& to)
    : from_(from.type), to_(to.type), in_size_(from.size() / from.parts()), out_size_(to.size() / to.parts()) {
  if (std::memcmp(&from_, &to_, sizeof(Type))) steps_ = kernels.find_cast(from_, to_);
}

bool Cast::operator()(const char* in, char* out, i64 count, bool saturate, bool stream) const {
  if (from_.kind == Kind::Complex) return scalars(in, out, 2 * count, saturate, stream);
  if (to_.kind != Kind::Complex) return scalars(in, out, count, saturate, stream);
  constexpr i64 STRETCH = 256;
  alignas(64) char real[STRETCH * 8];
  bool bad = false;
  for (i64 done = 0; done < count; done += STRETCH) {
    const i64 now = std::min(STRETCH, count - done);
    bad |= scalars(in + done * in_size_, real, now, saturate);
    std::memset(out + 2 * done * out_size_, 0, 2 * now * out_size_);
    copy_strided(real, out_size_, out + 2 * done * out_size_, 2 * out_size_, now, out_size_);
  }
  return bad;
}

bool Cast::scalars(const char* in, char* out, i64 count, bool saturate, bool stream) const {
  if (count >= CAST_BLOCK) {
    const i64 last = count - CAST_BLOCK;  // a ragged end is covered by a block that overlaps the others
    const bool bad = blocks(in, out, count / CAST_BLOCK, saturate, stream);
    return (count % CAST_BLOCK && blocks(in + last * in_size_, out + last * out_size_, 1, saturate)) || bad;
  }
  // The rest of the block repeats the first value: any other filler could overflow by itself.
  alignas(64) char from[CAST_BLOCK * 8], to[CAST_BLOCK * 8];
  with_size(in_size_, [&](auto bytes) {
    for (i64 i = 0; i < CAST_BLOCK * std::min<int>(bytes, 8); i += bytes) std::memcpy(from + i, in, bytes);
  });
  std::memcpy(from, in, count * in_size_);
  const bool bad = blocks(from, to, 1, saturate);
  std::memcpy(out, to, count * out_size_);
  return bad;
}

bool Cast::blocks(const char* in, char* out, i64 count, bool saturate, bool stream) const {
  constexpr i64 STRETCH = 32;
  alignas(64) char floats[STRETCH * CAST_BLOCK * sizeof(float)];
  bool bad = false;
  for (i64 now; count; count -= now, in += now * CAST_BLOCK * in_size_, out += now * CAST_BLOCK * out_size_) {
    now = std::min(STRETCH, count);
    if (steps_.quick && !steps_.quick(in, out, now, from_, to_, stream)) continue;
    bad |= steps_.first(in, steps_.second ? floats : out, now, from_, to_, saturate);
    if (steps_.second) bad |= steps_.second(floats, out, now, from_, to_, saturate);
  }
  return bad;
}

}  // namespace devaddr
