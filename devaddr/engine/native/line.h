// One line of elements at a time: reading it into a dense buffer, casting it, and writing it back.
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

// A cast between dense buffers of any length.
class Cast {
 public:
  Cast(const Kernels& kernels, const Element& from, const Element& to);
  explicit operator bool() const { return steps_.first; }  // false between equal types
  // Whether it can `stream`, and follow a list of moves.
  bool is_quick() const { return quick_ && parts_ == 1; }
  // Returns whether a value overflowed. To `stream`, `out` must start a cache line, and `count` be whole blocks.
  bool operator()(const char* in, char* out, i64 count, bool saturate, bool stream = false) const {
    return scalars(in, out, count * parts_, saturate, stream);
  }
  bool try_quick(const char* in, char* out, const Moves& moves) const {
    return quick_(in, out, moves, from_, to_, false);
  }

 private:
  static constexpr i64 STRETCH = 64;  // the blocks that are done again if a value is not ordinary

  bool scalars(const char* in, char* out, i64 count, bool saturate, bool stream = false) const;
  bool blocks(const char* in, char* out, i64 count, bool saturate, bool stream = false) const;

  const Kernels& kernels_;
  i64 parts_;
  Type from_, to_;
  i64 in_size_, out_size_;  // of what is cast as one
  CastSteps steps_{};
  QuickCast quick_ = nullptr;
  Move in_order_[2 * STRETCH];  // the segments of a dense buffer
};

}  // namespace devaddr
