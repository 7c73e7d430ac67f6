// The runtime's core as Python sees it. _core.pyi documents each name. Arguments are trusted.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>

#include "operation.h"

char* host_pointer(nanobind::handle memory);

namespace devaddr {

void bind_deferred(nb::module_& m);
void bind_steps(nb::module_& m);

namespace {

using namespace nb::literals;
using Name = std::string_view;

const nb::call_guard<Flush> flushed;
const auto any = nb::arg().none();

constexpr Name TIERS[] = {"device", "host", "file"}, MODES[] = {"r", "w", "patch", "rw", "offload", "prefetch"};
constexpr Name LISTS[] = {"device", "host", "file", "held on device", "held on host", "spare"};

template <class Enum, size_t N> Enum parse(const Name (&names)[N], Name name) {
  for (size_t i = 0; i < N; i++)
    if (names[i] == name) return Enum(i);
  throw nb::value_error("unknown name");
}

template <class T> auto getter(Ref T::* field) {
  return [field](const T& self) { return (self.*field).object(); };
}

// A block that Python holds.
struct HeldBlock {
  Flush flush;
  Block block;

  explicit HeldBlock(Block block) : block(std::move(block)) {}
};

// A file descriptor that no finalizer of the same cycle can find closed.
struct Descriptor {
  const int number;

