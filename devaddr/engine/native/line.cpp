#include "line.h"

#include <algorithm>
#include <cstring>

namespace devaddr {

using Byte = std::uint8_t;

void Element::read(const Kernels& kernels, const char* base, i64 offset, i64 stride, i64 count, char* out) const {
  if (!packed) return move(kernels, base + offset, stride, out, size(), count);
  const auto one = [&](i64 i) {
    out[i] = Byte(base[(offset + i * stride) >> 1]) >> (offset + i * stride) % 2 * 4 & 15;
  };
  const i64 head = stride == 1 ? offset % 2 : count;
  for (i64 i = 0; i < head; i++) one(i);
  kernels.split_nibbles((const Byte*)base + (offset + 1) / 2, (Byte*)out + head, (count - head) / 2);
  if ((count - head) % 2) one(count - 1);
}

void Element::write(const Kernels& kernels, const char* in, char* base, i64 offset, i64 stride, i64 count) const {
  if (!packed) return move(kernels, in, size(), base + offset, stride, count);
  const auto one = [&](i64 i) {
    const i64 at = offset + i * stride, shift = at % 2 * 4;
    Byte *const byte = (Byte*)base + at / 2, old = __atomic_load_n(byte, __ATOMIC_RELAXED);
    while (!__atomic_compare_exchange_n(byte, &old, Byte((old & 0xf0 >> shift) | (in[i] & 15) << shift), true,
                                        __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {}
  };
  const i64 head = stride == 1 ? offset % 2 : count;
  for (i64 i = 0; i < head; i++) one(i);
  kernels.join_nibbles((const Byte*)in + head, (Byte*)base + (offset + 1) / 2, (count - head) / 2);
  if ((count - head) % 2) one(count - 1);
}

void Element::move(const Kernels& kernels, const char* in, i64 in_stride, char* out, i64 out_stride, i64 count) const {
  const i64 part = swapped ? size() / parts() : size();
  for (i64 at = 0; at < size(); at += part)
    kernels.move(in + at, in_stride, out + at, out_stride, count, part, swapped);
}

// Between complex types, each part is cast as a real number.
Cast::Cast(const Kernels& kernels, const Element& from, const Element& to)
    : kernels_(kernels),
      parts_(from.parts()),
      from_(from.type),
      to_(to.type),
      in_size_(from.size() / parts_),
      out_size_(to.size() / parts_) {
  if (!std::memcmp(&from_, &to_, sizeof(Type))) return;
  if (parts_ == 2) from_.kind = to_.kind = Kind::Float;
  steps_ = kernels.find_cast(from_, to_);
  if (kernels.find_quick_cast) quick_ = kernels.find_quick_cast(from_, to_);
  for (i64 i = 0; quick_ && i < 2 * STRETCH; i++) in_order_[i] = {i * SEGMENT * in_size_, i * SEGMENT * out_size_};
}

bool Cast::scalars(const char* in, char* out, i64 count, bool saturate, bool stream) const {
  // One block up front lets the others start on a vector: a store that straddles two lines costs two.
  if (const i64 head = -std::uintptr_t(out) % VECTOR / out_size_; head && count >= 16 * CAST_BLOCK) {
    const bool bad = blocks(in, out, 1, saturate);
    return scalars(in + head * in_size_, out + head * out_size_, count - head, saturate) || bad;
  }
  if (count >= CAST_BLOCK) {
    const i64 last = count - CAST_BLOCK;  // a ragged end is covered by a block that overlaps the others
    const bool bad = blocks(in, out, count / CAST_BLOCK, saturate, stream);
    return (count % CAST_BLOCK && blocks(in + last * in_size_, out + last * out_size_, 1, saturate)) || bad;
  }
  // The rest of the block repeats the first value: any other filler could overflow by itself.
  alignas(LINE) char from[CAST_BLOCK * 8], to[CAST_BLOCK * 16];
  kernels_.move(in, 0, from, in_size_, CAST_BLOCK, in_size_, false);
  std::memcpy(from, in, count * in_size_);
  const bool bad = blocks(from, to, 1, saturate);
  std::memcpy(out, to, count * out_size_);
  return bad;
}

bool Cast::blocks(const char* in, char* out, i64 count, bool saturate, bool stream) const {
  if (!quick_ && !steps_.second) return steps_.first(in, out, count, from_, to_, saturate);
  constexpr i64 LOOKAHEAD = 4096;  // bytes
  alignas(LINE) char floats[STRETCH * CAST_BLOCK * sizeof(float)];
  bool bad = false;
  for (i64 now; count; count -= now, in += now * CAST_BLOCK * in_size_, out += now * CAST_BLOCK * out_size_) {
    now = std::min(STRETCH, count);
    if (quick_ && quick_(in, out, {in_order_, 2 * now, stream ? in + LOOKAHEAD : nullptr, 0}, from_, to_, stream))
      continue;
    bad |= steps_.first(in, steps_.second ? floats : out, now, from_, to_, saturate);
    if (steps_.second) bad |= steps_.second(floats, out, now, from_, to_, saturate);
  }
  return bad;
}

}  // namespace devaddr
