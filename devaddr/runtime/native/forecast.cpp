#include "forecast.h"

#include <algorithm>
#include <cstdlib>

#include "storage.h"

namespace devaddr {
namespace {

constexpr i64 HISTORY = 1 << 18;  // uses, and so the longest period
constexpr int WINDOW = 64;        // uses that are looked at, behind or ahead
constexpr int CANDIDATES = 8;     // earlier uses of a storage that may be one period ago; and steps in `by_next_use`
constexpr i64 DRIFT = 8;          // uses by which a pass may differ from the last, and still be the same loop
constexpr int MOST_CLASHES = 4;   // temporaries in a row that may stand where the last pass had lasting storages

// A use that was predicted adds 1 to the confidence. Random uses, even of a few storages, keep it near 0.
constexpr int CONVINCED = 8, MOST_CONFIDENCE = 24, SURPRISE = 3;

}  // namespace

Forecast::Use& Forecast::at(i64 position) const { return uses_[position % HISTORY]; }

bool Forecast::is_known(i64 position) const { return position >= std::max(start_, end_ - HISTORY); }

// Whether the storage is clearly younger than a pass, as an activation is. No earlier pass can predict it.
bool Forecast::is_temporary(i64 position, i64 period) const {
  return position - at(position).first < period - std::min(DRIFT, period / 4);
}

bool Forecast::repeats(i64 position, i64 period) const {
  return period && is_known(position - period) && at(position - period).first == at(position).first;
}

// How many uses, from this one back, come in the order of those one `period` earlier. Temporaries are passed over.
int Forecast::recent_repeats(i64 position, i64 period) const {
  int count = 0;
  i64 later = position, earlier = position - period;
  for (int i = 0; i < WINDOW && is_known(earlier) && earlier < later; i++) {
    if (at(later).first == at(earlier).first) count++, later--, earlier--;
    else if (is_temporary(later, period)) later--;
    else if (!at(earlier).storage || at(earlier).storage->history.last < position - period / 2) earlier--;
    else break;
  }
  return count;
}

void Forecast::restart(bool on) {
  uses_.reset(on ? new Use[HISTORY] : nullptr);
  start_ = loop_start_ = last_surprise_ = end_, period_ = confidence_ = clashes_ = 0;
}

void Forecast::record(Storage& storage) {
  History& history = storage.history;
  const bool is_new = !is_known(history.last);
  if (!is_on() || storage.freed || (!is_new && history.last == end_ - 1)) return;
  const i64 now = end_++;
  if (is_new) history.first = now;
  else at(history.last).next = now;
  at(now) = {&storage, history.first, history.last, -1};
  history.last = now;

  const i64 expected = now - period_;
  if (repeats(now, period_)) confidence_++, clashes_ = 0;
  else if (!period_ || !is_known(expected) || !is_temporary(now, period_)) reconsider(now);
  else if (!is_temporary(expected, period_) && ++clashes_ > MOST_CLASHES) reconsider(now);
  // A short period holds no more evidence than its length, or it would hide the loop around it.
  confidence_ = std::min<i64>({confidence_, MOST_CONFIDENCE, period_});
  history.next = repeats(now, period_) ? at(now - period_).next : now;
  history.link.unlink(), history.neighbour_was_evicted = false;
}

// The use was not predicted. One of the storage's earlier uses may be a better guess at where the last pass was.
void Forecast::reconsider(i64 position) {
  const i64 old_period = period_, drift = std::max(DRIFT, old_period / 16);
  const int before = confidence_, kept = confidence_ = std::max(before - SURPRISE, 0);
  int best = std::min(kept, CONVINCED) - 1;
  i64 earlier = at(position).previous, start = kept ? loop_start_ : position;
  for (int i = 0; i < CANDIDATES && is_known(earlier); i++, earlier = at(earlier).previous) {
    const i64 period = position - earlier;
    const bool is_near = std::abs(period - old_period) <= drift;
    const int count = recent_repeats(position, period), support = count + (is_near ? kept : 0);
    if (is_near && before && count > std::min(before, SURPRISE)) {  // only the number of temporaries has changed
      period_ = period, confidence_ = before + 1, clashes_ = 0;
      return;
    }
    if (support > best)
      period_ = period, confidence_ = best = support, start = is_near && kept ? loop_start_ : position - count;
    if (support >= CONVINCED) break;  // every multiple of a period is one too
  }
  loop_start_ = start, last_surprise_ = position;
}

void Forecast::forget(Storage& storage) {
  for (i64 position = std::exchange(storage.history.last, -1); is_known(position); position = at(position).previous)
    at(position).storage = nullptr;
}

// A loop's storages arrive nearly in order. One that belongs far from the end is no candidate for eviction anyway.
void Forecast::rank(Storage& storage) {
  if (!is_known(storage.history.last) || !repeats(storage.history.last, period_)) return;
  storage.history.link.unlink();
  Link<Storage>* later = &by_next_use;
  for (int i = 0; i < CANDIDATES; i++, later = later->previous)
    if (const Storage* other = later->previous->item; !other || other->history.next <= storage.history.next)
      return later->append(storage.history.link);
}

void Forecast::note_eviction(Storage& storage) {
  for (const Link<Storage>* neighbour : {storage.history.link.previous, storage.history.link.next})
    if (neighbour->item) neighbour->item->history.neighbour_was_evicted = true;
}

// A part of a pass is not enough: requests for random models also repeat, each for the length of its model.
bool Forecast::sees_loop() const {
  if (!period_ || 4 * (end_ - loop_start_) < 3 * period_) return false;
  return confidence_ >= CONVINCED || (confidence_ > 1 && end_ - last_surprise_ > period_);
}

i64 Forecast::uses_until(const Storage& storage) const {
  const i64 distance = storage.history.next - (end_ - period_);
  return is_known(storage.history.last) && distance >= -std::min(2 * DRIFT, period_ / 4) ? distance : NEVER;
}

Storage* Forecast::next_missing(i64 lookahead) const {
  if (!sees_loop() || last_surprise_ == end_ - 1) return nullptr;
  const i64 first = end_ - period_;
  i64 before = 0;  // the bytes of the uses that come first
  for (i64 position = first; position < std::min(end_, first + WINDOW); position++) {
    Storage* storage = at(position).storage;
    if (!is_known(position) || !storage || storage->history.next != position) continue;
    if (storage->tier != DEVICE && storage->evictable && !storage->block && !storage->pending_offloads)
      return before < std::max(lookahead, storage->nbytes) ? storage : nullptr;
    // What was used a moment ago, as an activation is, has to be on the device anyway.
    if (end_ - storage->history.last > std::min<i64>(period_ / 4, CANDIDATES)) before += storage->nbytes;
  }
  return nullptr;
}

}  // namespace devaddr
