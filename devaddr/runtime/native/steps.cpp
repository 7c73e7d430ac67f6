// What a framework calls for every operator: views, `use()` blocks and one-step copies.
//
// These take their arguments through CPython's own calling convention. nanobind's would double their cost.
#include <cstring>

#include "../../engine/native/gil.h"
#include "../../engine/native/program.h"
#include "operation.h"

char* host_pointer(nanobind::handle memory);

namespace devaddr {
namespace {

using Arguments = PyObject* const*;

template <nb::object (*function)(PyObject* self, Arguments), int COUNT>
PyObject* call(PyObject* self, Arguments arguments, Py_ssize_t count) {
  if (count != COUNT) return PyErr_Format(PyExc_TypeError, "expected %d arguments, got %zd", COUNT, count);
  const Flush flush;
  try {
    return function(self, arguments).release().ptr();
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  }
  return nullptr;
}

template <nb::object (*function)(PyObject*, Arguments), int COUNT> PyMethodDef method(const char* name, int flags = 0) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(call<function, COUNT>)), METH_FASTCALL | flags,
          nullptr};
}

// Views.

i64 nbytes_of(nb::handle layout) {
  static const nb::handle NBYTES = PyUnicode_InternFromString("nbytes");
  return nb::cast<i64>(nb::getattr(layout, NBYTES));
}

nb::object view_of_new_storage(PyObject* type, Arguments arguments) {
  const nb::handle device = arguments[0], layout = arguments[1], name = arguments[2];
  const i64 nbytes = nbytes_of(layout);
  Owned<Storage> storage = make<Storage>(Owned<DeviceState>(device), nbytes, Ref(name));
  return make_as<View>(type, std::move(storage), 0, layout, nbytes).object();
}

nb::object view_of_host_data(PyObject* type, Arguments arguments) {
  const nb::handle pointer = arguments[0], owner = arguments[1], layout = arguments[2];
  Owned<Storage> storage = make<Storage>(Owned<DeviceState>(), 0, Ref());
  storage->wrap({Ref(), reinterpret_cast<std::uintptr_t>(host_pointer(pointer))}, Ref(owner));
  return make_as<View>(type, std::move(storage), 0, layout, nbytes_of(layout)).object();
}

void measure(View& view) {
  static const nb::handle IN_C_ORDER = PyUnicode_InternFromString("in_c_order"),
                          REACH = PyUnicode_InternFromString("reach"),
                          FILLS = PyUnicode_InternFromString("fills_range"), LEAD = PyUnicode_InternFromString("lead");
  const nb::handle layout = view.layout.ptr();
  if (nb::getattr(layout, IN_C_ORDER).ptr() == Py_True) return void(view.stop = view.start + nbytes_of(layout));
  view.stop = view.start + nb::cast<i64>(nb::handle(PyTuple_GetItem(nb::getattr(layout, REACH).ptr(), 1)));
  view.fills_range = nb::getattr(layout, FILLS).ptr() == Py_True;
  view.lead = nb::cast<i64>(nb::getattr(layout, LEAD));
}

nb::object part_of_view(PyObject* self, Arguments arguments) {
  const View& whole = *nb::inst_ptr<View>(self);
  const nb::handle layout = arguments[0], offset = arguments[1];
  const Owned<View> part =
      make_as<View>(nb::handle(self).type(), whole.storage, whole.start + nb::cast<i64>(offset), layout, 0);
  part->read_only = whole.read_only;
  return measure(*part), part.object();
}

template <auto member> PyObject* get(PyObject* self, void*) {
  return (nb::inst_ptr<View>(self)->*member).object().release().ptr();
}

PyObject* get_on_host(PyObject* self, void*) { return PyBool_FromLong(nb::inst_ptr<View>(self)->storage->on_host()); }

// Whether it is a tuple of `int`s, none negative. Only such a tuple may be a cache's key, since (2.0,) equals (2,).
nb::object is_shape(PyObject*, Arguments arguments) {
  bool valid = PyTuple_CheckExact(arguments[0]);
  for (Py_ssize_t axis = valid ? PyTuple_Size(arguments[0]) : 0; valid && axis--;) {
    PyObject* size = PyTuple_GetItem(arguments[0], axis);
    int overflow;
    valid = PyLong_CheckExact(size) && PyLong_AsLongLongAndOverflow(size, &overflow) >= 0;
  }
  return nb::bool_(valid);
}

