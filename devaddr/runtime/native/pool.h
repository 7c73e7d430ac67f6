// `Pool`: blocks cut, best fit first, from the segments that a driver gave. It serves every kind of memory.
#pragma once

#include <algorithm>
#include <list>
#include <set>
#include <tuple>

#include "timeline.h"

namespace devaddr {

constexpr i64 ALIGNMENT = 256;
constexpr i64 SMALL_SEGMENT = 2 << 20;  // up to this size, a segment takes blocks of any size

inline i64 aligned(i64 nbytes) { return (std::min(nbytes, i64(1) << 62) + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT; }

// Where some bytes start.
struct Place {
  Ref memory;                  // a `Memory` of runtime/memory.py; null for foreign host memory
  std::uintptr_t pointer = 0;  // 0 on a device without pointers
};

struct Segment {
  Place place;
  Ref free;  // the call that gives it back to the driver
  i64 size, smallest_block;
  bool takes_any_size;
  u64 serial;
  std::list<Segment>::iterator position;
  bool is_borrowed = false;  // it is one block, and is not reused
};

// A range of a segment: a block, or a hole between blocks.
struct Span {
  Segment* segment;
  i64 offset, size;
  Span *previous = nullptr, *next = nullptr;
  bool is_hole = false;
  Owned<Fence> last_use = {};  // set while device work on the range may be outstanding
};

class Pool;

// Owns a span, and gives it back to its pool when it is destroyed.
class Block {
 public:
  Block() = default;
  Block(Owned<Pool> pool, Span* span) : pool_(std::move(pool)), span_(span) {}
  Block(Block&& other) noexcept : pool_(std::move(other.pool_)), span_(std::exchange(other.span_, nullptr)) {}
  Block& operator=(Block other) noexcept { return std::swap(pool_, other.pool_), std::swap(span_, other.span_), *this; }
  ~Block() { release(); }

  explicit operator bool() const { return span_; }
  Span* operator->() const { return span_; }

  Block split(i64 size);  // cuts off the first `size` bytes as a block of their own
  void release(std::vector<Owned<Fence>> outstanding = {});

 private:
  Owned<Pool> pool_;
  Span* span_ = nullptr;
};

class Pool {
  Flush flush_;

 public:
  explicit Pool(Ref name) : name(std::move(name)) {}
  Pool(const Pool&) = delete;
  ~Pool();

  const Ref name;
  i64 limit = -1;  // on `allocated`; negative for none
  i64 allocated = 0, peak = 0, reserved = 0;

  bool allows(i64 nbytes) const { return limit < 0 || allocated + aligned(nbytes) <= limit; }

  // Null if the limit forbids it or no hole fits. A span that only `timeline` still uses counts as a hole.
  Span* allocate(i64 nbytes, const Timeline* timeline);
  // Adds a segment, and allocates from it. With `any_size`, even a large one takes small blocks.
  Span* grow(i64 nbytes, Place place, Ref free, i64 size, bool any_size);
  // A block on memory that is not the pool's, but counts as allocated. `free` is called when the block goes.
  Span* borrow(i64 nbytes, Place place, Ref free);
  void free(Span* span, std::vector<Owned<Fence>> outstanding);

  Ref remove_idle_segment(i64 keep);  // its `free`; null if there is none, or at most `keep` bytes are reserved
  std::vector<Owned<Fence>> busy();   // for each timeline, the last use that keeps freed memory from others
  i64 end() const;                    // of the last block, in a pool that is one endless segment

 private:
  using Key = std::tuple<u64, i64, u64, i64>;  // timeline, size, segment, offset
  struct ByFit {
    using is_transparent = void;
    static Key key(const Span* span);
    static Key key(const Key& given) { return given; }
    template <class A, class B> bool operator()(const A& a, const B& b) const { return key(a) < key(b); }
  };

  Span* best_fit(i64 size, const Timeline* timeline);
  Span* take(Span* hole, i64 size);
  void add_hole(Span* span);
  void remove_hole(Span* span);
  void absorb_next(Span* span);
  Ref remove_segment(std::list<Segment>& list, Segment& segment);
  void reclaim();

  std::list<Segment> used_, idle_;  // the idle ones are a single hole each, oldest first
  std::map<const Segment*, Span*> first_spans_;
  std::set<Span*, ByFit> holes_;            // those large enough for a block of their segment
  decltype(holes_)::node_type spare_node_;  // of the last hole that was removed, which saves an allocation
  std::set<Span*> busy_holes_;              // those with a `last_use`
  std::vector<std::pair<Span*, std::vector<Owned<Fence>>>> contended_;  // freed while several timelines use them
  u64 serials_ = 0;
};

}  // namespace devaddr
