// `Forecast`: finds a loop in the order in which storages are needed on a device, and predicts its next pass.
//
// Each use has a position in a history. The prediction is that the history repeats itself after `period` uses, so one
// rule covers a plain loop, tied weights, and a forward pass followed by a backward one. Each call takes constant time.
#pragma once

#include <memory>

#include "objects.h"

namespace devaddr {

struct Storage;

class Forecast {
 public:
  static constexpr i64 NEVER = INT64_MAX;

  // One storage's part of the history, as positions.
  struct History {
    i64 first = -1, last = -1;
    i64 next = -1;                       // the use whose repetition will be the storage's next one
    bool neighbour_was_evicted = false;  // in `by_next_use`, since its last use
    Link<Storage> link;                  // in `by_next_use`

    explicit History(Storage* storage) : link(storage) {}
  };

  // Storages on the device whose last use was predicted. The one that is needed last is at the end.
  Link<Storage> by_next_use;

  bool is_on() const { return bool(uses_); }
  void restart(bool on);
  void record(Storage& storage);
  void forget(Storage& storage);
  void rank(Storage& storage);  // enters it in `by_next_use`, if its last use was predicted
  void note_eviction(Storage& storage);

  bool sees_loop() const;
  i64 uses_until(const Storage& storage) const;  // of other storages, before its own next use; NEVER if none is seen
  // The next storage that the loop needs and that is not on its way to the device; once the uses before it come to
  // fewer bytes than `lookahead`, or than its own.
  Storage* next_missing(i64 lookahead) const;

 private:
  struct Use {
    Storage* storage;  // null once it is freed
    i64 first;         // the position of that storage's first use, which also identifies it
    i64 previous, next;
  };

  Use& at(i64 position) const;
  bool is_known(i64 position) const;
  bool is_temporary(i64 position, i64 period) const;
  bool repeats(i64 position, i64 period) const;
  int recent_repeats(i64 position, i64 period) const;
  void reconsider(i64 position);

  std::unique_ptr<Use[]> uses_;  // a ring
  i64 start_ = 0, end_ = 0;      // the positions since the restart
  i64 period_ = 0;               // 0 until a storage is used again
  i64 last_surprise_ = 0;        // the position of the last use that contradicted the period
  i64 loop_start_ = 0;           // the position since which about that period has held
  int confidence_ = 0, clashes_ = 0;
};

}  // namespace devaddr