  explicit Descriptor(int number) : number(number) {}
  Descriptor(const Descriptor&) = delete;
  ~Descriptor() { close(number); }
};

nb::object held(Block block) { return block ? make<HeldBlock>(std::move(block)).object() : nb::none(); }

Block taken(HeldBlock* given) { return given ? std::move(given->block) : Block(); }

nb::object found(const Storage* storage) { return storage ? nb::find(storage) : nb::none(); }

void bind_timeline(nb::module_& m) {
  nb::class_<Fence>(m, "Fence")
      .def_ro("serial", &Fence::serial)
      .def_ro("sequence", &Fence::sequence)
      .def_rw("thread", &Fence::thread)
      .def_ro("is_use", &Fence::is_use)
      .def_ro("finished", &Fence::finished)
      .def_prop_ro("done", &Fence::done)
      .def_prop_ro("failure", [](const Fence& self) { return self.outcome().object(); })
      .def_prop_ro("timeline", [](const Fence& self) { return self.timeline.object(); })
      .def_prop_ro(
          "after", [](const Fence& self) { return to_list(self.after); }, flushed)
      .def("subscribe",
           [](Fence& self, nb::handle callback) {
             if (!self.finished) self.callbacks.emplace_back(callback);
             else if (!self.done()) self.timeline->callbacks.emplace(self.sequence, Ref(callback));
             return !self.done();
           })
      .def(
          "unsubscribe",
          [](Fence& self, nb::handle callback) {
            for (auto known = self.callbacks.begin(); known != self.callbacks.end(); ++known)
              if (known->ptr() == callback.ptr()) return void(self.callbacks.erase(known));
            if (!self.sequence) return;
            for (auto [known, end] = self.timeline->callbacks.equal_range(self.sequence); known != end; ++known)
              if (known->second.ptr() == callback.ptr()) return void(self.timeline->callbacks.erase(known));
          },
          flushed);

  nb::class_<Timeline>(m, "Timeline")
      .def(nb::init<bool, bool>(), nb::arg(), nb::arg() = false)
      .def_ro("is_foreign", &Timeline::is_foreign)
      .def_rw("is_permanent", &Timeline::is_permanent)
      .def_ro("submitted", &Timeline::submitted)
      .def_ro("completed", &Timeline::completed)
      .def_ro("backlog", &Timeline::backlog)
      .def(
          "advance", [](nb::handle self) { return fence_on(Owned<Timeline>(self)).object(); }, flushed)
      .def(
          "last_fence", [](nb::handle self) { return fence_on(Owned<Timeline>(self), 0).object(); }, flushed)
      .def(
          "add_event", [](Timeline& self, u64 sequence, nb::handle event) { self.add_event(sequence, Ref(event)); },
          flushed)
      .def("first_event",
           [](const Timeline& self, u64 sequence) -> nb::object {
             for (const auto& [covered, event] : self.events)
               if (covered >= sequence) return nb::make_tuple(u64(covered), event.object());
             return nb::none();
           })
      .def("complete", &Timeline::complete, flushed)
      .def(
          "fail", [](Timeline& self, nb::handle failure) { self.fail(Ref(failure)); }, flushed)
      .def("follows", &Timeline::follows)
      .def("note_wait", [](Timeline& self, const Timeline& other,
                           u64 sequence) { self.awaited[other.id] = std::max(self.awaited[other.id], sequence); })
      .def("oldest_operation", [](const Timeline& self) {
        return self.operations.empty() ? nb::none() : self.operations[0].first.object();
      });
}

void bind_pool(nb::module_& m) {
  const auto span = [](const HeldBlock& self) {
    return self.block ? self.block.operator->() : throw nb::value_error("the block was released");
  };
  nb::class_<HeldBlock>(m, "Block", nb::is_weak_referenceable())
      .def_prop_ro("segment", [=](const HeldBlock& self) { return span(self)->segment->place.memory.object(); })
      .def_prop_ro("offset", [=](const HeldBlock& self) { return span(self)->offset; })
      .def(
          "split", [](HeldBlock& self, i64 nbytes) { return held(self.block.split(aligned(nbytes))); }, flushed)
      .def("release", [](HeldBlock& self) { self.block.release(); }, flushed);

  nb::class_<Descriptor>(m, "Descriptor").def(nb::init<int>()).def_ro("number", &Descriptor::number);
#ifdef __linux__
  m.def("memory_file", [] {
    constexpr unsigned CLOSE_ON_EXEC = 1;  // MFD_CLOEXEC, which the headers of an old glibc lack
    const long number = syscall(SYS_memfd_create, "devaddr", CLOSE_ON_EXEC);
    if (number >= 0) return number;
    PyErr_SetFromErrno(PyExc_OSError);
    throw nb::python_error();
  });
#endif

  nb::class_<Pool>(m, "Pool")
      .def("__init__", [](Pool* self, nb::handle name) { new (self) Pool(Ref(name)); })
      .def_prop_ro("name", [](const Pool& self) { return self.name.object(); })
      .def_prop_rw(
          "limit", [](const Pool& self) { return self.limit < 0 ? std::nullopt : std::optional(self.limit); },
          [](Pool& self, std::optional<i64> limit) { self.limit = limit.value_or(-1); }, nb::for_setter(any))
      .def("allows", &Pool::allows)
      .def_ro("allocated", &Pool::allocated)
      .def_rw("peak", &Pool::peak)
      .def_ro("reserved", &Pool::reserved)
      .def(
          "reuse",
          [](nb::handle self, i64 nbytes, const Timeline* timeline) {
            const Owned<Pool> pool(self);
            return held({pool, pool->allocate(nbytes, timeline)});
          },
          nb::arg(), any, flushed)
      .def(
          "grow",
          [](nb::handle self, i64 nbytes, nb::handle memory, std::uintptr_t pointer, nb::handle free, i64 size,
             bool any_size) {
            const Owned<Pool> pool(self);
            return held({pool, pool->grow(nbytes, {Ref(memory), pointer}, Ref(free), size, any_size)});
          },
          nb::arg(), any, nb::arg(), any, nb::arg(), nb::arg(), flushed)
      .def(
          "remove_idle_segment", [](Pool& self, i64 keep) { return self.remove_idle_segment(keep).object(); }, flushed)
      .def(
          "busy", [](Pool& self) { return to_list(self.busy()); }, flushed)
      // With the GIL held, so that no thread takes a block past the new end meanwhile.
      .def("truncate", [](const Pool& self, int descriptor) { return !ftruncate(descriptor, self.end()); });
}

void bind_device(nb::module_& m) {
  const auto list = [](DeviceState& self, Name name) -> auto& { return self.lists[parse<size_t>(LISTS, name)]; };
  nb::class_<DeviceState>(m, "DeviceState")
      .def(
          "__init__",
          [](DeviceState* self, nb::handle pool, nb::handle consumers, nb::handle track, bool on_host) {
            new (self) DeviceState{{}, Owned<Pool>(pool), Owned<Timeline>(consumers), Ref(track), on_host};
          },
          nb::arg(), any, nb::arg(), nb::arg())
      .def("bytes_in", [](const DeviceState& self, Name name) { return self.nbytes[parse<size_t>(LISTS, name)]; })
      .def(
          "storages",
          [=](DeviceState& self, Name name, size_t most) {
            std::vector<Ref> found;
            for (auto* link = list(self, name).next; link->item && found.size() < most; link = link->next)
              found.emplace_back(nb::find(link->item));
            return to_list(std::move(found));
          },
          nb::arg(), nb::arg() = SIZE_MAX, flushed)
      .def(
          "victim",
          [](DeviceState& self, Name tier, bool despite_kernels) {
            return found(self.victim(parse<Tier>(TIERS, tier), despite_kernels));
          },
          nb::arg(), "despite_kernels"_a = false, flushed)
      .def_prop_ro("is_forecasting", [](const DeviceState& self) { return self.forecast.is_on(); })
      .def("restart_forecast", [](DeviceState& self, bool on) { self.forecast.restart(on); })
      .def("due_for_fetch", [](const DeviceState& self) { return found(self.due_for_fetch()); })
      .def("uses_until",
           [](const DeviceState& self, const Storage& storage) { return self.forecast.uses_until(storage); });
}

// The collector sees the owner and the deleter of foreign memory, which may well refer to its address.
int traverse_storage(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  if (!nb::inst_ready(self)) return 0;
  Py_VISIT(nb::inst_ptr<Storage>(self)->owner.ptr());
  Py_VISIT(nb::inst_ptr<Storage>(self)->deleter.ptr());
  Py_VISIT(nb::inst_ptr<Storage>(self)->write_notice.ptr());
  return 0;
}

// The deleter has to run before the collector takes the rest of the cycle apart.
void finalize_storage(PyObject* self) {
  const Flush flush;
  if (Storage* storage = nb::inst_ptr<Storage>(self); nb::inst_ready(self) && storage->device && storage->is_foreign)
    storage->release();
}

void bind_storage(nb::module_& m) {
  static PyType_Slot slots[] = {{Py_tp_traverse, reinterpret_cast<void*>(traverse_storage)},
                                {Py_tp_finalize, reinterpret_cast<void*>(finalize_storage)},
                                {0, nullptr}};
  nb::class_<Storage>(m, "Storage", nb::type_slots(slots))
      .def(
          "__init__",
          [](Storage* self, nb::handle device, i64 nbytes, nb::handle name) {
            new (self) Storage(Owned<DeviceState>(device), nbytes, Ref(name));
          },
          nb::arg(), nb::arg(), any)
      .def_static(
          "wrap",
          [](nb::handle pointer, nb::handle owner, nb::handle memory, nb::handle device, i64 nbytes,
             nb::handle deleter) {
            const Owned<Storage> storage = make<Storage>(Owned<DeviceState>(device), nbytes, Ref());
            storage->wrap({Ref(memory), reinterpret_cast<std::uintptr_t>(host_pointer(pointer))}, Ref(owner));
            storage->deleter = Ref(deleter);
            return storage.object();
          },
          nb::arg(), any, nb::arg().none() = nb::none(), nb::arg().none() = nb::none(), nb::arg() = 0,
          nb::arg().none() = nb::none())
      .def_prop_ro("device", [](const Storage& self) { return self.device.object(); })
      .def_prop_rw(
          "name", getter(&Storage::name), [](Storage& self, nb::handle name) { self.name = Ref(name); },
          nb::for_setter(any), nb::for_setter(flushed))
      .def_prop_rw(
          "evictable", [](const Storage& self) { return self.evictable; },
          [](Storage& self, bool evictable) { self.evictable = evictable, self.update_lists(); })
      .def_prop_ro("file", getter(&Storage::file))
      .def_prop_ro("tier", [](const Storage& self) { return TIERS[self.tier]; })
      .def_ro("nbytes", &Storage::nbytes)
      .def_ro("file_is_stale", &Storage::file_is_stale)
      .def_ro("is_foreign", &Storage::is_foreign)
      .def_ro("unwritten", &Storage::unwritten)
      .def_rw("needs_zeros", &Storage::needs_zeros)
      .def_rw("exposed", &Storage::exposed)
      .def_rw("read_only", &Storage::read_only)
      .def_rw("in_pairs", &Storage::in_pairs)
      .def_prop_ro("owner", getter(&Storage::owner))
      .def_ro("freed", &Storage::freed)
      .def_ro("was_exported", &Storage::was_exported)
      .def_ro("pins", &Storage::pins)
      .def_ro("operations", &Storage::operations)
      .def_ro("exports", &Storage::exports)
      .def_prop_ro("pointer", &Storage::pointer)
      .def_prop_ro("is_resident", &Storage::is_resident)
      .def_prop_ro("is_immovable", &Storage::is_immovable)
      .def_prop_ro("has_device_memory", &Storage::has_device_memory)
      .def_prop_ro("has_host_copy", [](const Storage& self) { return bool(self.host); })
      .def("is_idle", &Storage::is_idle, flushed)
      .def(
          "device_work", [](Storage& self) { return to_list(self.device_work()); }, flushed)
      .def("place",
           [](const Storage& self, Name tier) {
             if (parse<Tier>(TIERS, tier) == HOST && self.host)
               return nb::make_tuple(self.host->segment->place.memory.object(), self.host->offset);
             return nb::make_tuple(self.place().memory.object(), self.offset());
           })
      .def(
          "faults",
          [](Storage& self) {
            self.prune();
            const std::vector<Fault> faults = self.faults;
            nb::list found;
            for (const auto& [start, stop, failure, damaged] : faults)
              found.append(nb::make_tuple(start, stop, failure.object(), damaged));
            return found;
          },
          flushed)
      .def(
          "forget",
          [](Storage& self, nb::handle failure) {
            for (size_t i = self.faults.size(); i--;)
              if (!self.faults[i].damaged && self.faults[i].failure.object().is(failure))
                self.faults.erase(self.faults.begin() + i);
          },
          any, flushed)
      .def(
          "install", [](Storage& self, HeldBlock* block) { self.install(taken(block)); }, flushed)
      .def(
          "release_unwritten",
          [](Storage& self) {
            if (self.unwritten && !self.pins) self.release_block();
          },
          flushed)
      .def(
          "arrive",
          [](Storage& self, Name tier, HeldBlock* host, nb::handle file) {
            if (tier == "host" && !host && !self.host) return false;
            return self.arrive(parse<Tier>(TIERS, tier), taken(host), Ref(file)), true;
          },
          nb::arg(), any, any, flushed)
      .def(
          "fall_back_on",
          [](Storage& self, nb::handle file) {
            if (self.tier != FILE_TIER) self.file = Ref(file), self.file_is_stale = false;
          },
          flushed)
      .def(
          "map",
          [](Storage& self, nb::handle memory, std::uintptr_t pointer, nb::handle unmap) {
            return self.map({Ref(memory), pointer}, Ref(unmap));
          },
          flushed)
      .def(
          "evict_clean", [](Storage& self, Name tier) { return self.evict_clean(parse<Tier>(TIERS, tier)); }, flushed)
      .def("record_use", &Storage::record_use)
      .def("drop_spare_copy", &Storage::drop_spare_copy, flushed)
      .def("begin_write", &Storage::begin_write, flushed)
      .def("touch", &Storage::touch)
      .def(
          "share", [](Storage& self, int count) { return !self.freed && (self.users += count, true); }, nb::arg() = 1)
      .def(
          "drop",
          [](Storage& self, const View& view) {
            const auto known = self.known_pointers.find({view.start, view.stop});
            if (known != self.known_pointers.end() && known->second == view.serial) self.known_pointers.erase(known);
            self.update_lists(), self.drop_user();
          },
          flushed)
      .def("note_pointer",
           [](Storage& self, const View& view) {
             u64& owner = self.known_pointers.insert({{view.start, view.stop}, view.serial}).first->second;
             owner = owner == view.serial ? owner : 0;
             self.update_lists();
           })
      .def("forget_pointers",
           [](Storage& self, i64 start, i64 stop) {
             for (const auto& [range, owner] : self.known_pointers)
               if (const auto [first, last] = range; first < last && (last <= start || stop <= first)) return false;
             return self.known_pointers.clear(), self.update_lists(), true;
           })
      .def("note_write", &Storage::note_write, flushed)
      .def("set_write_notice", [](Storage& self, nb::handle notice) { self.write_notice = Ref(notice); })
      .def(
          "add_outside_stream",
          [](Storage& self, nb::handle timeline) {
            self.add_outside_stream(Owned<Timeline>(timeline)), self.was_exported = true;
          },
          flushed);

  nb::class_<Export>(m, "Export").def("__init__", [](Export* self, nb::handle storage, nb::args given) {
    std::vector<Owned<Timeline>> timelines;
    for (nb::handle timeline : given) timelines.emplace_back(timeline);
    new (self) Export(Owned<Storage>(storage), std::move(timelines));
  });
}

void bind_operation(nb::module_& m) {
  nb::class_<Operation>(m, "Operation")
      .def(
          "__init__", [](Operation* self, nb::handle timeline) { new (self) Operation(Owned<Timeline>(timeline)); },
          any)
      .def_prop_ro("timeline", [](const Operation& self) { return self.timeline.object(); })
      .def_prop_ro("fence", [](const Operation& self) { return self.fence.object(); })
      .def(
          "add",
          [](Operation& self, nb::handle storage, i64 start, i64 stop, Name mode) {
            self.add(Owned<Storage>(storage), start, stop, parse<Mode>(MODES, mode));
          },
          flushed)
      .def(
          "accesses",
          [](const Operation& self, bool faulty_only) {
            std::vector<Access> accesses;
            for (const Access& access : self.accesses)
              if (access.storage->prune(); !faulty_only || !access.storage->faults.empty()) accesses.push_back(access);
            nb::list found;
            for (const auto& [storage, start, stop, mode] : accesses)
              found.append(nb::make_tuple(storage.object(), start, stop, MODES[mode]));
            return found;
          },
          "faulty_only"_a = false, flushed)
      .def("outside_streams",
           [](const Operation& self) {
             std::vector<Ref> found;
             for (const Access& access : self.accesses)
               for (const auto& [timeline, count] : access.storage->outside_streams) found.push_back(timeline);
             return to_list(std::move(found));
           })
      .def("pin", [](Operation& self, nb::handle storage) { self.pin(Owned<Storage>(storage)); })
      .def(
          "enter",
          [](nb::pointer_and_handle<Operation> self, Name requires_, nb::tuple given, i64 backlog,
             bool is_barrier) -> nb::object {
            const auto& accesses = self.p->accesses;
            for (const Access& access : accesses) {
              Storage& storage = *access.storage;
              const auto prefetches = [&](const Access& other) {
                return other.mode == PREFETCH && other.storage.get() == &storage;
              };
              if (storage.freed || (requires_ == "idle" && !storage.is_idle()) ||
                  (requires_ == "resident" && !storage.is_resident() &&
                   std::none_of(accesses.begin(), accesses.end(), prefetches)))
                return access.storage.object();
            }
            std::vector<Owned<Fence>> after;
            for (size_t i = 0; i < given.size(); i++) after.emplace_back(given[i]);
            return self.p->enter(self.h, std::move(after), backlog, is_barrier), nb::none();
          },
          nb::arg() = "", nb::arg() = nb::tuple(), nb::arg() = 0, nb::arg() = false, flushed)
      .def("mark_queued", &Operation::mark_queued, flushed)
      .def(
          "finish", [](Operation& self, nb::handle failure, bool damaged) { self.finish(Ref(failure), damaged); },
          nb::arg().none() = nb::none(), nb::arg() = false, flushed);

  m.def(
      "unfinished",
      [](bool blocking_moves) {
        std::vector<std::pair<Ref, std::vector<Access>>> operations;
        for (auto* link = (blocking_moves ? Operation::moves : Operation::all).next; link->item; link = link->next)
          if (link->item->fence) operations.push_back({link->item->fence, link->item->accesses});
        nb::list found;
        for (const auto& [fence, accesses] : operations) {
          nb::list storages;
          for (const Access& access : accesses) storages.append(access.storage.object());
          found.append(nb::make_tuple(fence.object(), storages));
        }
        return found;
      },
      "blocking_moves"_a = false, flushed);
  m.def(
      "fail_after_fork",
      [](nb::handle failure) {
        std::vector<Operation*> orphans;
        std::vector<Ref> asynchronous;
        for (auto* link = Operation::all.next; link->item; link = link->next)
          if (link->item->thread != PyThread_get_thread_ident() || link->item->is_async())
            orphans.push_back(link->item);
        for (Operation* orphan : orphans) {
          if (orphan->is_async()) asynchronous.emplace_back(nb::find(orphan));
          if (orphan->fence) orphan->fence->callbacks.clear();
          orphan->finish(Ref(failure), true);
        }
        return to_list(std::move(asynchronous));
      },
      flushed);
}

}  // namespace

void bind_runtime(nb::module_& m) {
  bind_deferred(m), bind_timeline(m), bind_pool(m), bind_device(m), bind_storage(m), bind_operation(m);
  bind_steps(m);
}

}  // namespace devaddr
