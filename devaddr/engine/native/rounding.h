// The floating-point mode that the kernels need.
#pragma once

#include <cfenv>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace devaddr {

// The caller may have flush-to-zero on, or another rounding mode.
class DefaultRounding {
#ifdef __x86_64__
  const unsigned saved_ = _mm_getcsr();

 public:
  DefaultRounding() { _mm_setcsr(0x1f80); }
  ~DefaultRounding() { _mm_setcsr(saved_); }
#else
  std::fenv_t saved_;

 public:
  DefaultRounding() { std::fegetenv(&saved_), std::fesetenv(FE_DFL_ENV); }
  ~DefaultRounding() { std::fesetenv(&saved_); }
#endif
};

}  // namespace devaddr
