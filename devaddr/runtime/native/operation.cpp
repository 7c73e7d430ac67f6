#include "operation.h"

#include <algorithm>
#include <cstring>

namespace devaddr {

// A fence that nobody has kept is used again: making one is a fifth of the cost of a `use()` block.
static std::vector<Owned<Fence>>& spare_fences = *new std::vector<Owned<Fence>>;

static std::vector<std::vector<Access>>& spare_lists = *new std::vector<std::vector<Access>>;  // likewise

static Owned<Fence> new_fence() {
  if (spare_fences.empty()) return make<Fence>();
  Owned<Fence> fence = std::move(spare_fences.back());
  spare_fences.pop_back();
  fence->serial = ++Fence::count, fence->finished = false;
  return fence;
}

// A `use()` block that is dropped open has ended like one that raised. Any other operation was cut short.
Operation::~Operation() {
  if (is_use) mark_queued();
  finish({}, !is_use, false);
  if (fence && Py_REFCNT(fence.ptr()) == 1 && !fence->sequence && !fence->failure && spare_fences.size() < 16)
    fence->timeline = {}, spare_fences.push_back(std::move(fence));
}

void Operation::add(Owned<Storage> storage, i64 start, i64 stop, Mode mode) {
  if (!storage->device) return;
  if (!accesses.capacity() && !spare_lists.empty()) accesses.swap(spare_lists.back()), spare_lists.pop_back();
  accesses.push_back({std::move(storage), start, stop, mode});
}

void Operation::pin(Owned<Storage> storage) {
  if (link_.next == &link_) all.append(link_);
  storage->pins++;
  pinned_.push_back(std::move(storage));
}

// What an access must exclude. A write that may find the bytes out of place claims them all, and so does a
// `use()` that has to zero them.
Access Operation::claim(const Access& access) const {
  const Storage& storage = *access.storage;
  if (is_use && storage.unwritten) return {access.storage, 0, storage.nbytes, UPDATE};
  const bool widens =
      access.mode != READ && (storage.unwritten || storage.pending_offloads || storage.tier == FILE_TIER);
  return widens ? Access{access.storage, 0, storage.nbytes, access.mode} : access;
}

// Visits the fences that this has to wait for, other than by the order of its own stream.
template <class Visit> void Operation::for_each_dependency(Visit visit) {
  const auto follow = [&](const Owned<Fence>& earlier) {
    if (!(is_use && timeline && timeline->follows(*earlier))) visit(earlier);
  };
  if (is_use && timeline && timeline->barrier) follow(timeline->barrier);
  for (const Access& access : accesses) {
    access.storage->prune();
    if (access.start == access.stop) continue;
    for (const auto& [shared, count] : access.storage->outside_streams)
      if (shared.get() != timeline.get()) follow(fence_on(shared));
    if (access.storage->uses.empty()) continue;
    const auto [storage, start, stop, mode] = claim(access);
    for (const Uses& uses : storage->uses) {
      const Fence& newest = *uses.newest.fence;
      // The stream runs its own earlier work first. An open `use()` block has not queued all of its work yet.
      const bool in_stream_order =
          is_async() && newest.timeline.get() == timeline.get() && (newest.finished || !newest.is_use);
      if (in_stream_order || (mode == READ && !uses.writes)) continue;
      const Owned<Fence>* earlier = uses.last_overlapping(start, stop);
      if (!earlier) continue;
      // Within its own open block, a thread follows only the kernels that it has launched so far.
      const bool own_block = newest.is_use && !newest.finished && newest.thread == PyThread_get_thread_ident();
      if (!own_block || access.moves()) follow(*earlier);
      else if (newest.timeline && newest.timeline->has_queue) follow(fence_on(newest.timeline));
    }
  }
}

bool Operation::try_start(bool shows_memory) {
  if (fence) return false;
  bool waits = false;
  for_each_dependency([&](const Owned<Fence>&) { waits = true; });
  if (waits) return false;
  // A conversion replaces its destination, but kernels see the memory as it is.
  const auto lacks_zeros = [&](const Access& access) {
    const Storage& storage = *access.storage;
    return storage.unwritten && storage.needs_zeros && storage.nbytes && (shows_memory || !access.is_whole());
  };
  for (const Access& access : accesses) {
    const Storage& storage = *access.storage;
    if (storage.freed || !storage.is_resident() || !storage.faults.empty()) return false;
    if (access.writes() ? storage.read_only : storage.unwritten && !shows_memory) return false;
    if (lacks_zeros(access) && (!storage.device->on_host || storage.nbytes > LARGEST_FILL)) return false;
  }
  std::vector<Storage*> allocated;
  for (const Access& access : accesses) {
    if (access.storage->has_device_memory()) continue;
    if (!access.storage->allocate(timeline.get())) {
      for (Storage* storage : allocated) storage->release_block();
      return false;
    }
    allocated.push_back(access.storage.get());
  }
  for (const Access& access : accesses) {
    Storage& storage = *access.storage;
    if (lacks_zeros(access)) std::memset(reinterpret_cast<void*>(storage.pointer()), 0, storage.nbytes);
    if (storage.nbytes && (access.writes() || storage.unwritten))
      storage.begin_write(!shows_memory && access.is_whole());
    storage.exposed |= shows_memory && access.writes();
    storage.touch();
  }
  return true;
}

void Operation::enter(nb::handle self, std::vector<Owned<Fence>> after, i64 backlog, bool is_barrier) {
  for_each_dependency([&](const Owned<Fence>& earlier) {
    if (after.empty() || after.back().get() != earlier.get()) after.push_back(earlier);
  });
  fence = new_fence();
  fence->timeline = timeline, fence->thread = PyThread_get_thread_ident(), fence->is_use = is_use;
  fence->after = std::move(after);
  all.append(link_);
  if (is_async()) {
    if (!timeline->operations.empty()) fence->after.push_back(timeline->operations.back().second);
    timeline->operations.push_back({Ref(self), fence});
    timeline->backlog += backlog_ = backlog;
    if (is_barrier) timeline->barrier = fence;
    completed_at_entry_ = timeline->completed;
  }
  const void* source = is_async() ? static_cast<void*>(timeline.get()) : fence.get();
  for (const Access& access : accesses) {
    const auto [storage, start, stop, mode] = claim(access);
    if (access.start < access.stop)
      storage->add_use(is_async() ? Uses::STREAM : Uses::SINGLE, source, mode != READ, {start, stop, fence});
    storage->operations++, storage->pending_offloads += mode == OFFLOAD;
    storage->touch();
    if (access.moves() && !is_async()) moves.append(move_link_);
  }
}

// All its device work is on the stream's queue now.
void Operation::mark_queued() {
  if (!fence || fence->finished || !timeline || !timeline->has_queue) return;
  fence->sequence = ++timeline->submitted;
  if (is_use) fence->serial = ++Fence::count;
  // It may read what failed work has left, and there may be no later look at its inputs.
  if (const auto& failures = timeline->failures; is_async() && !failures.empty())
    if (failures.back().last > completed_at_entry_) fence->failure = failures.back().failure;
}

void Operation::finish(Ref failure, bool damaged, bool repairs) {
  link_.unlink(), move_link_.unlink();
  for (const Owned<Storage>& storage : std::exchange(pinned_, {}))
    if (!--storage->pins && storage->tier != DEVICE) storage->release_block();
  if (!fence || fence->finished) return;
  if (!failure && fence->failure) failure = fence->failure, damaged = true;
  fence->finished = true, fence->failure = failure;
  if (failure) fence->sequence = 0;
  for (const auto& [storage, start, stop, mode] : accesses) {
    if (mode != READ && mode < OFFLOAD) {
      const bool is_damaged = damaged && storage->tier != FILE_TIER;  // where a write goes to a draft
      if (failure || damaged) storage->faults.push_back({start, stop, failure, is_damaged});
      else if (mode == WRITE && repairs)  // the damaged ranges that it has replaced whole
        for (Fault& fault : storage->faults) fault.damaged &= fault.start < start || stop < fault.stop;
    }
    if (is_use && fence->sequence && start < stop) storage->close_use(*fence);
    storage->pending_offloads -= mode == OFFLOAD;
    storage->prune();
    if (!--storage->operations && storage->freed) storage->release();
  }
  accesses.clear();
  if (accesses.capacity() <= 16 && spare_lists.size() < 16) spare_lists.push_back(std::move(accesses));
  if (is_async()) {
    auto& operations = timeline->operations;
    while (!operations.empty() && operations.front().second->finished) operations.pop_front();
    timeline->backlog -= backlog_;
    if (timeline->barrier.get() == fence.get()) timeline->barrier = {};
  }
  fence->after.clear();
  for (Ref& callback : std::exchange(fence->callbacks, {})) call_later(callback.release());
}

}  // namespace devaddr
