// A plan between real values and a scaled tensor, ready to run on host memory. scaled_plan.py describes the fields.
#pragma once

#include <array>
#include <optional>

#include "line.h"

namespace devaddr {

using Triple = std::array<i64, 3>;  // planes, rows and columns

enum class ScaledKernel { Quantize, Dequantize, Measure };

struct Operand {
  Element element;
  Triple strides;
};

struct ScaledPlan {
  ScaledKernel kernel;
  Triple shape, block;
  Operand real;
  std::optional<Operand> values;
  Operand scales;
  std::optional<Operand> zero_points;
  int rule;  // of scaled.h; negative if the scales are given
  bool factor_divides, saturate;
};

struct ScaledPointers {
  char *real, *values, *scales, *zero_points;
  const char* tensor_factor;  // may be null
};

class ScaledProgram {
 public:
  ScaledProgram(const Kernels& kernels, const ScaledPlan& plan) : kernels_(kernels), plan_(plan) {}

  bool run(const ScaledPointers& pointers) const;  // returns whether a value overflowed. Thread-safe
  i64 bytes() const { return plan_.shape[0] * plan_.shape[1] * plan_.shape[2] * (plan_.real.element.size() + 1); }

 private:
  const Kernels& kernels_;
  const ScaledPlan plan_;
};

}  // namespace devaddr
