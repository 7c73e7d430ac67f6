// A plan between real values and a scaled tensor, ready to run on host memory.
#pragma once

#include "strip.h"

namespace devaddr {

class ScaledProgram {
 public:
  ScaledProgram(const Kernels& kernels, const ScaledPlan& plan);

  bool run(const ScaledPointers& pointers) const;  // returns whether a value overflowed. Thread-safe
  i64 bytes() const { return bytes_; }             // about how many it reads and writes

 private:
  // Calls `step(strip, its number)` for each of `parts` parts of each strip, on several threads.
  template <class Step> bool each_part(const ScaledPointers& pointers, i64 parts, Step step) const;

  const Strips strips_;
  const i64 bytes_;
};

}  // namespace devaddr
