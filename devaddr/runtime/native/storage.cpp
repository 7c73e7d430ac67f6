#include "storage.h"

#include <algorithm>

namespace devaddr {

void Uses::add(Use use) {
  Use old = std::exchange(newest, std::move(use));
  if (old.fence->done() || (newest.start <= old.start && old.stop <= newest.stop)) return;
  const auto split_at = [&](i64 offset) {
    if (auto found = older.lower_bound(offset); found != older.begin())
      if (Use& before = (--found)->second; before.stop > offset)
        older.emplace(offset, Use{offset, before.stop, before.fence}), before.stop = offset;
    return older.lower_bound(offset);
  };
  const auto last = split_at(old.stop), first = split_at(old.start);
  older.emplace_hint(older.erase(first, last), old.start, old);
}

const Owned<Fence>* Uses::last_overlapping(i64 start, i64 stop) const {
  if (newest.start < stop && start < newest.stop) return &newest.fence;
  const Use* last = nullptr;
  auto found = older.upper_bound(start);
  if (found != older.begin()) --found;
  for (; found != older.end() && found->first < stop; ++found)
    if (const Use& use = found->second; use.stop > start && (!last || use.fence->serial > last->fence->serial))
      last = &use;
  return last && !last->fence->done() ? &last->fence : nullptr;
}

Storage* DeviceState::victim(Tier tier, bool despite_kernels) {
  constexpr int RIVALS = 8;
  const auto can_move = [&](Storage* storage) {
    return !storage->pins && (despite_kernels ? !storage->operations : storage->is_idle());
  };
  Storage* best = nullptr;
  Link<Storage>& head = lists[tier];
  for (const Storage* last = head.previous->item; Storage* storage = head.next->item;) {
    if (can_move(storage)) best = storage;
    else storage->touch();  // so that the next search does not meet it first
    if (best || storage == last) break;
  }
  if (!best || tier != DEVICE || !forecast.sees_loop()) return best;
  // While few storages of a loop are offloaded, they are kept apart, so that each pass fetches as many of them.
  const i64 offloaded = nbytes[ON_HOST] + nbytes[IN_FILE];
  const auto distance = [&](const Storage* storage) {
    const bool are_few = 4 * offloaded <= pool->allocated && offloaded < 6 * storage->nbytes;
    const i64 uses = forecast.uses_until(*storage);
    return uses == Forecast::NEVER || !are_few || !storage->history.neighbour_was_evicted ? uses : uses - uses / 4;
  };
  const Link<Storage>* link = forecast.by_next_use.previous;
  for (int i = 0; i < RIVALS && link->item; i++, link = link->previous)
    if (distance(link->item) > distance(best) && can_move(link->item)) best = link->item;
  return best;
}

// What is fetched ahead takes the room of what the loop would keep, so it adds to the bytes that a pass fetches.
Storage* DeviceState::due_for_fetch() const {
  return forecast.next_missing(std::min(nbytes[ON_HOST] + nbytes[IN_FILE], pool->allocated) / 16);
}

bool Storage::is_idle() { return prune(), uses.empty() && !operations; }

void Storage::add_use(Uses::Order order, const void* source, bool writes, Uses::Use use) {
  for (Uses& known : uses)
    if (known.order == order && known.source == source && known.writes == writes) return known.add(std::move(use));
  uses.emplace_back(order, source, writes, std::move(use));
}

void Storage::close_use(const Fence& block) {
  for (size_t i = uses.size(); i--;) {
    if (uses[i].source != &block) continue;
    Uses open = std::move(uses[i]);
    uses.erase(uses.begin() + i);
    for (auto& [start, use] : open.older) add_use(Uses::KERNELS, block.timeline.get(), open.writes, std::move(use));
    add_use(Uses::KERNELS, block.timeline.get(), open.writes, std::move(open.newest));
  }
}

void Storage::prune() {
  // No operation is left to record the failure of device work that the host has finished with.
  const auto ended = [&](const Uses::Use& use) {
    if (!use.fence->done()) return false;
    if (Ref failure = use.fence->sequence ? use.fence->outcome() : Ref())
      faults.push_back({use.start, use.stop, std::move(failure), true});
    return true;
  };
  for (size_t i = uses.size(); i--;) {
    Uses& each = uses[i];
    if (const Timeline* timeline = each.newest.fence->timeline.get();
        each.writes && timeline && !timeline->failures.empty()) {
      for (auto use = each.older.begin(); use != each.older.end();)
        use = ended(use->second) ? each.older.erase(use) : ++use;
      ended(each.newest);
    }
    if (each.newest.fence->done()) uses.erase(uses.begin() + i);
  }
}

std::vector<Owned<Fence>> Storage::device_work() {
  std::vector<Owned<Fence>> fences;
  for (const Uses& each : uses)
    if (const Owned<Fence>& fence = each.newest.fence; fence->finished && !fence->done()) fences.push_back(fence);
  return fences;
}

bool Storage::allocate(const Timeline* timeline) {
  if (has_device_memory()) return true;
  if (Span* span = device->pool->allocate(nbytes, timeline)) install({device->pool, span});
  return has_device_memory();
}

void Storage::install(Block given) {
  if (block || freed) return;
  if (tracing) trace(device->track, "allocate", nbytes, name);
  block = std::move(given);
  // The first access writes all of it, so it is enough to inherit the last owner's work as a read. But a part of an
  // `empty` may be read before it is written.
  if (Owned<Fence> last_use = std::exchange(block->last_use, {}))
    add_use(Uses::SINGLE, last_use.get(), !needs_zeros, {0, nbytes, last_use});
  update_lists();
}

void Storage::release_block() {
  if (!block) return;
  std::vector<Owned<Fence>> outstanding = device_work();
  if (std::exchange(was_exported, false) && device->consumers) outstanding.push_back(fence_on(device->consumers));
  block.release(std::move(outstanding));
  update_lists();
}

// Records a complete copy in a tier, and lets go of those in faster ones.
void Storage::arrive(Tier to, Block host_copy, Ref file_copy) {
  if (host_copy) host = std::move(host_copy);
  if (file_copy) file = std::move(file_copy), file_is_stale = false;
  if (to == FILE_TIER) host.release();
  tier = to, unwritten = false;
  if (to != DEVICE && !pins) release_block();
  update_lists();
}

// Brings it from its file to the device with no copy: `pages` are a mapping of that file.
bool Storage::map(Place pages, Ref unmap) {
  if (tier != FILE_TIER || operations || block || !device->pool->allows(nbytes)) return false;
  install({device->pool, device->pool->borrow(nbytes, std::move(pages), std::move(unmap))});
  return arrive(DEVICE, {}, {}), true;
}

// An eviction in one step, if the tier has a current copy and nothing uses the storage.
bool Storage::evict_clean(Tier to) {
  const bool has_copy = to == HOST ? bool(host) : file && !file_is_stale;
  if (!has_copy || tier >= to || pins || is_immovable() || !outside_streams.empty() || !is_idle()) return false;
  return arrive(to, {}, {}), true;
}

void Storage::begin_write(bool replaces_all) {
  unwritten = false;
  if (tier == FILE_TIER || !(host || file)) return;
  file_is_stale = true;
  if (replaces_all) file = {};
  drop_spare_copy();
}

void Storage::drop_spare_copy() {
  if (tier == DEVICE) host.release(), update_lists();
}

void Storage::add_outside_stream(const Owned<Timeline>& timeline) {
  for (auto& [known, count] : outside_streams)
    if (known.get() == timeline.get()) return void(count++);
  outside_streams.push_back({timeline, 1});
}

// Kernels that were launched there by now may still be running.
void Storage::remove_outside_stream(const Owned<Timeline>& timeline) {
  const auto known = std::find_if(outside_streams.begin(), outside_streams.end(),
                                  [&](const auto& each) { return each.first.get() == timeline.get(); });
  if (--known->second) return;
  outside_streams.erase(known);
  // If the stream may be destroyed by now or later, only a wait for the whole device is safe.
  const Owned<Timeline>& last = timeline->is_foreign && !timeline->is_permanent ? device->consumers : timeline;
  if (nbytes && last) add_use(Uses::KERNELS, last.get(), true, {0, nbytes, fence_on(last)});
}

void Storage::note_write() const {
  if (write_notice) call_later(Ref(write_notice).release());
}

void Storage::drop_user() {
  freed = !--users;
  if (freed && !operations) release();
}

void Storage::release() {
  freed = true, tier = DEVICE;
  release_block();
  host.release();
  if (Released released{std::move(owner), std::move(deleter), device_work()};
      released.deleter || (released.owner && !released.device_work.empty()))
    queue_deleter(std::move(released));
  file = {}, foreign = {}, write_notice = {};
  uses.clear(), faults.clear();
  if (device && history.last >= 0) device->forecast.forget(*this);
  update_lists();
}

void Storage::update_lists() {
  using State = DeviceState;
  if (!device) return;
  State::List list = State::LISTS;
  if (tier == FILE_TIER) list = State::IN_FILE;
  else if (tier == HOST) list = evictable ? State::ON_HOST : State::HELD_ON_HOST;
  else if (block || (is_foreign && !freed))
    list = evictable && !is_immovable() ? State::ON_DEVICE : State::HELD_ON_DEVICE;
  if (list != list_) {
    if (list_ == State::ON_DEVICE && tier != DEVICE) device->forecast.note_eviction(*this);
    if (list_ != State::LISTS) link_.unlink(), history.link.unlink(), device->nbytes[list_] -= nbytes;
    if (list != State::LISTS) device->lists[list].append(link_), device->nbytes[list] += nbytes;
    if (list == State::ON_DEVICE && history.last >= 0) device->forecast.rank(*this);
    list_ = list;
  }
  if (tier != DEVICE || !host) spare_link_.unlink();
  else if (spare_link_.next == &spare_link_) device->lists[State::SPARE_COPY].append(spare_link_);
}

void Storage::touch() {
  if (list_ != DeviceState::LISTS) device->lists[list_].append(link_);
}

void Storage::record_use() {
  device->forecast.record(*this);
  if (list_ == DeviceState::ON_DEVICE) device->forecast.rank(*this);
}

Export::Export(Owned<Storage> exported, std::vector<Owned<Timeline>> given)
    : storage(std::move(exported)), timelines(std::move(given)) {
  for (const Owned<Timeline>& timeline : timelines) storage->add_outside_stream(timeline);
  storage->users++, storage->exports++, storage->freed = false;  // its `use()` block has kept it until now
  storage->update_lists();
}

Export::~Export() {
  for (const Owned<Timeline>& timeline : timelines) storage->remove_outside_stream(timeline);
  storage->exports--, storage->was_exported = true;
  storage->update_lists();
  storage->drop_user();
}

}  // namespace devaddr
