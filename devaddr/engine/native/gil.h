// Python ends a daemon thread that asks for the GIL during shutdown by unwinding its stack, which C++ answers
// by aborting the process. These stop such a thread where it is instead.
#pragma once

#include <Python.h>
#include <unistd.h>

#include <cstdint>

namespace devaddr {

constexpr std::int64_t WORTH_THE_GIL = 64 << 10;  // bytes; less is done before another thread could wake

// `call` must not throw.
template <class Call> void parking_at_shutdown(Call call) {
  struct Parked {
    bool unwinding = true;
    ~Parked() {
      while (unwinding) pause();
    }
  } parked;
  call();
  parked.unwinding = false;
}

class WithoutGil {
 public:
  ~WithoutGil() noexcept(false) {
    parking_at_shutdown([&] { PyEval_RestoreThread(state_); });
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

}  // namespace devaddr
