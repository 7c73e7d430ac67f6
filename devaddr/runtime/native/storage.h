// `Storage`: the bytes behind one or more addresses, where they lie, and the operations that still use them.
#pragma once

#include "forecast.h"
#include "pool.h"

namespace devaddr {

enum Tier { DEVICE, HOST, FILE_TIER };

// The uses of one storage by operations that end in order, so that a later use can replace an earlier one.
class Uses {
 public:
  struct Use {
    i64 start, stop;
    Owned<Fence> fence;
  };
  enum Order {
    STREAM,   // the asynchronous operations of one timeline
    KERNELS,  // the closed `use()` blocks of one timeline
    SINGLE,   // one blocking call or open `use()` block, which nothing else is ordered with
  };

  Uses(Order order, const void* source, bool writes, Use use)
      : order(order), source(source), writes(writes), newest(std::move(use)) {}

  Order order;
  const void* source;  // the timeline; for a single operation, its fence
  bool writes;
  Use newest;
  std::map<i64, Use> older;  // disjoint, by start

  void add(Use use);
  const Owned<Fence>* last_overlapping(i64 start, i64 stop) const;  // null if there is none, or it is done
};

// What a failed write leaves on its storage.
struct Fault {
  i64 start, stop;
  Ref failure;
  bool damaged;  // it had begun, so the range holds neither the old values nor the new
};

struct Storage;

// A device's pool, and its storages, least recently used first.
struct DeviceState {
  enum List { ON_DEVICE, ON_HOST, IN_FILE, HELD_ON_DEVICE, HELD_ON_HOST, SPARE_COPY, LISTS };

  Flush flush;
  Owned<Pool> pool;
  Owned<Timeline> consumers;  // stands for other libraries' streams; null if the device cannot wait for those
  Ref track;                  // in traces
  bool on_host;               // the host can work on the device's memory in place
  Link<Storage> lists[LISTS] = {Link<Storage>(), Link<Storage>(), Link<Storage>(),
                                Link<Storage>(), Link<Storage>(), Link<Storage>()};
  i64 nbytes[LISTS] = {};
  Forecast forecast = {};

  // The least recently used storage in a tier that can move; in a loop, the one that is needed last.
  Storage* victim(Tier tier, bool despite_kernels);
  Storage* due_for_fetch() const;
};

// `tier` says which of `block`, `host` and `file` holds the values. A copy in a slower tier is kept until the
// next write, so that unchanged data is not offloaded twice.
struct Storage {
  Flush flush;
  Owned<DeviceState> device;  // null for the caller's arrays and files, which carry no order
  Ref name;
  i64 nbytes = 0;

  Tier tier = DEVICE;
  Block block, host;
  Ref file;
  bool file_is_stale = false;

  bool is_foreign = false;  // then `foreign` stands in for `block`
  Place foreign;
  Ref owner, deleter;
  Ref write_notice;       // called for each write, so that the owner's library can count them
  bool in_pairs = false;  // the owner's library calls two 4-bit values one element

  // The streams on which other libraries may be using it unannounced, each with the count of those that do.
  std::vector<std::pair<Owned<Timeline>, i64>> outside_streams;

  bool unwritten = true;    // it reads as zeros, whatever the block holds
  bool needs_zeros = true;  // False: until it is written, the block may be shown as it is
  bool exposed = false;     // written by other means than a plan, so padding may not be zero
  bool evictable = true;
  bool read_only = false, freed = false, was_exported = false;

  i64 users = 1;       // addresses and exports that were not freed by name
  int operations = 0;  // that have entered and not finished
  int pins = 0;        // operations that count on `block`
  int pending_offloads = 0, exports = 0;
  // The ranges whose `ptr` was taken, each with the serial of the view that it was taken of; 0 if there are several.
  std::map<std::pair<i64, i64>, u64> known_pointers;

  std::vector<Uses> uses;
  std::vector<Fault> faults;
  Forecast::History history{this};

  Storage(Owned<DeviceState> device, i64 nbytes, Ref name)
      : device(std::move(device)), name(std::move(name)), nbytes(nbytes) {}
  Storage(const Storage&) = delete;
  ~Storage() { release(); }

  void wrap(Place place, Ref its_owner) {
    foreign = std::move(place), owner = std::move(its_owner);
    is_foreign = exposed = true, unwritten = false;
    update_lists();
  }

  bool is_resident() const { return tier == DEVICE && !pending_offloads; }
  bool has_device_memory() const { return block || is_foreign || !nbytes; }
  bool is_immovable() const { return is_foreign || exports || !known_pointers.empty(); }
  bool on_host() const { return device ? device->on_host : foreign.pointer != 0; }
  bool is_idle();
  const Place& place() const { return block ? block->segment->place : foreign; }
  i64 offset() const { return block ? block->offset : 0; }
  std::uintptr_t pointer() const { return place().pointer ? place().pointer + offset() : 0; }

  void add_use(Uses::Order order, const void* source, bool writes, Uses::Use use);
  void close_use(const Fence& block);       // of a `use()` block whose kernels are all queued
  void prune();                             // forgets the uses that are done
  std::vector<Owned<Fence>> device_work();  // that may be outstanding

  bool allocate(const Timeline* timeline);  // from the pool as it is; whether it has device memory then
  void install(Block given);
  void release_block();
  void arrive(Tier to, Block host_copy, Ref file_copy);
  bool map(Place pages, Ref unmap);
  bool evict_clean(Tier to);
  void begin_write(bool replaces_all);
  void drop_spare_copy();
  void add_outside_stream(const Owned<Timeline>& timeline);
  void remove_outside_stream(const Owned<Timeline>& timeline);
  void note_write() const;
  void drop_user();
  void release();
  void update_lists();
  void touch();
  void record_use();  // for the forecast: it is needed on the device now

 private:
  DeviceState::List list_ = DeviceState::LISTS;
  Link<Storage> link_{this}, spare_link_{this};
};

// A tensor in a storage. runtime/storage.py adds its methods.
struct View {
  static inline u64 count = 0;

  Flush flush;
  const u64 serial = ++count;
  Owned<Storage> storage;
  Ref layout;
  i64 start, stop;          // the bytes of the storage that it lies within
  bool read_only = false;   // even if the storage is not
  bool fills_range = true;  // as in its layout
  i64 lead = 0;             // likewise

  View(Owned<Storage> storage, i64 start, nb::handle layout, i64 nbytes)
      : storage(std::move(storage)), layout(layout), start(start), stop(start + nbytes) {}
};

// Keeps a storage alive, and on its device, for another library.
struct Export {
  Flush flush;
  Owned<Storage> storage;
  std::vector<Owned<Timeline>> timelines;  // on which that library may use it

  Export(Owned<Storage> exported, std::vector<Owned<Timeline>> timelines);
  Export(const Export&) = delete;
  ~Export();
};

// Foreign memory that no address needs any more. deleters.py lets go of it, once `device_work` is done.
struct Released {
  Ref owner, deleter;
  std::vector<Owned<Fence>> device_work;
};
void queue_deleter(Released released);

}  // namespace devaddr
