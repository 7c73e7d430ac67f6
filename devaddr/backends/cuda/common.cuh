// What transform.cu and scaled.cu share.
#pragma once

#include "batch.h"
#include "cast.h"

using namespace cast;
using batch::Divisor, batch::Fields;

#if __CUDA_ARCH__ < 700  // where the attribute is an error
#undef __grid_constant__
#define __grid_constant__
#endif

// Hides where values come from. Left to itself, the compiler works a thread's places out again at each use,
// or spills registers to hold all that follows from them.
CAST_INLINE void keep(u32& value) { asm volatile("" : "+r"(value)); }
CAST_INLINE void keep(u64& value) { asm volatile("" : "+l"(value)); }
template <class... T> CAST_INLINE void keep(T&... values) { (keep(values), ...); }

// What a thread moves with one instruction.
template <int BYTES> struct Word { using Type = u8; };
template <> struct Word<2> { using Type = u16; };
template <> struct Word<4> { using Type = u32; };
template <> struct Word<8> { using Type = uint2; };
template <> struct Word<16> { using Type = uint4; };

template <class Raw, int N> struct alignas(N * sizeof(Raw)) Group { Raw words[N]; };

using Float8 = SmallFloat<u8>;
using UFloat8 = SmallFloat<u8, false>;

// The type of cast.h that implements a row of the dtype table.
template <class T> CAST_INLINE T make(Fields) { return {}; }
template <> CAST_INLINE SmallInt make(Fields f) { return {f.bits, f.is_signed != 0}; }
template <> CAST_INLINE Float8 make(Fields f) { return {f.bits, f.mantissa, f.bias, f.specials}; }
template <> CAST_INLINE UFloat8 make(Fields f) { return {f.bits, f.mantissa, f.bias, f.specials}; }

// `at` is an address in nibbles. The other half of the byte may be another thread's, so no other bit of the word
// changes, even for a moment.
CAST_INLINE void write_nibble(u64 at, u32 nibble) {
  u32* word = static_cast<u32*>(__cvta_global_to_generic(at / 8 * 4));
  const u32 shift = at % 8 * 4;
  atomicAnd(word, ~((nibble ^ 15) << shift)), atomicOr(word, nibble << shift);
}
