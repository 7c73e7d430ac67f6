#include <array>

#include "kernels.h"

namespace devaddr {

extern const Kernels portable, avx2, avx512;

const Kernels* const* levels() {
  static const auto usable = [] {
    std::array<const Kernels*, 4> found{&portable};
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) found[1] = &avx2;  // every processor with AVX2 has F16C
    if (found[1] && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
      found[2] = &avx512;
#endif
    return found;
  }();
  return usable.data();
}

}  // namespace devaddr
