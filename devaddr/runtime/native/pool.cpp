#include "pool.h"

#include <algorithm>

namespace devaddr {
namespace {

const Timeline* user(const Span* span) { return span->last_use ? span->last_use->timeline.get() : nullptr; }

u64 user_id(const Span* span) { return span->last_use ? span->last_use->timeline->id : 0; }

// A small block must not keep a large segment from going back to the driver.
i64 smallest_block(i64 segment) { return segment <= SMALL_SEGMENT ? 0 : segment / 2; }

// Leaves the last of each timeline's fences, unless that is done.
void keep_latest(std::vector<Owned<Fence>>& fences) {
  std::map<u64, Owned<Fence>> latest;
  for (const Owned<Fence>& fence : fences) {
    if (fence->done()) continue;
    Owned<Fence>& known = latest[fence->timeline->id];
    if (!known || known->sequence < fence->sequence) known = fence;
  }
  fences.clear();
  for (auto& [id, fence] : latest) fences.push_back(std::move(fence));
}

Span* cut(Span* span, i64 size) {
  Span* rest = new Span{span->segment, span->offset + size, span->size - size, span, span->next};
  if (span->next) span->next->previous = rest;
  span->next = rest, span->size = size, rest->last_use = span->last_use;
  return rest;
}

}  // namespace

Block Block::split(i64 size) {
  Segment& segment = *span_->segment;
  segment.smallest_block = std::min(segment.smallest_block, SMALL_SEGMENT / 4);
  Span* first = span_;
  span_ = size < first->size ? cut(first, size) : nullptr;
  return {pool_, first};
}

void Block::release(std::vector<Owned<Fence>> outstanding) {
  if (span_) pool_->free(std::exchange(span_, nullptr), std::move(outstanding));
  pool_ = {};
}

Pool::Key Pool::ByFit::key(const Span* span) {
  return {user_id(span), span->size, span->segment->serial, span->offset};
}

Pool::~Pool() {
  for (auto [segment, span] : first_spans_)
    while (span) delete std::exchange(span, span->next);
}

Span* Pool::allocate(i64 nbytes, const Timeline* timeline) {
  if (!allows(nbytes)) return nullptr;
  const i64 size = aligned(nbytes);
  Span* hole = best_fit(size, timeline);
  if (!hole) reclaim(), hole = best_fit(size, timeline);
  return hole ? take(hole, size) : nullptr;
}

Span* Pool::grow(i64 nbytes, Place place, Ref free, i64 size, bool any_size) {
  used_.push_back({std::move(place), std::move(free), size, 0, any_size, ++serials_, {}});
  Segment& segment = used_.back();
  segment.position = std::prev(used_.end());
  Span* whole = first_spans_[&segment] = new Span{&segment, 0, size};
  reserved += size;
  add_hole(whole);
  return allows(nbytes) ? take(whole, aligned(nbytes)) : nullptr;
}

Span* Pool::borrow(i64 nbytes, Place place, Ref free) {
  Span* span = grow(nbytes, std::move(place), std::move(free), aligned(nbytes), true);
  span->segment->is_borrowed = true;
  return span;
}

void Pool::free(Span* span, std::vector<Owned<Fence>> outstanding) {
  allocated -= span->size;
  if (tracing) trace(name, "free", span->size);
  if (span->segment->is_borrowed) return call_later(remove_segment(used_, *span->segment).release());
  if (span->last_use) outstanding.push_back(std::exchange(span->last_use, {}));
  if (outstanding.size() > 1) keep_latest(outstanding);
  if (outstanding.size() > 1) return contended_.push_back({span, std::move(outstanding)});
  if (!outstanding.empty() && !outstanding[0]->done()) span->last_use = outstanding[0];
  add_hole(span);
}

Ref Pool::remove_idle_segment(i64 keep) {
  if (reserved > keep && idle_.empty()) reclaim();
  if (reserved <= keep || idle_.empty()) return {};
  return remove_segment(idle_, idle_.front());
}

// One that is a single span.
Ref Pool::remove_segment(std::list<Segment>& list, Segment& segment) {
  Span* whole = first_spans_.extract(&segment).mapped();
  holes_.erase(whole);
  delete whole;
  reserved -= segment.size;
  Ref free = std::move(segment.free);
  list.erase(segment.position);
  return free;
}

std::vector<Owned<Fence>> Pool::busy() {
  reclaim();
  std::vector<Owned<Fence>> fences;
  for (const Span* hole : busy_holes_) fences.push_back(hole->last_use);
  for (const auto& [span, uses] : contended_) fences.insert(fences.end(), uses.begin(), uses.end());
  keep_latest(fences);
  return fences;
}

i64 Pool::end() const { return holes_.empty() ? 0 : (*holes_.rbegin())->offset; }

Span* Pool::best_fit(i64 size, const Timeline* timeline) {
  for (const u64 id : {timeline && !busy_holes_.empty() ? timeline->id : 0, u64(0)}) {
    for (auto hole = holes_.lower_bound(Key{id, size, 0, 0}); hole != holes_.end() && user_id(*hole) == id; ++hole)
      if (size >= (*hole)->segment->smallest_block) return *hole;
    if (!id) break;
  }
  return nullptr;
}

Span* Pool::take(Span* hole, i64 size) {
  remove_hole(hole);
  if (!hole->previous && !hole->next && !hole->last_use) used_.splice(used_.end(), idle_, hole->segment->position);
  if (hole->size > size) add_hole(cut(hole, size));
  allocated += size, peak = std::max(peak, allocated);
  if (tracing) trace(name, "allocate", size);
  return hole;
}

// Holes merge if the same timeline still uses both, or none uses either.
void Pool::add_hole(Span* span) {
  const auto merges = [&](const Span* other) { return other && other->is_hole && user(other) == user(span); };
  if (merges(span->next)) remove_hole(span->next), absorb_next(span);
  if (merges(span->previous)) remove_hole(span = span->previous), absorb_next(span);
  Segment& segment = *span->segment;
  if (!span->previous && !span->next && !span->last_use) {
    idle_.splice(idle_.end(), used_, segment.position);
    segment.smallest_block = segment.takes_any_size ? 0 : smallest_block(segment.size);
  }
  span->is_hole = true;
  if (span->size >= segment.smallest_block) {
    if (spare_node_) spare_node_.value() = span, holes_.insert(std::move(spare_node_));
    else holes_.insert(span);
  }
  if (span->last_use) busy_holes_.insert(span);
}

void Pool::remove_hole(Span* span) {
  span->is_hole = false;
  if (auto node = holes_.extract(span)) spare_node_ = std::move(node);
  if (span->last_use) busy_holes_.erase(span);
}

void Pool::absorb_next(Span* span) {
  const Span* next = span->next;
  if (next->last_use && next->last_use->sequence > span->last_use->sequence) span->last_use = next->last_use;
  span->size += next->size, span->next = next->next;
  if (span->next) span->next->previous = span;
  delete next;
}

// Offers to everyone the freed memory whose device work is done by now.
void Pool::reclaim() {
  for (auto& [span, uses] : std::exchange(contended_, {})) {
    keep_latest(uses);
    if (uses.size() > 1) {
      contended_.push_back({span, std::move(uses)});
      continue;
    }
    if (!uses.empty()) span->last_use = uses[0];
    add_hole(span);
  }
  for (auto next = busy_holes_.begin(); next != busy_holes_.end();)
    if (Span* hole = *next++; hole->last_use->done()) remove_hole(hole), hole->last_use = {}, add_hole(hole);
}

}  // namespace devaddr
