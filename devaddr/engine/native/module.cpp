// devaddr._core: the engine as Python sees it. Arguments are trusted; engine/__init__.py is the caller.
#include <nanobind/nanobind.h>

#include <unordered_map>

#include "../../layout/native/boxes.h"
#include "gil.h"
#include "program.h"
#include "scaled_program.h"
#include "threads.h"

namespace nb = nanobind;
using namespace devaddr;

namespace {

struct Array {  // the start of PyArrayObject, which NumPy's ABI fixes
  PyObject head;
  char* data;
  int rank;
  void *shape, *strides, *base, *dtype;
  int flags;
};

PyTypeObject* ndarray;

// Holds change the flag itself: NumPy's setter refuses to make most borrowed memory writable again.
constexpr int WRITEABLE = 0x400;
auto& hold_counts = *new std::unordered_map<PyObject*, size_t>;  // never destroyed, since threads outlive `exit`

// False if the array's owner made it read-only, so that there is nothing to release.
bool hold_array(nb::handle array) {
  int& flags = reinterpret_cast<Array*>(array.ptr())->flags;
  if (!(flags & WRITEABLE) && !hold_counts.count(array.ptr())) return false;
  ++hold_counts[array.ptr()];
  flags &= ~WRITEABLE;
  return true;
}

void release_array(nb::handle array) {
  if (--hold_counts.at(array.ptr())) return;
  hold_counts.erase(array.ptr());
  reinterpret_cast<Array*>(array.ptr())->flags |= WRITEABLE;
}

i64 at(nb::handle tuple, int index) { return nb::cast<i64>(nb::handle(PyTuple_GetItem(tuple.ptr(), index))); }

Element element(nb::handle fields) {
  const auto field = [&](int index) { return int(at(fields, index)); };
  return {{Kind(field(0)), field(1), field(2), field(3), field(4), field(5)}, bool(field(6)), bool(field(7))};
}

Triple triple(nb::handle sizes) { return {at(sizes, 0), at(sizes, 1), at(sizes, 2)}; }

std::optional<Operand> operand(nb::handle fields) {
  if (fields.is_none()) return {};
  return Operand{element(fields[0]), triple(fields[1])};
}

}  // namespace

// The first element of an array; or an int, or None, as they are.
char* host_pointer(nb::handle memory) {
  if (PyObject_TypeCheck(memory.ptr(), ndarray)) return reinterpret_cast<Array*>(memory.ptr())->data;
  if (memory.is_none()) return nullptr;
  return reinterpret_cast<char*>(nb::cast<std::uintptr_t>(memory));
}

template <class Runnable> bool run(const Runnable& program, nb::handle dst, nb::handle src, bool saturate) {
  char *to = host_pointer(dst), *from = host_pointer(src);
  if (program.bytes() < WORTH_THE_GIL) return program.run(from, to, saturate);
  const WithoutGil released;
  return program.run(from, to, saturate);
}

void bind_dlpack(nb::module_& m);
void bind_signals(nb::module_& m);
namespace devaddr {
std::vector<Box> to_boxes(nb::handle boxes);
void bind_cuda(nb::module_& m);
void bind_indexing(nb::module_& m);
void bind_planner(nb::module_& m);
void bind_runtime(nb::module_& m);
}  // namespace devaddr

NB_MODULE(_core, m) {
  ndarray = reinterpret_cast<PyTypeObject*>(nb::object(nb::module_::import_("numpy").attr("ndarray")).release().ptr());
  nb::set_leak_warnings(false);  // daemon threads may hold programs when the interpreter ends

  const auto memory = nb::arg().none();
  nb::class_<Program>(m, "Program")
      .def("__init__",
           [](Program* self, int level, nb::handle src, nb::handle dst, nb::handle copies, nb::handle zeros,
              bool layered, i64 pages) {
             std::vector<Box> copied = to_boxes(copies), zeroed = to_boxes(zeros);
             if (!layered && !zeroed.empty()) fuse(copied, zeroed, element(dst).size());
             new (self) Program(*levels()[level], element(src), element(dst), copied, zeroed, layered, CACHE / pages);
           })
      .def("run", run<Program>, memory, memory, nb::arg());

  nb::class_<PagedProgram>(m, "PagedProgram")
      .def(nb::init<>())
      .def(
          "add",
          [](PagedProgram& self, const Program& page, nb::handle from, nb::handle to, i64 count) {
            self.add(page, reinterpret_cast<i64*>(host_pointer(from)), reinterpret_cast<i64*>(host_pointer(to)), count);
          },
          nb::keep_alive<1, 2>())
      .def("run", run<PagedProgram>, memory, memory, nb::arg());

  nb::class_<ScaledProgram>(m, "ScaledProgram")
      .def("__init__",
           [](ScaledProgram* self, int level, int kernel, nb::handle shape, nb::handle block, nb::handle operands,
              int rule, bool divides, bool saturate) {
             new (self)
                 ScaledProgram(*levels()[level], {ScaledKernel(kernel), triple(shape), triple(block),
                                                  *operand(operands[0]), operand(operands[1]), *operand(operands[2]),
                                                  operand(operands[3]), rule, divides, saturate});
           })
      .def("run", [](const ScaledProgram& self, nb::handle operands) {
        const auto place = [&](int index) { return host_pointer(PyTuple_GetItem(operands.ptr(), index)); };
        const ScaledPointers pointers{place(0), place(1), place(2), place(3), place(4)};
        if (self.bytes() < WORTH_THE_GIL) return self.run(pointers);
        const WithoutGil released;
        return self.run(pointers);
      });

  m.def("levels", [] {
    nb::list names;
    for (auto level = levels(); *level; level++) names.append((*level)->name);
    return names;
  });
  m.def("pointer", [](nb::handle memory) { return reinterpret_cast<std::uintptr_t>(host_pointer(memory)); });
  m.def("new_bytes", [](Py_ssize_t size) {  // to be filled in place, where a copy would double the memory
    PyObject* bytes = PyBytes_FromStringAndSize(nullptr, size);
    return bytes ? nb::steal(bytes) : throw nb::python_error();
  });
  m.def("hold_array", hold_array);
  m.def("release_array", release_array);
  m.def("set_num_threads", set_num_threads);
  m.def("num_threads", num_threads);
  bind_indexing(m);
  bind_planner(m);
  bind_cuda(m);
  bind_dlpack(m);
  bind_signals(m);
  bind_runtime(m);
}
