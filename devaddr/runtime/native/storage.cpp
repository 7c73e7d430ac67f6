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
  update_lists();
}

void Storage::update_lists() {
  using State = DeviceState;
  if (!device) return;
  const State::List on_device = !block ? State::LISTS : is_immovable() ? State::IMMOVABLE : State::ON_DEVICE;
  const State::List list = tier == HOST ? State::ON_HOST : tier == FILE_TIER ? State::IN_FILE : on_device;
  if (list != list_) {
    if (list_ != State::LISTS) link_.unlink(), device->nbytes[list_] -= nbytes;
    if (list != State::LISTS) device->lists[list].append(link_), device->nbytes[list] += nbytes;
    list_ = list;
  }
  if (tier != DEVICE || !host) spare_link_.unlink();
  else if (spare_link_.next == &spare_link_) device->lists[State::SPARE_COPY].append(spare_link_);
}

void Storage::touch() {
  if (list_ != DeviceState::LISTS) device->lists[list_].append(link_);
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
