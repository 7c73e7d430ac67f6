// NumPy's basic indexing, on a shape and its strides; and the arithmetic on the indices of an `index_copy`.
// In Python or NumPy, each would take longer than PyTorch's whole call.
#include <nanobind/nanobind.h>

#include <algorithm>
#include <string>

#include "boxes.h"

char* host_pointer(nanobind::handle memory);

namespace devaddr {

namespace nb = nanobind;

namespace {

constexpr int MAX_RANK = 32;  // as in catalogue.py

[[noreturn]] void refuse(const std::string& message) { throw nb::index_error(message.c_str()); }

i64 number(nb::handle tuple, Py_ssize_t at) { return PyLong_AsLongLong(PyTuple_GetItem(tuple.ptr(), at)); }

nb::object to_tuple(const i64* numbers, int count) {
  nb::object tuple = nb::steal(PyTuple_New(count));
  if (!tuple.is_valid()) throw nb::python_error();
  for (int i = 0; i < count; i++) PyTuple_SetItem(tuple.ptr(), i, nb::int_(numbers[i]).release().ptr());
  return tuple;
}

// A bool is a mask. A PyTorch tensor of one element has `__index__`, even if it is a list of indices or a mask, and so
// has the bool of an older NumPy.
bool is_list_or_mask(nb::handle item) {
  if (PyLong_Check(item.ptr())) return PyBool_Check(item.ptr());
  const nb::object rank = nb::getattr(item, "ndim", nb::none()), dtype = nb::getattr(item, "dtype", nb::none());
  const nb::str name{nb::handle(dtype)};
  return PyObject_IsTrue(rank.ptr()) || name.equal(nb::str("torch.bool")) || name.equal(nb::str("bool"));
}

i64 to_integer(nb::handle item) {
  if (!is_list_or_mask(item)) {
    const i64 value = PyNumber_AsSsize_t(item.ptr(), nullptr);
    if (value != -1 || !PyErr_Occurred()) return value;
    if (!PyErr_ExceptionMatches(PyExc_TypeError)) throw nb::python_error();
    PyErr_Clear();
  }
  refuse(std::string("an index is an integer, a slice, ... or None, not ") + nb::inst_name(item).c_str() +
         "; for a list of indices or a mask, see index_copy");
}

// The shape, the strides and the offset of `array[key]`.
nb::tuple select(nb::handle shape, nb::handle strides, nb::handle key) {
  const bool is_tuple = PyTuple_Check(key.ptr());
  const Py_ssize_t count = is_tuple ? PyTuple_Size(key.ptr()) : 1, rank = PyTuple_Size(shape.ptr());
  const auto item = [&](Py_ssize_t at) { return is_tuple ? PyTuple_GetItem(key.ptr(), at) : key.ptr(); };
  Py_ssize_t named = 0, ellipses = 0;
  for (Py_ssize_t at = 0; at < count; at++) (item(at) == Py_Ellipsis ? ellipses : named) += item(at) != Py_None;
  if (ellipses > 1) refuse("an index can have only one ...");
  if (named > rank) refuse("too many indices: " + std::to_string(named) + " for rank " + std::to_string(rank));

  i64 sizes[MAX_RANK], steps[MAX_RANK], offset = 0;
  int kept = 0, axis = 0;
  const auto add = [&](i64 size, i64 step) {
    if (kept == MAX_RANK) refuse("the view would have more than " + std::to_string(MAX_RANK) + " axes");
    sizes[kept] = size, steps[kept++] = step;
  };
  const auto keep = [&](Py_ssize_t axes) {
    for (; axes--; axis++) add(number(shape, axis), number(strides, axis));
  };
  for (Py_ssize_t at = 0; at < count; at++) {
    PyObject* const index = item(at);
    if (index == Py_None || index == Py_Ellipsis) {
      index == Py_None ? add(1, 0) : keep(rank - named);
      continue;
    }
    const i64 size = number(shape, axis), stride = number(strides, axis);
    if (Py_ssize_t start, stop, step; !PySlice_Check(index)) {
      const i64 value = to_integer(index);
      if (value < -size || value >= size)
        refuse(std::string("index ") + nb::str(nb::handle(index)).c_str() + " is out of range for axis " +
               std::to_string(axis) + " of size " + std::to_string(size));
      offset += (value < 0 ? value + size : value) * stride;
    } else if (PySlice_Unpack(index, &start, &stop, &step) == 0) {
      const i64 length = PySlice_AdjustIndices(size, &start, &stop, step);
      offset += length ? start * stride : 0;
      add(length, length > 1 ? step * stride : stride);
    } else {
      if (!PyErr_ExceptionMatches(PyExc_TypeError) && !PyErr_ExceptionMatches(PyExc_ValueError))
        throw nb::python_error();
      PyErr_Clear();
      refuse(std::string(nb::repr(index).c_str()) + " needs integers or None, and a step that is not zero");
    }
    axis++;
  }
  keep(rank - axis);
  return nb::make_tuple(to_tuple(sizes, kept), to_tuple(steps, kept), offset);
}

i64* numbers(nb::handle array) { return reinterpret_cast<i64*>(host_pointer(array)); }

i64 wrap_indices(nb::handle array, i64 count, i64 size, bool are_signed) {
  i64* const index = numbers(array);
  for (i64 at = 0; at < count; at++) {
    index[at] += index[at] < 0 && are_signed ? size : 0;
    if (index[at] < 0 || index[at] >= size) return at;
  }
  return -1;
}

i64 repeated_index(nb::handle array, i64 count, i64 size) {
  const i64* const index = numbers(array);
  if (size / 256 <= count) {  // then a bit for each possible index is quicker than sorting
    std::vector<bool> seen(size);
    for (i64 at = 0; at < count; seen[index[at++]] = true)
      if (seen[index[at]]) return index[at];
    return -1;
  }
  Index sorted(index, index + count);
  std::sort(sorted.begin(), sorted.end());
  const auto found = std::adjacent_find(sorted.begin(), sorted.end());
  return found == sorted.end() ? -1 : *found;
}

nb::tuple scale_indices(nb::handle array, i64 count, i64 stride) {
  i64 *const index = numbers(array), low = index[0], high = low;
  for (i64 at = 0; at < count; at++) low = std::min(low, index[at]), high = std::max(high, index[at]);
  if (stride < 0) std::swap(low, high);
  for (i64 at = 0; at < count; at++) index[at] = (index[at] - low) * stride;
  return nb::make_tuple(low * stride, high * stride);
}

}  // namespace

void bind_indexing(nb::module_& m) {
  m.def("select", select, nb::arg(), nb::arg(), nb::arg().none());
  m.def("wrap_indices", wrap_indices), m.def("repeated_index", repeated_index), m.def("scale_indices", scale_indices);
}

}  // namespace devaddr
