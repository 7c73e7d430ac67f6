// The two parts of runtime/guard.py and runtime/finalizers.py that cannot be written in Python.
#include <nanobind/nanobind.h>
#include <signal.h>

namespace nb = nanobind;

namespace {

// `signal.signal` also replaces the flags of a signal, and any handler that C code has put in front of Python's.
void keeping_sigaction(nb::handle set_handler, int number, nb::handle handler) {
  const auto current = [number] {
    struct sigaction action;
    sigaction(number, nullptr, &action);
    return action;
  };
  const auto before = current();
  set_handler(number, handler);
  static const auto pythons = current();  // the same for every signal, so the usual case saves a system call
  if (before.sa_handler != pythons.sa_handler || before.sa_flags != pythons.sa_flags) {
    sigaction(number, &before, nullptr);
  }
}

// A `__del__` that Ctrl-C cannot cut short or get lost in, which one written in Python cannot be. It does
// without nanobind, whose `catch` would abort the process when Python ends a daemon thread in here.
PyObject *on_drop, *on_interrupt;

int resume(void* arguments) {
  const nb::object owned = nb::steal(static_cast<PyObject*>(arguments));
  return nb::steal(PyObject_CallObject(on_interrupt, owned.ptr())).is_valid() ? 0 : -1;
}

PyObject* drop(PyObject* self, PyObject*) {
  if (PyObject* none = PyObject_CallFunctionObjArgs(on_drop, self, nullptr)) return none;
  PyObject *type, *error, *traceback;
  PyErr_Fetch(&type, &error, &traceback);
  PyErr_NormalizeException(&type, &error, &traceback);
  PyObject* none = PyObject_CallFunctionObjArgs(on_drop, self, nullptr);
  if (none && PyErr_GivenExceptionMatches(type, PyExc_Exception)) {  // it may be no signal's
    Py_DECREF(none);
    PyErr_Restore(type, error, traceback);
    return nullptr;
  }
  PyObject* arguments = none ? Py_BuildValue("Ok", error, PyThread_get_thread_ident()) : nullptr;
  if (arguments && Py_AddPendingCall(resume, arguments) < 0) Py_DECREF(arguments);
  for (PyObject* part : {type, error, traceback}) Py_XDECREF(part);
  return none;
}

nb::object shielded_del(nb::object dropped, nb::object interrupted) {
  static PyMethodDef method = {"__del__", drop, METH_NOARGS, nullptr};
  on_drop = dropped.release().ptr();
  on_interrupt = interrupted.release().ptr();
  return nb::steal(PyDescr_NewMethod(&PyBaseObject_Type, &method));
}

}  // namespace

void bind_signals(nb::module_& m) {
  m.def("keeping_sigaction", keeping_sigaction);
  m.def("shielded_del", shielded_del);
}
