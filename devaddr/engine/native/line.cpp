#include "line.h"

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

}  // namespace devaddr