int traverse_view(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  if (nb::inst_ready(self)) Py_VISIT(nb::inst_ptr<View>(self)->storage.ptr());
  return 0;
}

// `use()` blocks.

// An operation that lasts for the `with` block, and then until its timeline has run what was put on it.
// Without a timeline, it is the host that waits for earlier work.
struct UseBlock : Operation {
  static inline PyObject* remove_obstacles;  // of use.py
  const bool is_single;                      // it yields a pointer, and not a tuple of them
  std::vector<i64> leads;                    // of the views, up to the last one that is not 0

  UseBlock(nb::handle timeline, bool is_single) : Operation(Owned<Timeline>(timeline), true), is_single(is_single) {}

  // What is only `lent`, as by an export, counts as no write for the library that owns the memory.
  void add(nb::handle given, Mode mode, bool lent = false) {
    const View& view = instance<View>(given);
    if (view.lead < 0 || (view.read_only && mode != READ)) given.attr("check_usable")(mode != READ);
    Operation::add(view.storage, view.start, view.stop, mode == WRITE && !view.fills_range ? PATCH : mode);
    if (mode != READ && !lent) view.storage->note_write();
    if (view.lead) leads.resize(accesses.size()), leads.back() = view.lead;
  }

  void close(bool completed) {
    const bool was_open = fence && !fence->finished;
    mark_queued(), finish({}, false, completed);
    if (was_open && timeline && timeline->is_foreign) call_later(nb::getattr(timeline.ptr(), "record").release().ptr());
  }
};

nb::object use_one(PyObject*, Arguments arguments) {
  const Owned<UseBlock> block = make<UseBlock>(arguments[0], true);
  const char* mode = nb::borrow<nb::str>(arguments[2]).c_str();
  block->add(arguments[1],
             !std::strcmp(mode, "r")   ? READ
             : !std::strcmp(mode, "w") ? WRITE
                                       : UPDATE,
             !std::strcmp(mode, "lend"));
  return block.object();
}

nb::object use_all(PyObject*, Arguments arguments) {
  const Owned<UseBlock> block = make<UseBlock>(arguments[0], false);
  const Py_ssize_t count = PyList_Size(arguments[1]), reads = PyLong_AsSsize_t(arguments[2]);
  for (Py_ssize_t i = 0; i < count; i++) block->add(PyList_GetItem(arguments[1], i), i < reads ? READ : WRITE);
  return block.object();
}

// On a device without pointers this is a `Position`, which only Python can make.
nb::object pointer_of(const UseBlock& block, size_t index) {
  const Access& access = block.accesses[index];
  const i64 first = access.start + (index < block.leads.size() ? block.leads[index] : 0);
  const Storage& storage = *access.storage;
  if (access.start == access.stop) return nb::int_(0);
  if (storage.pointer()) return nb::int_(storage.pointer() + first);
  return storage.place().memory.object().attr("at")(storage.offset() + first).attr("position");
}

nb::object pointers_of(const UseBlock& block) {
  if (block.is_single) return pointer_of(block, 0);
  const nb::object pointers = nb::steal(PyTuple_New(block.accesses.size()));
  for (size_t i = 0; i < block.accesses.size(); i++)
    PyTuple_SetItem(pointers.ptr(), i, pointer_of(block, i).release().ptr());
  return pointers;
}

void call_python(PyObject* function, PyObject* argument) {
  nb::object result;
  parking_at_shutdown([&] { result = nb::steal(PyObject_CallFunctionObjArgs(function, argument, nullptr)); });
  if (!result.is_valid()) throw nb::python_error();
}

// Python looks for signals neither between a native `__enter__` and its block, nor between that and `__exit__`.
nb::object enter_block(PyObject* self, Arguments) {
  UseBlock& block = *nb::inst_ptr<UseBlock>(self);
  const bool is_new = !block.fence;
  const Owned<DeviceState>* device = block.accesses.empty() ? nullptr : &block.accesses[0].storage->device;
  const bool forecasts = device && (*device)->forecast.is_on();
  if (forecasts)
    for (const Access& access : block.accesses) access.storage->record_use();
  try {
    if (block.try_start(true)) block.enter({}, {}, 0, false);
    else call_python(UseBlock::remove_obstacles, self);
    if (forecasts && (*device)->due_for_fetch()) call_python(nb::getattr(device->ptr(), "fetch_ahead").ptr(), nullptr);
    return pointers_of(block);
  } catch (const nb::python_error&) {
    if (is_new) block.close(false);
    throw;
  }
}

