// The casts that people use, in AVX2, for ordinary values: those that are finite and in range.
//
// A reader makes floats of a block, and a writer rounds and packs them, all in registers. Each keeps a
// running check, and where one fails, the caller does that stretch again with the loops of cast.h.
#pragma once

#include <immintrin.h>

#include "cast.h"
#include "kernels.h"

namespace devaddr {
namespace {
namespace quick {

using namespace cast;
using devaddr::i64;
typedef float Floats __attribute__((vector_size(32)));
typedef i32 Ints __attribute__((vector_size(32)));
typedef u32 Words __attribute__((vector_size(32)));
typedef u16 Halves __attribute__((vector_size(32)));
typedef u64 Longs __attribute__((vector_size(32)));
using Block = Floats[CAST_BLOCK / 8];

#define EACH(k, count) _Pragma("GCC unroll 4") for (int k = 0; k < count; k++)

template <class V> CAST_INLINE V larger(V a, V b) { return a > b ? a : b; }
template <class V> CAST_INLINE bool any(V bits) { return !_mm256_testz_si256(__m256i(bits), __m256i(bits)); }
CAST_INLINE __m128i load16(const char* in) { return _mm_loadu_si128((const __m128i*)in); }
CAST_INLINE __m128i load8(const char* in) { return _mm_loadl_epi64((const __m128i*)in); }

// Takes the vectors of a result in order.
struct Sink {
  char* at;
  const bool stream;
  template <class V> CAST_INLINE void put(V v) {
    stream ? _mm256_stream_si256((__m256i*)at, __m256i(v)) : _mm256_storeu_si256((__m256i*)at, __m256i(v));
    at += 32;
  }
};

// Packing works within lanes, so the result is put in order afterwards. Both saturate.
template <bool SIGNED, class V> CAST_INLINE Halves pack16(V a, V b) {
  const __m256i x = __m256i(a), y = __m256i(b);
  return Halves(_mm256_permute4x64_epi64(SIGNED ? _mm256_packs_epi32(x, y) : _mm256_packus_epi32(x, y), 0xd8));
}
template <bool SIGNED, class V> CAST_INLINE __m256i pack8(const V (&v)[4]) {
  const __m256i x = _mm256_packs_epi32(__m256i(v[0]), __m256i(v[1])), y = _mm256_packs_epi32(__m256i(v[2]), __m256i(v[3]));
  return SIGNED ? _mm256_packs_epi16(x, y) : _mm256_packus_epi16(x, y);
}
CAST_INLINE __m256i in_order(__m256i bytes) {
  return _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

// `read` and `write` of one type. `failed` says whether a value so far was not ordinary.
template <class T> struct Codec;

struct Exact {
  template <class T> CAST_INLINE Exact(T) {}
  CAST_INLINE bool failed() const { return false; }
};

template <> struct Codec<Float32> : Exact {
  using Exact::Exact;
  CAST_INLINE void read(const char* in, Block& v) { EACH(k, 4) v[k] = _mm256_loadu_ps((const float*)in + 8 * k); }
  CAST_INLINE void write(Sink& out, const Block& v) { EACH(k, 4) out.put(v[k]); }
};

template <> struct Codec<Float64> {
  CAST_INLINE Codec(Float64) {}
  Ints peak{};
  CAST_INLINE bool failed() const { return any(peak >= INF); }

  // Bits in `dropped` fold into one sticky bit first, as in `to_odd`.
  template <u64 dropped> CAST_INLINE void read(const char* in, Block& v) {
    const auto four = [&](int k) {
      const Longs raw = Longs(_mm256_loadu_si256((const __m256i*)in + k));
      return _mm256_cvtpd_ps(__m256d((raw | ((raw & dropped) + dropped)) & ~dropped));
    };
    EACH(k, 4) v[k] = _mm256_set_m128(four(2 * k + 1), four(2 * k)), peak = larger(peak, Ints(v[k]) & MAGNITUDE);
  }
  CAST_INLINE void write(Sink& out, const Block& v) {
    EACH(k, 4) {
      out.put(_mm256_cvtps_pd(_mm256_castps256_ps128(v[k])));
      out.put(_mm256_cvtps_pd(_mm256_extractf128_ps(v[k], 1)));
    }
  }
};

template <class T> struct Codec<Int<T>> {
  CAST_INLINE Codec(Int<T>) {}
  Words seen{};
  CAST_INLINE bool failed() const { return any(seen >> 8 * sizeof(T)); }

  CAST_INLINE void read(const char* in, Block& v) {
    EACH(k, 4) {
      if constexpr (sizeof(T) == 1) {
        const __m128i raw = load8(in + 8 * k);
        v[k] = _mm256_cvtepi32_ps(is_signed<T> ? _mm256_cvtepi8_epi32(raw) : _mm256_cvtepu8_epi32(raw));
      } else {
        const __m128i raw = load16(in + 16 * k);
        v[k] = _mm256_cvtepi32_ps(is_signed<T> ? _mm256_cvtepi16_epi32(raw) : _mm256_cvtepu16_epi32(raw));
      }
    }
  }
  CAST_INLINE void write(Sink& out, const Block& v) {
    Words whole[4];  // NaN and the huge become 2^31, which fails the check too
    EACH(k, 4) whole[k] = Words(_mm256_cvttps_epi32(v[k])), seen |= whole[k] - u32(lowest<T>);
    if constexpr (sizeof(T) == 1) out.put(in_order(pack8<is_signed<T>>(whole)));
    else EACH(k, 2) out.put(pack16<is_signed<T>>(whole[2 * k], whole[2 * k + 1]));
  }
};

// Checks the codes that it reads or writes against the largest finite one.
struct Peak {
  u16 largest;
  Halves peak{};
  CAST_INLINE void see(Halves codes) { peak = larger(peak, codes & 0x7fff); }
  CAST_INLINE bool failed() const { return any(peak > largest); }
};

template <> struct Codec<Float16> : Peak {
  CAST_INLINE Codec(Float16 type) : Peak{u16(type.largest())} {}
  CAST_INLINE void read(const char* in, Block& v) { EACH(k, 4) v[k] = _mm256_cvtph_ps(load16(in + 16 * k)); }
  CAST_INLINE void write(Sink& out, const Block& v) {
    EACH(k, 2) {
      const Halves codes = Halves(_mm256_set_m128i(_mm256_cvtps_ph(v[2 * k + 1], 0), _mm256_cvtps_ph(v[2 * k], 0)));
      see(codes), out.put(codes);
    }
  }
};

template <> struct Codec<BFloat16> : Peak {
  CAST_INLINE Codec(BFloat16 type) : Peak{u16(type.largest() - 1)} {}  // the last one may round up
  CAST_INLINE void read(const char* in, Block& v) {
    EACH(k, 4) v[k] = Floats(Words(_mm256_cvtepu16_epi32(load16(in + 16 * k))) << 16);
  }
  // The upper and the lower halves of 16 floats are sorted apart, so that rounding works on all at once.
  CAST_INLINE void write(Sink& out, const Block& v) {
    const __m256i apart = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
    EACH(k, 2) {
      const __m256i a = _mm256_shuffle_epi8(__m256i(v[2 * k]), apart), b = _mm256_shuffle_epi8(__m256i(v[2 * k + 1]), apart);
      const Halves low = Halves(_mm256_unpacklo_epi64(a, b)), high = Halves(_mm256_unpackhi_epi64(a, b));
      const Halves carry = Halves(_mm256_avg_epu16(__m256i(low), __m256i((high & 1) + 0x7ffe))) >> 15;
      see(high), out.put(_mm256_permute4x64_epi64(__m256i(high + carry), 0xd8));
    }
  }
};

// The signed types of 8 bits whose zero has a sign.
template <> struct Codec<SmallFloat<u8>> {
  CAST_INLINE Codec(SmallFloat<u8> type) : type(type), read_codes{u16(type.largest() << (10 - type.mantissa))} {}
  SmallFloat<u8> type;
  Peak read_codes;
  Ints written{};
  CAST_INLINE bool failed() const {
    return read_codes.failed() | any(written > (type.largest() << (23 - type.mantissa)) + ((127 - type.bias) << 23));
  }

  // As the bits of a float16, a code is its value times a power of two, subnormals included.
  CAST_INLINE void read(const char* in, Block& v) {
    const float scale = power_of_two(15 - type.bias);
    const u16 step = 1 << (10 - type.mantissa), kept = 0x8000 | 0x7f * step;
    EACH(k, 2) {
      const Halves halves = (Halves(_mm256_cvtepi8_epi16(load16(in + 16 * k))) * step) & kept;
      read_codes.see(halves);
      v[2 * k] = _mm256_cvtph_ps(_mm256_castsi256_si128(__m256i(halves))) * scale;
      v[2 * k + 1] = _mm256_cvtph_ps(_mm256_extracti128_si256(__m256i(halves), 1)) * scale;
    }
  }
  // Adding a power of two whose last bit is worth one of the result's makes the hardware round.
  CAST_INLINE void write(Sink& out, const Block& v) {
    const i32 shift = 23 - type.mantissa, least_normal = (128 - type.bias) << 23;
    Words codes[4];
    EACH(k, 4) {
      const Ints size = Ints(v[k]) & MAGNITUDE;
      const Words exponent = Words(larger(size & INF, Ints{} + least_normal)), magic = exponent + (shift << 23);
      written = larger(written, size);
      codes[k] = Words(Floats(size) + Floats(magic)) - magic + ((exponent - least_normal) >> shift);
    }
    out.put(in_order(pack8<true>(codes) | (pack8<true>(v) & _mm256_set1_epi8(char(0x80)))));
  }
};

// Returns whether every value was ordinary; if not, what it wrote is wrong.
template <class From, class To> CAST_INLINE bool convert(const char* in, Sink out, i64 blocks, From from, To to) {
  Codec<From> reader(from);
  Codec<To> writer(to);
  for (; blocks--; in += CAST_BLOCK * sizeof(typename From::Raw)) {
    Block v;
    if constexpr (sizeof(typename From::Raw) < 8) reader.read(in, v);
    else reader.template read<sizeof(typename To::Raw) == 4 ? 0 : (1ull << 39) - 1>(in, v);
    writer.write(out, v);
  }
  return !reader.failed() && !writer.failed();
}

}  // namespace quick
}  // namespace
}  // namespace devaddr
