// A plan, ready to run on host memory.
#pragma once

#include "tiling.h"

namespace devaddr {

// Bytes read plus written that one transfer can count on the caches for: a core's share of the last level.
constexpr i64 CACHE = 12 << 20;

class Program {
 public:
  // If `layered`, the zeros lie under the copies too, and are written before them.
  Program(const Kernels& kernels, Element src, Element dst, const std::vector<Box>& copies,
          const std::vector<Box>& zeros, bool layered, i64 cache = CACHE);

  // Returns whether a value overflowed. With a null `dst` it only finds that out. Thread-safe.
  bool run(const char* src, char* dst, bool saturate) const;
  i64 bytes() const { return conversion_.bytes; }  // read plus written

  // The same for each of `count` pages, which start at these offsets in bytes.
  bool run_pages(const char* src, char* dst, bool saturate, const i64* from, const i64* to, i64 count) const;

 private:
  bool run_boxes(size_t first, size_t last, const char* src, char* dst, bool saturate) const;

  const Kernels& kernels_;
  const Conversion conversion_;
  std::vector<Tiling> boxes_;  // the copies last
  const size_t zeros_;
  const bool layered_;
  const i64 verbatim_;  // the length of the one run of bytes that it copies, if it does no more than that
};

// A plan of pages.
class PagedProgram {
 public:
  void add(const Program& page, const i64* from, const i64* to, i64 count);
  bool run(const char* src, char* dst, bool saturate) const;
  i64 bytes() const { return bytes_; }

 private:
  struct Group {
    const Program& page;
    std::vector<i64> from, to;
  };
  std::vector<Group> groups_;
  i64 bytes_ = 0;
};

}  // namespace devaddr
