// The part of runtime/signals.py that cannot be written in Python.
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

}  // namespace

void bind_signals(nb::module_& m) { m.def("keeping_sigaction", keeping_sigaction); }
