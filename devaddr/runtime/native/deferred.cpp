// What a call into the core leaves to be done at its end: drops, callbacks, deleters. And the trace's events.
#include <chrono>
#include <deque>

#include "../../engine/native/gil.h"
#include "storage.h"

namespace devaddr {
namespace {

struct TraceEvent {
  Ref track;
  const char* kind;
  double time;
  i64 nbytes;
  Ref name;
};

// Never destroyed: at that point the interpreter is gone.
struct Deferred {
  std::vector<PyObject*> drops, calls;
  std::deque<Released> released;
  bool deleters_are_due = false;
  PyObject* run_deleters = nullptr;
  std::vector<TraceEvent> trace;
}& deferred = *new Deferred;

void call(PyObject* callable);

int raise_in_main_thread(void* argument) {
  const nb::object error = nb::steal(static_cast<PyObject*>(argument));
  call(deferred.run_deleters);  // in case those were cut short
  PyErr_SetObject(error.type().ptr(), error.ptr());
  return -1;
}

// Only a signal handler makes one of these calls fail, so it is the main thread. A destructor cannot raise, so the
// error is raised where Python next looks for signals.
void call(PyObject* callable) {
  if (PyObject* result = PyObject_CallNoArgs(callable)) return Py_DECREF(result);
  PyObject *type, *error, *traceback;
  PyErr_Fetch(&type, &error, &traceback);
  PyErr_NormalizeException(&type, &error, &traceback);
  Py_DECREF(type), Py_XDECREF(traceback);
  if (Py_AddPendingCall(raise_in_main_thread, error) < 0) Py_DECREF(error);
}

[[gnu::noinline]] void run_deferred() {
  const auto drops = std::exchange(deferred.drops, {}), calls = std::exchange(deferred.calls, {});
  const bool deleters_are_due = std::exchange(deferred.deleters_are_due, false);
  const nb::error_scope keep_pending_exception;
  parking_at_shutdown([&] {
    for (PyObject* object : drops) Py_DECREF(object);
    if (deleters_are_due && Py_IsInitialized()) call(deferred.run_deleters);
    for (PyObject* callable : calls) call(callable), Py_DECREF(callable);
  });
}

}  // namespace

bool tracing = false;

void drop_later(PyObject* object) { deferred.drops.push_back(object); }

void call_later(PyObject* callable) { deferred.calls.push_back(callable); }

void queue_deleter(Released released) {
  deferred.released.push_back(std::move(released));
  deferred.deleters_are_due = true;
}

void flush() {
  if (!deferred.drops.empty() || !deferred.calls.empty() || deferred.deleters_are_due) run_deferred();
}

void trace(const Ref& track, const char* kind, i64 nbytes, const Ref& name) {
  const std::chrono::duration<double> now = std::chrono::steady_clock::now().time_since_epoch();
  deferred.trace.push_back({track, kind, now.count(), nbytes, name});
}

void bind_deferred(nb::module_& m) {
  const nb::call_guard<Flush> flushed;
  m.def("on_deleters_due", [](nb::object run) { deferred.run_deleters = run.release().ptr(); });
  m.def(
      "take_deleter",
      []() -> nb::object {
        if (deferred.released.empty()) return nb::none();
        const Released first = std::move(deferred.released.front());
        deferred.released.pop_front();
        return nb::make_tuple(first.owner.object(), first.deleter.object(), to_list(first.device_work));
      },
      flushed);
  m.def(
      "take_trace_events",
      [](bool goes_on) {
        tracing = goes_on;
        const std::vector<TraceEvent> taken = std::exchange(deferred.trace, {});
        nb::list events;
        for (const auto& [track, kind, time, nbytes, name] : taken)
          events.append(nb::make_tuple(track.object(), kind, time, nb::none(), nbytes, name.object()));
        return events;
      },
      flushed);
}

}  // namespace devaddr
