// The planner as Python sees it: boxes and rounds are tuples there.
#include <nanobind/nanobind.h>

#include <algorithm>

#include "boxes.h"

namespace devaddr {

namespace nb = nanobind;

namespace {

nb::handle item(nb::handle tuple, size_t index) { return PyTuple_GetItem(tuple.ptr(), index); }

i64 number(nb::handle tuple, size_t index) { return nb::cast<i64>(item(tuple, index)); }

template <class Convert> auto each(nb::handle tuple, Convert convert) {
  std::vector<decltype(convert(tuple))> all;
  const Py_ssize_t count = PyTuple_Size(tuple.ptr());
  if (count < 0) throw nb::python_error();
  all.reserve(count);
  for (Py_ssize_t i = 0; i < count; i++) all.push_back(convert(item(tuple, i)));
  return all;
}

Index to_index(nb::handle tuple) {
  return each(tuple, [](nb::handle at) { return nb::cast<i64>(at); });
}

Dim to_dim(nb::handle dim) { return {number(dim, 0), number(dim, 1), number(dim, 2)}; }

Round to_round(nb::handle round) {
  const auto to_digit = [](nb::handle digit) { return Digit{number(digit, 0), to_index(item(digit, 1))}; };
  const auto to_digits = [&](nb::handle digits) { return each(digits, to_digit); };
  return {to_index(item(round, 0)), each(item(round, 1), to_digits), to_index(item(round, 2)),
          to_index(item(round, 3))};
}

// An instance of a named tuple, without its `__new__`, which is written in Python.
nb::object named(nb::handle type, nb::tuple fields) {
  static const auto new_tuple = reinterpret_cast<newfunc>(PyType_GetSlot(&PyTuple_Type, Py_tp_new));
  PyObject* made = new_tuple(reinterpret_cast<PyTypeObject*>(type.ptr()), nb::make_tuple(fields).ptr(), nullptr);
  return made ? nb::steal(made) : throw nb::python_error();
}

// `types` is (Box, Dim).
nb::object from_box(nb::handle types, const Box& box) {
  nb::list dims;
  for (const auto [size, src, dst] : box.dims) dims.append(named(item(types, 1), nb::make_tuple(size, src, dst)));
  return named(item(types, 0), nb::make_tuple(box.src, box.dst, nb::tuple(dims)));
}

nb::tuple from_boxes(nb::handle types, const std::vector<Box>& boxes) {
  nb::list all;
  for (const Box& box : boxes) all.append(from_box(types, box));
  return nb::tuple(all);
}

// A side is its rounds, the strides of their result, and an offset.
Rounds to_side(nb::handle side, nb::handle shape) {
  const nb::handle rounds = item(side, 0);
  Rounds all = rounds.is_none() ? Rounds{identity(to_index(shape))} : each(rounds, to_round);
  all.back().origin = {number(side, 2)};
  return all;
}

nb::tuple plan_boxes(nb::handle types, nb::handle shape, nb::handle from, nb::handle to, bool pads) {
  Rounds src = to_side(from, shape), dst = to_side(to, shape);
  const bool layered = pads && std::any_of(dst.begin(), dst.end(), has_gaps);
  add_strides(src.back(), to_index(item(from, 1))), add_strides(dst.back(), to_index(item(to, 1)));
  const nb::object zeros = from_boxes(types, pads && !layered ? padding_boxes(dst) : std::vector<Box>());
  return nb::make_tuple(from_boxes(types, copy_boxes(src, dst)), layered ? nb::none() : zeros);
}

}  // namespace

std::vector<Box> to_boxes(nb::handle boxes) {
  return each(boxes, [](nb::handle box) { return Box{number(box, 0), number(box, 1), each(item(box, 2), to_dim), 0}; });
}

void bind_planner(nb::module_& m) {
  m.def("canonical", [](nb::handle types, i64 src, i64 dst, nb::handle dims) {
    return from_box(types, canonical({src, dst, each(dims, to_dim), 0}));
  });
  m.def("plan_boxes", plan_boxes);
}

}  // namespace devaddr
