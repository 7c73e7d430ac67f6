// `Timeline`: how far a stream has got. `Fence`: the end of one operation, which others wait for.
#pragma once

#include <deque>
#include <map>
#include <vector>

#include "objects.h"

namespace devaddr {

struct Timeline;

// An operation is `finished` when the host has done its part, and `done` when the device has too.
struct Fence {
  static inline u64 count = 0;

  Flush flush;
  u64 serial = ++count;      // orders a stream's operations by entry, and its `use()` blocks by exit
  Owned<Timeline> timeline;  // null for a blocking call
  u64 sequence = 0;          // on the timeline, once all its device work is queued
  unsigned long thread = 0;  // the thread that has to finish it, or 0 for the stream's worker
  bool is_use = false;       // a `use()` block
  bool finished = false;
  Ref failure;                      // of the host's part
  std::vector<Owned<Fence>> after;  // its dependencies, until it is finished
  std::vector<Ref> callbacks;       // called when it is finished

  bool done() const;
  Ref outcome() const;  // the failure of either part
};

// Device work is numbered in the order of the stream's queue. One event covers all numbers up to its own.
struct Timeline {
  struct Event {
    u64 sequence;
    Ref event;
  };
  struct Failed {
    u64 first, last;
    Ref failure;
  };
  static constexpr size_t MOST_EVENTS = 64;
  static inline u64 count = 0;

  Flush flush;
  const bool has_queue;
  const bool is_foreign;      // another library's stream, which may be destroyed by the time of a late event
  bool is_permanent = false;  // it is foreign, but known to outlive this object
  const u64 id = ++count;
  u64 submitted = 0, completed = 0;
  std::deque<Event> events;  // that the host has not waited for, oldest first
  std::vector<Failed> failures;
  std::multimap<u64, Ref> callbacks;  // each is called when `completed` reaches its key
  std::map<u64, u64> awaited;         // by id: how much of another timeline this queue has been made to wait for

  // The stream's unfinished asynchronous operations.
  std::deque<std::pair<Ref, Owned<Fence>>> operations;
  Owned<Fence> barrier;  // the last `Stream.wait` among them
  i64 backlog = 0;       // the bytes of host memory that they hold

  Timeline(bool has_queue, bool is_foreign) : has_queue(has_queue), is_foreign(is_foreign) {}

  // Whether work that is queued here from now on runs after `fence`.
  bool follows(const Fence& fence) const {
    if (!fence.sequence) return false;
    const auto known = awaited.find(fence.timeline->id);
    return fence.timeline.get() == this || (known != awaited.end() && known->second >= fence.sequence);
  }

  void add_event(u64 sequence, Ref event) {
    if (sequence <= completed || (!events.empty() && sequence <= events.back().sequence)) return;
    if (events.size() == MOST_EVENTS) events.pop_front();
    events.push_back({sequence, std::move(event)});
  }

  void complete(u64 sequence) {
    completed = std::max(completed, sequence);
    while (!events.empty() && events.front().sequence <= completed) events.pop_front();
    for (auto due = callbacks.begin(); due != callbacks.end() && due->first <= completed; due = callbacks.erase(due))
      call_later(due->second.release());
  }

  // A failed event does not say which work failed, so all that is outstanding counts as failed.
  void fail(Ref failure) {
    if (completed < submitted) failures.push_back({completed + 1, submitted, std::move(failure)});
  }
};

inline bool Fence::done() const { return finished && (!sequence || sequence <= timeline->completed); }

inline Ref Fence::outcome() const {
  if (failure || !sequence) return failure;
  const auto& failures = timeline->failures;
  for (auto range = failures.rbegin(); range != failures.rend() && sequence <= range->last; ++range)
    if (range->first <= sequence) return range->failure;
  return {};
}

// A fence after all the work that is on a timeline's queue now; with a `step` of 0, after the numbered work only.
inline Owned<Fence> fence_on(const Owned<Timeline>& timeline, int step = 1) {
  Owned<Fence> fence = make<Fence>();
  fence->timeline = timeline, fence->sequence = timeline->submitted += step, fence->finished = true;
  return fence;
}

}  // namespace devaddr
