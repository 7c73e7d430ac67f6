// A strip of a scaled tensor: one block, or as many neighbours along the columns as fit a line. It is measured, gets
// its scales, and is converted line by line, through buffers that stay in cache.
#pragma once

#include <array>
#include <optional>

#include "caster.h"
#include "scaled_kernels.h"

namespace devaddr {

// These are as in scaled_plan.py.
using Triple = std::array<i64, 3>;
enum class ScaledKernel { Quantize, Dequantize, Measure };

struct Operand {
  Element element;
  Triple strides;

  i64 offset(const Triple& at) const { return at[0] * strides[0] + at[1] * strides[1] + at[2] * strides[2]; }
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

// The casts between an operand and float32.
struct Casts {
  Casts(const Kernels& kernels, const Element& element);
  const Cast widens, narrows;
};

// One thread's use of them. An operand that is float32 already is copied.
class Casters {
 public:
  Casters(const Casts& casts, bool saturate)
      : casts_(casts), widen_(casts.widens, false), narrow_(casts.narrows, saturate) {}
  bool is_float32() const { return !casts_.widens; }
  void widen(const char* in, float* out, i64 count);
  void narrow(const float* in, char* out, i64 count);
  bool overflowed() const { return narrow_.overflowed(); }

 private:
  const Casts& casts_;
  Caster widen_, narrow_;
};

// How a plan is cut into strips, and what they share.
struct Strips {
  Strips(const Kernels& kernels, const ScaledPlan& plan);
  i64 count() const { return grid[0] * grid[1] * grid[2]; }
  bool measures() const {
    return plan.kernel == ScaledKernel::Measure || (plan.kernel == ScaledKernel::Quantize && plan.rule >= 0);
  }

  const Kernels& kernels;
  const ScaledPlan plan;
  const i64 blocks;   // in a strip that is not the last of its row
  const Triple size;  // of such a strip
  const Triple grid;  // how many strips there are
  const Casts real, values, scales;
};

// One thread's work on strips, one after another.
class Strip {
 public:
  Strip(const Strips& strips, const ScaledPointers& pointers);

  // What follows is done to one of `parts` equal parts of the strip's lines.
  void select(i64 number, i64 part, i64 parts);
  void measure();
  void finish();  // does the rest of the plan's kernel
  bool overflowed() const { return overflowed_ || real_.overflowed(); }

  // `shared` holds `PEAKS` floats for each block, and starts as zeros.
  void merge_peaks_into(float* shared) const;
  void take_peaks(const float* shared);

 private:
  struct Workspace;

  template <class F> void each_line(F f) const;
  Upcoming upcoming(const Triple& line) const;
  void write_extents() const;
  Scales block_scales();
  void quantize(const Triple& line, i64 count, Scales by);
  void dequantize(const Triple& line, i64 count, Scales by);

  const Strips& strips_;
  const ScaledPlan& plan_ = strips_.plan;
  const Kernels& kernels_ = strips_.kernels;
  const ScaledKernels& loops_ = *kernels_.scaled;
  const ScaledPointers pointers_;
  Workspace& space_;
  Scheme scheme_;
  Casters real_{strips_.real, plan_.saturate}, values_{strips_.values, true}, scales_{strips_.scales, true};
  bool overflowed_ = false;

  // Of the selected strip.
  Triple first_block_, first_, size_;  // its first block, its first value, and its size in values
  Triple step_;                        // from a line to the one that is prefetched with it
  i64 blocks_, first_line_, last_line_;
  bool writes_scales_;  // only one part does
};

}  // namespace devaddr