nb::object exit_block(PyObject* self, Arguments arguments) {
  nb::inst_ptr<UseBlock>(self)->close(arguments[0] == Py_None);
  return nb::none();
}

// The whole of an operation that is one run of the host engine: so neither a signal nor a finalizer can divide it.
template <class Runnable> nb::object run_in_one_step(const Runnable& program, Arguments arguments) {
  const View &dst = instance<View>(arguments[1]), &src = instance<View>(arguments[2]);
  const i64 low = PyLong_AsLongLong(arguments[3]), high = PyLong_AsLongLong(arguments[4]);
  const bool saturate = arguments[5] == Py_True;
  if (const Owned<Timeline> timeline(arguments[6]); timeline && (timeline->has_queue || !timeline->operations.empty()))
    return nb::none();
  // The ends may overlap if they start between `low` and `high` bytes apart.
  const auto first = [](const View& view) { return view.storage->pointer() + view.start; };
  if (const i64 distance = first(dst) - first(src); dst.storage->pointer() && low < distance && distance < high)
    return nb::none();
  Operation operation;
  operation.add(src.storage, src.start, src.stop, READ);
  operation.add(dst.storage, dst.start, dst.stop, dst.fills_range ? WRITE : PATCH);
  if (dst.read_only || !operation.try_start(false)) return nb::none();
  dst.storage->note_write();
  char *to = reinterpret_cast<char*>(first(dst)), *from = reinterpret_cast<char*>(first(src));
  if (program.bytes() < WORTH_THE_GIL) return nb::bool_(program.run(from, to, saturate));
  operation.enter({}, {}, 0, false);
  const bool overflowed = [&] {
    const WithoutGil released;
    return program.run(from, to, saturate);
  }();
  operation.finish({}, false);
  return nb::bool_(overflowed);
}

nb::object convert(PyObject*, Arguments arguments) {
  if (nb::handle(arguments[0]).type().is(type_of<Program>()))
    return run_in_one_step(instance<Program>(arguments[0]), arguments);
  return run_in_one_step(instance<PagedProgram>(arguments[0]), arguments);
}

}  // namespace

void bind_steps(nb::module_& m) {
  static PyMethodDef functions[] = {method<use_one, 3>("use_one"),
                                    method<use_all, 3>("use_all"),
                                    method<convert, 7>("convert"),
                                    method<is_shape, 1>("is_shape"),
                                    {}};
  if (PyModule_AddFunctions(m.ptr(), functions)) throw nb::python_error();

  static PyMethodDef of_view[] = {method<view_of_new_storage, 3>("of_new_storage", METH_CLASS),
                                  method<view_of_host_data, 3>("of_host_data", METH_CLASS),
                                  method<part_of_view, 2>("part"),
                                  {}};
  static PyGetSetDef fields[] = {{"storage", get<&View::storage>, nullptr, nullptr, nullptr},
                                 {"layout", get<&View::layout>, nullptr, nullptr, nullptr},
                                 {"on_host", get_on_host, nullptr, nullptr, nullptr},
                                 {}};
  static PyType_Slot view_slots[] = {
      {Py_tp_getset, fields}, {Py_tp_methods, of_view}, {Py_tp_traverse, reinterpret_cast<void*>(traverse_view)}, {}};
  nb::class_<View>(m, "View", nb::type_slots(view_slots))
      .def("__init__", [](View* self, nb::handle storage, i64 start,
                          nb::handle layout) { measure(*new (self) View(Owned<Storage>(storage), start, layout, 0)); })
      .def_rw("read_only", &View::read_only)
      .def_ro("start", &View::start)
      .def_ro("stop", &View::stop);

  static PyMethodDef of_block[] = {method<enter_block, 0>("__enter__"), method<exit_block, 3>("__exit__"), {}};
  static PyType_Slot block_slots[] = {{Py_tp_methods, of_block}, {}};
  nb::class_<UseBlock, Operation>(m, "UseBlock", nb::type_slots(block_slots)).def("twin", [](const UseBlock& self) {
    const Owned<UseBlock> twin = make<UseBlock>(self.timeline.object(), self.is_single);
    twin->accesses = self.accesses, twin->leads = self.leads;
    return twin.object();
  });
  m.def("on_obstacle", [](nb::object remove) { UseBlock::remove_obstacles = remove.release().ptr(); });
}

}  // namespace devaddr
