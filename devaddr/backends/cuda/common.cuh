// What transform.cu and scaled.cu share.
#pragma once

#include "cast.h"

using namespace cast;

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

// A row of the dtype table, and the type of cast.h that implements it.
struct Fields {
  i32 bits, is_signed, mantissa, bias, specials;
};

template <class T> CAST_INLINE T make(Fields) { return {}; }
template <> CAST_INLINE SmallInt make(Fields f) { return {f.bits, f.is_signed != 0}; }
template <> CAST_INLINE Float8 make(Fields f) { return {f.bits, f.mantissa, f.bias, f.specials}; }
template <> CAST_INLINE UFloat8 make(Fields f) { return {f.bits, f.mantissa, f.bias, f.specials}; }

// Division by multiplication: `magic` is 2^31 / size, rounded up.
struct Divisor {
  u32 size, magic;
  CAST_INLINE u32 quotient(u32 n) const { return __umulhi(2 * n, magic); }
  // Removes the lowest digit of `n`, and returns it.
  CAST_INLINE u32 peel(u32& n) const {
    const u32 before = n;
    n = quotient(n);
    return before - n * size;
  }
};

// `at` is an address in nibbles. The other half of the byte may be another thread's, so no other bit of the word
// changes, even for a moment.
CAST_INLINE void write_nibble(u64 at, u32 nibble) {
  u32* word = static_cast<u32*>(__cvta_global_to_generic(at / 8 * 4));
  const u32 shift = at % 8 * 4;
  atomicAnd(word, ~((nibble ^ 15) << shift)), atomicOr(word, nibble << shift);
}
