#include "forecast.h"

#include <algorithm>
#include <cstdlib>

#include "storage.h"

namespace devaddr {
namespace {

constexpr i64 HISTORY = 1 << 18;  // uses, and so the longest period
constexpr int WINDOW = 64;        // uses that are looked at, behind or ahead
constexpr int CANDIDATES = 8;     // earlier uses of a storage that may be one period ago; and steps in `by_next_use`
constexpr i64 DRIFT = 16;         // uses by which a pass may differ from the last, and still be the same loop

// A use that was predicted adds 1 to the confidence. Random uses, even of a few storages, keep it near 0.
constexpr int CONVINCED = 8, MOST_CONFIDENCE = 24, SURPRISE = 3;

}  // namespace

Forecast::Use& Forecast::at(i64 position) const { return history_[position % HISTORY]; }

bool Forecast::is_known(i64 position) const { return position >= std::max(start_, end_ - HISTORY); }

// Whether the storage was first used within the last period, as an activation is. No earlier pass can predict it.
bool Forecast::is_temporary(i64 position, i64 period) const { return at(position).first > position - period; }

bool Forecast::repeats(i64 position, i64 period) const {
  return period && is_known(position - period) && at(position - period).first == at(position).first;
}

// How many uses, from this one back to the first that contradicts `period`, that period would have predicted.
int Forecast::recent_repeats(i64 position, i64 period) const {
  int count = 0;
  for (i64 each = position; each > position - WINDOW && is_known(each - period); each--)
    if (repeats(each, period)) count++;
    else if (!is_temporary(each, period)) break;
  return count;
}

void Forecast::restart(bool on) {
  history_.reset(on ? new Use[HISTORY] : nullptr);
  start_ = last_surprise_ = end_, period_ = confidence_ = 0;
}

void Forecast::record(Storage& storage) {
  Trail& trail = storage.trail;
  const bool is_new = !is_known(trail.last);
  if (!is_on() || storage.freed || (!is_new && trail.last == end_ - 1)) return;
  const i64 now = end_++;
  if (is_new) trail.first = now;
  else at(trail.last).next = now;
  at(now) = {&storage, trail.first, trail.last, -1};
  trail.last = now;

  const i64 expected = now - period_;
  if (repeats(now, period_)) confidence_++;
  else if (!period_ || !is_known(expected) || !is_temporary(now, period_) || !is_temporary(expected, period_))
    reconsider(now);
  // A short period holds no more evidence than its length, or it would hide the loop around it.
  confidence_ = std::min<i64>({confidence_, MOST_CONFIDENCE, period_});
  trail.next = repeats(now, period_) ? at(now - period_).next : now;
  trail.link.unlink(), trail.is_beside_gap = false;
}

// After a surprise: one of the storage's earlier uses may be a better guess at where the last pass was.
void Forecast::reconsider(i64 position) {
  last_surprise_ = position;
  const int kept = confidence_ = std::max(confidence_ - (is_temporary(position, period_) ? 1 : SURPRISE), 0);
  const i64 old_period = period_;
  int best = std::min(kept, CONVINCED) - 1;
  i64 earlier = at(position).previous;
  for (int i = 0; i < CANDIDATES && is_known(earlier); i++, earlier = at(earlier).previous) {
    const i64 period = position - earlier;
    const int support = recent_repeats(position, period) + (std::abs(period - old_period) <= DRIFT ? kept : 0);
    if (support > best) period_ = period, confidence_ = best = support;
    if (support >= CONVINCED) break;  // every multiple of a period is one too
  }
}

void Forecast::forget(Storage& storage) {
  for (i64 position = std::exchange(storage.trail.last, -1); is_known(position); position = at(position).previous)
    at(position).storage = nullptr;
}

// A loop's storages arrive nearly in order. One that belongs far from the end is no candidate for eviction anyway.
void Forecast::rank(Storage& storage) {
  if (!is_known(storage.trail.last) || !repeats(storage.trail.last, period_)) return;
  storage.trail.link.unlink();
  Link<Storage>* later = &by_next_use;
  for (int i = 0; i < CANDIDATES; i++, later = later->previous)
    if (const Storage* other = later->previous->item; !other || other->trail.next <= storage.trail.next)
      return later->append(storage.trail.link);
}

void Forecast::note_eviction(Storage& storage) {
  for (const Link<Storage>* neighbour : {storage.trail.link.previous, storage.trail.link.next})
    if (neighbour->item) neighbour->item->trail.is_beside_gap = true;
}

bool Forecast::sees_loop() const {
  return period_ && (confidence_ >= CONVINCED || (confidence_ > 1 && end_ - last_surprise_ > period_));
}

i64 Forecast::uses_until(const Storage& storage) const {
  const i64 distance = storage.trail.next - (end_ - period_);
  return is_known(storage.trail.last) && distance >= -std::min(DRIFT, period_ / 4) ? distance : NEVER;
}

Storage* Forecast::next_missing(i64 lookahead) const {
  if (!sees_loop() || last_surprise_ == end_ - 1) return nullptr;
  const i64 first = end_ - period_;
  i64 before = 0;  // the bytes of the uses that come first
  for (i64 position = first; position < std::min(end_, first + WINDOW); position++) {
    Storage* storage = at(position).storage;
    if (!is_known(position) || !storage || storage->trail.next != position) continue;
    if (storage->tier != DEVICE && storage->evictable && !storage->block && !storage->pending_offloads)
      return before < std::max(lookahead, storage->nbytes) ? storage : nullptr;
    // What was used a moment ago, as an activation is, has to be on the device anyway.
    if (end_ - storage->trail.last > std::min<i64>(period_ / 4, CANDIDATES)) before += storage->nbytes;
  }
  return nullptr;
}

}  // namespace devaddr
