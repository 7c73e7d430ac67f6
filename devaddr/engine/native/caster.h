// Casts between dense buffers of any length, by the quickest kernel that gets the values right.
#pragma once

#include "line.h"

namespace devaddr {

// The kernels for one pair of types. Between complex types, each part is cast as a real number.
struct Cast {
  static constexpr i64 BATCH = 64;  // the blocks that one quick kernel is tried on

  Cast(const Kernels& kernels, const Element& from, const Element& to);
  explicit operator bool() const { return exact.first; }  // false between equal types
  // Whether it can bypass the caches, and follow a list of moves.
  bool is_quick() const { return quick.ordinary && parts == 1; }

  i64 parts, in_size, out_size;
  Type from, to;
  CastSteps exact{};
  QuickCasts quick{};
  Move in_order[2 * BATCH];  // the segments of a dense buffer
};

// One thread's use of a `Cast`.
class Caster {
 public:
  Caster(const Cast& cast, bool saturate) : cast_(cast), saturate_(saturate) {}

  // To `stream`, `out` must start a cache line, and `count` be whole blocks.
  void operator()(const char* in, char* out, i64 count, bool stream = false) {
    scalars(in, out, count * cast_.parts, stream);
  }
  // If this returns false, what it wrote is wrong.
  bool try_quick(const char* in, char* out, const Moves& moves, bool stream = false);
  bool overflowed() const { return overflowed_; }

 private:
  // Data that defeats a kernel tends to go on doing so. After each failure in a row, it rests twice as long.
  struct Attempts {
    QuickCast kernel;
    int rest = 0, next_rest = 0;
  };

  void scalars(const char* in, char* out, i64 count, bool stream);
  void blocks(const char* in, char* out, i64 count, bool stream = false);

  const Cast& cast_;
  const bool saturate_;
  Attempts attempts_[2]{{cast_.quick.ordinary}, {cast_.quick.careful}};
  bool overflowed_ = false;
};

}  // namespace devaddr
