// Compiled once for each level. Nothing here may have external linkage but the table at the end, and
// no function of the standard library may be instantiated: the linker could hand it to another level.
#include "kernels.h"

#include "cast_loops.h"
#include "copies.h"
#include "line_loops.h"
#include "scaled_loops.h"
#include "transposes.h"

#define QUOTED(name) #name
#define NAME(level) QUOTED(level)

namespace devaddr {

extern const Kernels LEVEL;
const Kernels LEVEL{
    NAME(LEVEL),
    find_cast,
#ifdef __AVX2__
    find_avx2_casts,
#else
    nullptr,
#endif
    move,
    split_nibbles,
    join_nibbles,
    transpose<>,
    rearrange<>,
    copy,
    stream,
    fence,
    &scaled_loops::KERNELS,
};

}  // namespace devaddr
