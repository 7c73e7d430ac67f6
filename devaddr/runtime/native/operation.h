// `Operation`: the ranges that one piece of work reads and writes, and its place among the others.
//
// Entering reads the uses of its storages and adds its own in one step, so dependencies only point back in time.
#pragma once

#include "storage.h"

namespace devaddr {

// WRITE replaces every byte of its range, and PATCH only some. UPDATE reads them too. OFFLOAD and PREFETCH change
// where a storage lies, but not its values.
enum Mode { READ, WRITE, PATCH, UPDATE, OFFLOAD, PREFETCH };

struct Access {
  Owned<Storage> storage;
  i64 start, stop;
  Mode mode;

  bool writes() const { return mode != READ && !moves(); }
  bool moves() const { return mode >= OFFLOAD; }
  bool is_whole() const { return mode != PATCH && stop - start == storage->nbytes; }
};

class Operation {
  Flush flush_;

 public:
  // A blocking call has no timeline. A `use()` block has one, but does not queue behind the stream's operations.
  explicit Operation(Owned<Timeline> timeline = {}, bool is_use = false)
      : timeline(std::move(timeline)), is_use(is_use) {}
  Operation(const Operation&) = delete;
  ~Operation();

  // Those that have pinned or entered, and are not finished; and those of them that move a storage, on no stream.
  static inline Link<Operation>&all = *new Link<Operation>, &moves = *new Link<Operation>;

  const Owned<Timeline> timeline;
  const bool is_use;
  const unsigned long thread = PyThread_get_thread_ident();  // that made it
  std::vector<Access> accesses;
  Owned<Fence> fence;  // null until it has entered

  bool is_async() const { return timeline && !is_use; }
  void add(Owned<Storage> storage, i64 start, i64 stop, Mode mode);
  void pin(Owned<Storage> storage);

  // Makes all ready for host code or kernels to start at once, and returns true; or returns false if that takes
  // a wait, a driver call or a look at a failure. It does not enter. With `shows_memory`, the caller's kernels get
  // the pointers, so memory that was never written has to hold its zeros.
  bool try_start(bool shows_memory);

  // `self` is this object, for the stream's list. It follows `after` too.
  void enter(nb::handle self, std::vector<Owned<Fence>> after, i64 backlog, bool is_barrier);
  void mark_queued();
  void finish(Ref failure, bool damaged, bool repairs = true);

  static constexpr i64 LARGEST_FILL = 256 << 10;  // bytes that `try_start` zeroes while it holds the GIL

 private:
  Access claim(const Access& access) const;
  template <class Visit> void for_each_dependency(Visit visit);

  std::vector<Owned<Storage>> pinned_;
  i64 backlog_ = 0;
  u64 completed_at_entry_ = 0;
  Link<Operation> link_{this}, move_link_{this};
};

}  // namespace devaddr
