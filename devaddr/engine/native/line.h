// One line of elements at a time: reading it into a dense buffer, and writing it back.
#pragma once

#include "kernels.h"

namespace devaddr {

// How one side stores its values, as in layout.py. Offsets count bytes, or nibbles if it is packed.
struct Element {
  Type type;
  bool packed, swapped;

  i64 parts() const { return type.kind == Kind::Complex ? 2 : 1; }
  i64 size() const { return (type.bits + 7) / 8 * parts(); }
  // Whether a line with this stride is a dense buffer already.
  bool dense(i64 stride) const { return !packed && !swapped && stride == size(); }

  void read(const Kernels&, const char* base, i64 offset, i64 stride, i64 count, char* out) const;
  // Nibbles next to the line are kept, even if another thread is writing them.
  void write(const Kernels&, const char* in, char* base, i64 offset, i64 stride, i64 count) const;
  void move(const Kernels&, const char* in, i64 in_stride, char* out, i64 out_stride, i64 count) const;
};

}  // namespace devaddr
