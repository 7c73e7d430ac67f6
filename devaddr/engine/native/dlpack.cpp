// DLPack capsules. Their deleters must be C: a Python callback is unsafe while an exception is in flight.
#include <nanobind/nanobind.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstdint>

namespace nb = nanobind;

namespace {

struct Tensor {
  void* data;
  std::int32_t device_type, device_index, rank;
  std::uint8_t code, bits;
  std::uint16_t lanes;
  std::int64_t *shape, *strides;
  std::uint64_t offset;
};

struct Legacy {
  static constexpr const char *FRESH = "dltensor", *USED = "used_dltensor";
  static constexpr std::uint64_t flags = 0;
  Tensor tensor;
  void* context;
  void (*deleter)(Legacy*);
};

struct Versioned {
  static constexpr const char *FRESH = "dltensor_versioned", *USED = "used_dltensor_versioned";
  std::uint32_t major = 1, minor = 1;
  void* context;
  void (*deleter)(Versioned*);
  std::uint64_t flags;
  Tensor tensor;
};

using Sizes = std::vector<std::int64_t>;
using Fields = std::tuple<std::tuple<int, int>, std::tuple<int, int, int>, Sizes, Sizes, std::uint64_t>;

template <class Managed> void release(void* pointer) noexcept {
  const nb::error_scope keep_pending_exception;
  if (auto* managed = static_cast<Managed*>(pointer); managed->deleter) managed->deleter(managed);
}

template <class Managed> nb::object wrap(nb::object owner, std::uintptr_t pointer, const Fields& fields) {
  struct Export {
    Managed managed;
    Sizes shape, strides;
    nb::object owner;
  };
  const auto& [device, type, shape, strides, flags] = fields;
  auto* made = new Export{{}, shape, strides, std::move(owner)};
  made->managed.tensor = {reinterpret_cast<void*>(pointer),
                          std::get<0>(device),
                          std::get<1>(device),
                          int(shape.size()),
                          std::uint8_t(std::get<0>(type)),
                          std::uint8_t(std::get<1>(type)),
                          std::uint16_t(std::get<2>(type)),
                          made->shape.data(),
                          made->strides.data(),
                          0};
  if constexpr (std::is_same_v<Managed, Versioned>) made->managed.flags = flags;
  made->managed.context = made;
  made->managed.deleter = [](Managed* managed) {
    if (!Py_IsInitialized()) return;
    const PyGILState_STATE state = PyGILState_Ensure();
    delete static_cast<Export*>(managed->context);
    PyGILState_Release(state);
  };
  return nb::steal(PyCapsule_New(&made->managed, Managed::FRESH, [](PyObject* capsule) {
    if (PyCapsule_IsValid(capsule, Managed::FRESH)) release<Managed>(PyCapsule_GetPointer(capsule, Managed::FRESH));
  }));
}

nb::tuple to_tuple(const std::int64_t* values, int count) {
  const nb::tuple tuple = nb::steal<nb::tuple>(PyTuple_New(count));
  for (int i = 0; i < count; i++) PyTuple_SetItem(tuple.ptr(), i, PyLong_FromLongLong(values[i]));
  return tuple;
}

template <class Managed> nb::tuple unwrap(nb::handle capsule) {
  auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), Managed::FRESH));
  if constexpr (std::is_same_v<Managed, Versioned>)
    if (managed->major != 1) throw nb::buffer_error("the DLPack capsule is not of version 1.x");
  PyCapsule_SetName(capsule.ptr(), Managed::USED);
  const nb::capsule owner(managed, release<Managed>);
  const Tensor& t = managed->tensor;
  const nb::object strides = t.strides ? nb::object(to_tuple(t.strides, t.rank)) : nb::none();
  return nb::make_tuple(owner, reinterpret_cast<std::uintptr_t>(t.data) + t.offset,
                        nb::make_tuple(t.code, t.bits, t.lanes, to_tuple(t.shape, t.rank), strides, +managed->flags));
}

}  // namespace

void bind_dlpack(nb::module_& m) {
  m.def("wrap_dlpack", [](nb::object owner, std::uintptr_t pointer, const Fields& fields, bool versioned) {
    return versioned ? wrap<Versioned>(owner, pointer, fields) : wrap<Legacy>(owner, pointer, fields);
  });
  m.def("unwrap_dlpack", [](nb::handle capsule) {
    if (PyCapsule_IsValid(capsule.ptr(), Versioned::FRESH)) return unwrap<Versioned>(capsule);
    if (PyCapsule_IsValid(capsule.ptr(), Legacy::FRESH)) return unwrap<Legacy>(capsule);
    throw nb::buffer_error("expected a DLPack capsule that has not been consumed");
  });
}
