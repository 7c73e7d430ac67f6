// References to Python objects that never run Python code in the middle of our bookkeeping.
//
// The core's lock is the GIL. A call is atomic, for other threads, signal handlers and finalizers, as long as no
// Python code runs within it. Dropping a last reference could run some, so that is left to the end of the call.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <utility>
#include <vector>

namespace devaddr {

namespace nb = nanobind;
using i64 = std::int64_t;
using u64 = std::uint64_t;

void drop_later(PyObject* object);
void call_later(PyObject* callable);  // takes the reference; called after the drops
void flush();                         // does the drops and the calls

// The guard of every call from Python, and the first member of every class that Python destroys.
struct Flush {
  ~Flush() { flush(); }
};

class Ref {
 public:
  Ref() = default;
  explicit Ref(nb::handle object) : object_(object.is_none() ? nullptr : object.inc_ref().ptr()) {}
  Ref(const Ref& other) : Ref(nb::handle(other.object_)) {}
  Ref(Ref&& other) noexcept : object_(other.release()) {}
  Ref& operator=(Ref other) noexcept { return std::swap(object_, other.object_), *this; }
  ~Ref() {
    if (object_ && Py_REFCNT(object_) == 1) drop_later(object_);
    else Py_XDECREF(object_);
  }

  explicit operator bool() const { return object_; }
  PyObject* ptr() const { return object_; }
  PyObject* release() { return std::exchange(object_, nullptr); }
  nb::object object() const { return object_ ? nb::borrow(object_) : nb::none(); }

 private:
  PyObject* object_ = nullptr;
};

template <class T> nb::handle type_of() {
  static const nb::handle type = nb::type<T>();
  return type;
}

// Several times as fast as `nb::cast`, which looks the type up on each call.
template <class T> T& instance(nb::handle object) {
  if (!PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type_of<T>().ptr()))) throw nb::cast_error();
  return *nb::inst_ptr<T>(object);
}

// A reference to an instance of one of our classes, or null.
template <class T> class Owned : public Ref {
 public:
  Owned() = default;
  explicit Owned(nb::handle object) : Ref(object), value_(ptr() ? &instance<T>(object) : nullptr) {}

  T* get() const { return ptr() ? value_ : nullptr; }
  T* operator->() const { return value_; }
  T& operator*() const { return *value_; }

 private:
  T* value_ = nullptr;
};

// An instance of `type`, which is the class of `T` or a subclass of it.
template <class T, class... Args> Owned<T> make_as(nb::handle type, Args&&... args) {
  const nb::object object = nb::inst_alloc(type);
  new (nb::inst_ptr<T>(object)) T{std::forward<Args>(args)...};
  nb::inst_mark_ready(object);
  return Owned<T>(object);
}

template <class T, class... Args> Owned<T> make(Args&&... args) {
  return make_as<T>(type_of<T>(), std::forward<Args>(args)...);
}

// Making a container can start the cycle collector, so a call does that last, and from a copy of its state.
template <class T> nb::list to_list(std::vector<T> references) {
  nb::list list;
  for (const Ref& reference : references) list.append(reference.object());
  return list;
}

// A node of an intrusive, circular list. The list's head is a node with no item.
template <class T> struct Link {
  T* const item;
  Link *previous = this, *next = this;

  explicit Link(T* item = nullptr) : item(item) {}
  Link(const Link&) = delete;
  ~Link() { unlink(); }

  void unlink() {
    previous->next = next, next->previous = previous;
    previous = next = this;
  }

  void append(Link& node) {
    node.unlink();
    node.previous = previous, node.next = this;
    previous->next = &node, previous = &node;
  }
};

// Allocations and frees, which trace.py collects while a trace is open.
extern bool tracing;
void trace(const Ref& track, const char* kind, i64 nbytes, const Ref& name = {});

}  // namespace devaddr
