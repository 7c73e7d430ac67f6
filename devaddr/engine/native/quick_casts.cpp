// Casts in AVX2 for ordinary values: those that are finite and in range, and integers that are small.
//
// A reader makes floats or 32-bit integers of a block, and a writer rounds and packs them, all in
// registers. Each keeps a running check; where one fails, the caller does that stretch again with the
// exact loops. As in kernels.cpp, no function of the standard library may be instantiated here.
#include <immintrin.h>

#include "types.h"

namespace devaddr {
namespace {

using namespace cast;
using devaddr::i64;
typedef float Floats __attribute__((vector_size(32)));
typedef i32 Ints __attribute__((vector_size(32)));
typedef u32 Words __attribute__((vector_size(32)));
typedef u16 Halves __attribute__((vector_size(32)));
typedef u64 Longs __attribute__((vector_size(32)));
using Block = Floats[CAST_BLOCK / 8];
using IntBlock = Ints[CAST_BLOCK / 8];

#define EACH(k, count) _Pragma("GCC unroll 4") for (int k = 0; k < count; k++)

template <class V> CAST_INLINE V larger(V a, V b) { return a > b ? a : b; }
template <class V> CAST_INLINE bool any(V bits) { return !_mm256_testz_si256(__m256i(bits), __m256i(bits)); }
CAST_INLINE __m128i load16(const char* in) { return _mm_loadu_si128((const __m128i*)in); }
CAST_INLINE __m128i load8(const char* in) { return _mm_loadl_epi64((const __m128i*)in); }

// A block is two segments, which may lie anywhere.
template <int SIZE> struct Source {
  const char* segments[2];
  // The k-th of N equal parts.
  template <int N> CAST_INLINE const char* part(int k) const {
    return segments[2 * k / N] + k % (N / 2) * (CAST_BLOCK * SIZE / N);
  }
};

// Takes the vectors of a block in order. With two `PARTS`, a zero follows each value.
template <int SIZE, int PARTS> struct Sink {
  char* segments[2];
  const bool stream;
  int done = 0;

  template <class V> CAST_INLINE void put(V vector) {
    const __m256i v = __m256i(vector);
    if constexpr (SIZE > 1 && PARTS == 1) return store(v);
    EACH(k, 2) {
      const __m128i half = k ? _mm256_extracti128_si256(v, 1) : _mm256_castsi256_si128(v);
      if (SIZE == 1)
        stream ? _mm_stream_si128((__m128i*)segments[k], half) : _mm_storeu_si128((__m128i*)segments[k], half);
      if (SIZE == 2) store(_mm256_cvtepu16_epi32(half));
      if (SIZE == 4) store(_mm256_cvtepu32_epi64(half));
      if (SIZE == 8) store(_mm256_permute4x64_epi64(_mm256_zextsi128_si256(half), 0xd8));
    }
  }
  CAST_INLINE void store(__m256i v) {
    constexpr int BYTES = SEGMENT * SIZE * PARTS;
    __m256i* const at = (__m256i*)(segments[done / BYTES] + done % BYTES);
    stream ? _mm256_stream_si256(at, v) : _mm256_storeu_si256(at, v);
    done += 32;
  }
};

// Packing works within lanes, so the result is put in order afterwards. Both saturate.
template <bool SIGNED, class V> CAST_INLINE Halves pack16(V a, V b) {
  const __m256i x = __m256i(a), y = __m256i(b);
  return Halves(_mm256_permute4x64_epi64(SIGNED ? _mm256_packs_epi32(x, y) : _mm256_packus_epi32(x, y), 0xd8));
}
template <bool SIGNED, class V> CAST_INLINE __m256i pack8(const V (&v)[4]) {
  const __m256i x = _mm256_packs_epi32(__m256i(v[0]), __m256i(v[1])),
                y = _mm256_packs_epi32(__m256i(v[2]), __m256i(v[3]));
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
  CAST_INLINE void read(Source<4> in, Block& v) {
    EACH(k, 4) v[k] = _mm256_loadu_ps((const float*)in.part<4>(k));
  }
  template <class Out> CAST_INLINE void write(Out out, const Block& v) {
    EACH(k, 4) out.put(v[k]);
  }
};

template <> struct Codec<Float64> {
  CAST_INLINE Codec(Float64) {}
  // Of the upper halves, raised so that infinity and NaN wrap below zero: only a finite value can be too large.
  static constexpr u32 RAISE = 1 << 20, NEARLY_TOO_LARGE = 0x47ef0000;
  Ints peak{};
  CAST_INLINE bool failed() const { return any(Longs(peak >= i32(NEARLY_TOO_LARGE + RAISE)) >> 32); }

  // Bits in `dropped` fold into one sticky bit first, as in `to_odd`.
  template <u64 dropped> CAST_INLINE void read(Source<8> in, Block& v) {
    const auto four = [&](int k) {
      const Longs raw = Longs(_mm256_loadu_si256((const __m256i*)in.part<8>(k)));
      peak = larger(peak, Ints((Words(raw) & MAGNITUDE) + RAISE));
      return _mm256_cvtpd_ps(__m256d((raw | ((raw & dropped) + dropped)) & ~dropped));
    };
    EACH(k, 4) v[k] = _mm256_set_m128(four(2 * k + 1), four(2 * k));
  }
  CAST_INLINE void read(Source<8> in, IntBlock& v) {
    const auto four = [&](int k) { return _mm256_cvttpd_epi32(_mm256_loadu_pd((const double*)in.part<8>(k))); };
    EACH(k, 4) v[k] = Ints(_mm256_set_m128i(four(2 * k + 1), four(2 * k)));
  }
  template <class Out> CAST_INLINE void write(Out out, const IntBlock& v) {
    EACH(k, 4) {
      out.put(_mm256_cvtepi32_pd(_mm256_castsi256_si128(__m256i(v[k]))));
      out.put(_mm256_cvtepi32_pd(_mm256_extracti128_si256(__m256i(v[k]), 1)));
    }
  }
  template <class Out> CAST_INLINE void write(Out out, const Block& v) {
    EACH(k, 4) {
      out.put(_mm256_cvtps_pd(_mm256_castps256_ps128(v[k])));
      out.put(_mm256_cvtps_pd(_mm256_extractf128_ps(v[k], 1)));
    }
  }
};

// Whether every value seen lies in [low, low + span], where span + 1 is a power of two.
struct Range {
  i32 low;
  u32 span;
  Words seen{};
  CAST_INLINE void see(const IntBlock& v) {
    EACH(k, 4) seen |= Words(v[k]) - u32(low);
  }
  CAST_INLINE bool failed() const { return any(seen & ~span); }
};

// Wide types are checked against half the range of an int32, which leaves out its lowest value: that
// is what NaN and the huge become when they are truncated.
template <class T> struct Codec<Int<T>> : Range {
  static constexpr bool SIGNED = is_signed<T>;
  CAST_INLINE Codec(Int<T>)
      : Range{i32(most<cast::i64>(lowest<T>, -(1 << 30))), u32(least<u64>(highest<T> - lowest<T>, MAGNITUDE))} {}

  CAST_INLINE void read(Source<sizeof(T)> in, IntBlock& v) {
    EACH(k, 4) {
      const char* at = in.template part<4>(k);
      if constexpr (sizeof(T) == 1)
        v[k] = Ints(SIGNED ? _mm256_cvtepi8_epi32(load8(at)) : _mm256_cvtepu8_epi32(load8(at)));
      if constexpr (sizeof(T) == 2)
        v[k] = Ints(SIGNED ? _mm256_cvtepi16_epi32(load16(at)) : _mm256_cvtepu16_epi32(load16(at)));
      if constexpr (sizeof(T) == 4) v[k] = Ints(_mm256_loadu_si256((const __m256i*)at));
      if constexpr (sizeof(T) == 8) {
        const __m256 a = _mm256_loadu_ps((const float*)at), b = _mm256_loadu_ps((const float*)at + 8);
        const Ints lower = Ints(_mm256_shuffle_ps(a, b, 0x88)), upper = Ints(_mm256_shuffle_ps(a, b, 0xdd));
        seen |= Words(upper != lower >> 31);
        v[k] = Ints(_mm256_permute4x64_epi64(__m256i(lower), 0xd8));
      }
    }
    if constexpr (sizeof(T) >= 4 && !SIGNED) see(v);
  }
  template <class Out> CAST_INLINE void write(Out out, const IntBlock& v) {
    see(v);
    if constexpr (sizeof(T) == 1) out.put(in_order(pack8<SIGNED>(v)));
    if constexpr (sizeof(T) == 2)
      EACH(k, 2) out.put(pack16<SIGNED>(v[2 * k], v[2 * k + 1]));
    if constexpr (sizeof(T) == 4)
      EACH(k, 4) out.put(v[k]);
    if constexpr (sizeof(T) == 8)
      EACH(k, 4) {
        out.put(_mm256_cvtepi32_epi64(_mm256_castsi256_si128(__m256i(v[k]))));
        out.put(_mm256_cvtepi32_epi64(_mm256_extracti128_si256(__m256i(v[k]), 1)));
      }
  }
};

template <> struct Codec<SmallInt> : Range {
  CAST_INLINE Codec(SmallInt type) : Range{-type.sign, type.mask} {}
  CAST_INLINE void read(Source<1> in, IntBlock& v) {
    EACH(k, 4) v[k] = ((Ints(_mm256_cvtepu8_epi32(load8(in.part<4>(k)))) & i32(span)) ^ -low) + low;
  }
  template <class Out> CAST_INLINE void write(Out out, const IntBlock& v) {
    see(v), out.put(in_order(pack8<true>(v)) & _mm256_set1_epi8(span));
  }
};

template <> struct Codec<Bool> : Exact {
  using Exact::Exact;
  CAST_INLINE void read(Source<1> in, IntBlock& v) {
    EACH(k, 4) v[k] = -(Ints(_mm256_cvtepu8_epi32(load8(in.part<4>(k)))) > 0);
  }
  template <class Out, class V> CAST_INLINE void write(Out out, const V (&v)[4]) {
    Ints truths[4];
    EACH(k, 4) truths[k] = v[k] != 0;
    out.put(in_order(pack8<true>(truths)) & _mm256_set1_epi8(1));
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
  CAST_INLINE void read(Source<2> in, Block& v) {
    EACH(k, 4) v[k] = _mm256_cvtph_ps(load16(in.part<4>(k)));
  }
  static CAST_INLINE Halves round(Floats a, Floats b) {
    return Halves(_mm256_set_m128i(_mm256_cvtps_ph(b, 0), _mm256_cvtps_ph(a, 0)));
  }
  template <class Out> CAST_INLINE void write(Out out, const Block& v) {
    EACH(k, 2) {
      const Halves codes = round(v[2 * k], v[2 * k + 1]);
      see(codes), out.put(codes);
    }
  }
};

// The upper and the lower halves of 16 floats, sorted apart, so that rounding to bfloat16 works on all at once.
struct SplitFloats {
  Halves low, high;
  CAST_INLINE SplitFloats(Floats first, Floats second) {
    const __m256i apart =
        _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
    const __m256i a = _mm256_shuffle_epi8(__m256i(first), apart), b = _mm256_shuffle_epi8(__m256i(second), apart);
    low = Halves(_mm256_unpacklo_epi64(a, b)), high = Halves(_mm256_unpackhi_epi64(a, b));
  }
  CAST_INLINE Halves carry() const {
    return Halves(_mm256_avg_epu16(__m256i(low), __m256i((high & 1) + 0x7ffe))) >> 15;
  }
  static CAST_INLINE __m256i in_order(Halves codes) { return _mm256_permute4x64_epi64(__m256i(codes), 0xd8); }
};

template <> struct Codec<BFloat16> : Peak {
  CAST_INLINE Codec(BFloat16 type) : Peak{u16(type.largest() - 1)} {}  // the last one may round up
  CAST_INLINE void read(Source<2> in, Block& v) {
    EACH(k, 4) v[k] = Floats(Words(_mm256_cvtepu16_epi32(load16(in.part<4>(k)))) << 16);
  }
  template <class Out> CAST_INLINE void write(Out out, const Block& v) {
    EACH(k, 2) {
      const SplitFloats split(v[2 * k], v[2 * k + 1]);
      see(split.high), out.put(split.in_order(split.high + split.carry()));
    }
  }
};

// Writes any float to a type of 16 bits. Infinity comes out of the rounding by itself.
template <class T> struct Careful : T {};
template <class T> constexpr bool is_careful = false;
template <class T> constexpr bool is_careful<Careful<T>> = true;

// `codes`, with the quiet NaN wherever `sizes` is above `infinity`.
CAST_INLINE Halves one_nan(Halves codes, Halves sizes, short infinity, short nan) {
  const __m256i is_nan = _mm256_cmpgt_epi16(__m256i(sizes), _mm256_set1_epi16(infinity));
  return Halves(_mm256_andnot_si256(is_nan, __m256i(codes)) | (is_nan & _mm256_set1_epi16(nan)));
}

template <> struct Codec<Careful<Float16>> : Exact {
  using Exact::Exact;
  static constexpr u32 RAISE = 1 << 24, TOO_LARGE = 0x477ff000;
  Words peak{};  // without the sign, and raised so that infinity and NaN wrap around
  CAST_INLINE bool overflowed() const { return any(peak >= 2 * TOO_LARGE + RAISE); }
  template <class Out> CAST_INLINE void write(Out out, const Block& v) {
    EACH(k, 4) peak = larger(peak, Words(v[k]) + Words(v[k]) + RAISE);
    EACH(k, 2) {
      const Halves codes = Codec<Float16>::round(v[2 * k], v[2 * k + 1]);
      out.put(one_nan(codes, codes & 0x7fff, 0x7c00, 0x7e00));
    }
  }
};

template <> struct Codec<Careful<BFloat16>> : Exact {
  using Exact::Exact;
  Halves over{};
  CAST_INLINE bool overflowed() const { return any(over); }
  template <class Out> CAST_INLINE void write(Out out, const Block& v) {
    EACH(k, 2) {
      const SplitFloats split(v[2 * k], v[2 * k + 1]);
      const Halves sizes = split.high & 0x7fff, carry = split.carry();
      const Halves sticky = Halves(_mm256_min_epu16(__m256i(split.low), _mm256_set1_epi16(1)));
      over |= carry & Halves(sizes == 0x7f7f);
      out.put(split.in_order(one_nan(split.high + carry, sizes | sticky, 0x7f80, 0x7fc0)));
    }
  }
};

// The signed types of at most 8 bits whose zero has a sign.
template <> struct Codec<SmallFloat<u8>> {
  CAST_INLINE Codec(SmallFloat<u8> type) : type(type), read_codes{u16(type.largest() << (10 - type.mantissa))} {}
  SmallFloat<u8> type;
  Peak read_codes;
  Ints written{};
  CAST_INLINE bool failed() const {
    return read_codes.failed() || any(written > (type.largest() << (23 - type.mantissa)) + ((127 - type.bias) << 23));
  }

  // As the bits of a float16, a code is its value times a power of two, subnormals included.
  CAST_INLINE void read(Source<1> in, Block& v) {
    const float scale = power_of_two(15 - type.bias);
    const u16 step = 1 << (10 - type.mantissa), to_sign = 1 << (16 - type.width);
    EACH(k, 2) {
      const Halves codes = Halves(_mm256_cvtepu8_epi16(load16(in.part<2>(k))));
      const Halves size = (codes & u16(type.top())) * step, halves = size | (codes * to_sign & 0x8000);
      read_codes.peak = larger(read_codes.peak, size);
      v[2 * k] = _mm256_cvtph_ps(_mm256_castsi256_si128(__m256i(halves))) * scale;
      v[2 * k + 1] = _mm256_cvtph_ps(_mm256_extracti128_si256(__m256i(halves), 1)) * scale;
    }
  }
  // Adding a power of two whose last bit is worth one of the result's makes the hardware round.
  template <class Out> CAST_INLINE void write(Out out, const Block& v) {
    const i32 shift = 23 - type.mantissa, least_normal = (128 - type.bias) << 23;
    Words codes[4];
    EACH(k, 4) {
      const Ints size = Ints(v[k]) & MAGNITUDE;
      const Words exponent = Words(larger(size & INF, Ints{} + least_normal)), magic = exponent + (shift << 23);
      written = larger(written, size);
      codes[k] = Words(Floats(size) + Floats(magic)) - magic + ((exponent - least_normal) >> shift);
    }
    const __m256i signs = _mm256_cmpgt_epi8(__m256i{}, pack8<true>(v)) & _mm256_set1_epi8(char(type.top() + 1));
    out.put(in_order(pack8<true>(codes) | signs));
  }
};

template <class T> struct Codec<AsComplex<T>> : Codec<T> {
  using Codec<T>::Codec;
};

template <class T> constexpr bool is_integer = std::is_same_v<T, Bool> || std::is_same_v<T, SmallInt>;
template <class T> constexpr bool is_integer<Int<T>> = true;

template <class From, class To>
Verdict convert(const char* from, char* to, const Moves& moves, const Type& from_type, const Type& to_type,
                bool stream) {
  constexpr size_t IN = sizeof(typename From::Raw), OUT = sizeof(typename To::Raw);
  Codec<From> reader(make<From>(from_type));
  Codec<To> writer(make<To>(to_type));
  Range exact_as_floats{-(1 << 24), (1 << 25) - 1};
  const auto [list, count, later, ahead] = moves;
  for (const Move* move = list; move < list + count; move += 2) {
    const Source<IN> in{{from + move[0].from, from + move[1].from}};
    const Sink<OUT, PARTS<To>> out{{to + move[0].to, to + move[1].to}, stream};
    for (size_t at = 0; later && at <= SEGMENT * IN; at += LINE)
      EACH(k, 2) prefetch(later, move[ahead + k].from + at);
    Block floats;
    IntBlock ints;
    if constexpr (is_integer<From> || (IN == 8 && is_integer<To>)) {
      reader.read(in, ints);
      if constexpr (is_integer<To> || OUT == 8) {
        writer.write(out, ints);
      } else {
        if constexpr (IN >= 4 && OUT < 4) exact_as_floats.see(ints);
        EACH(k, 4) floats[k] = __builtin_convertvector(ints[k], Floats);
        writer.write(out, floats);
      }
    } else {
      if constexpr (IN < 8) reader.read(in, floats);
      else reader.template read<OUT == 4 ? 0 : (1ull << 39) - 1>(in, floats);
      if constexpr (is_integer<To> && !std::is_same_v<To, Bool>) {
        EACH(k, 4) ints[k] = Ints(_mm256_cvttps_epi32(floats[k]));
        writer.write(out, ints);
      } else {
        writer.write(out, floats);
      }
    }
  }
  if constexpr (IN == 1 && is_integer<From> && !is_integer<To> && OUT > 1) return Verdict::Right;  // all of them fit
  if (reader.failed() || writer.failed() || exact_as_floats.failed()) return Verdict::Wrong;
  if constexpr (is_careful<To>)
    if (writer.overflowed()) return Verdict::Overflowed;
  return Verdict::Right;
}

// From float64 to int64, for values that 32 bits do not hold, such as times. Added to a number whose last
// bit is worth one, a whole number lies in the low bits.
Verdict truncate_widely(const char* from, char* to, const Moves& moves, const Type&, const Type&, bool stream) {
  const __m256d magic = _mm256_set1_pd(0x1.8p52);
  Longs exponents{};
  for (const Move* move = moves.list; move < moves.list + moves.count; move += 2) {
    const Source<8> in{{from + move[0].from, from + move[1].from}};
    Sink<8, 1> out{{to + move[0].to, to + move[1].to}, stream};
    _Pragma("GCC unroll 8") for (int k = 0; k < 8; k++) {
      const Longs sum = Longs(_mm256_round_pd(_mm256_loadu_pd((const double*)in.part<8>(k)), _MM_FROUND_TRUNC) + magic);
      exponents |= sum ^ Longs(magic), out.put(sum - Longs(magic));
    }
  }
  return any(exponents >> 52) ? Verdict::Wrong : Verdict::Right;
}

template <class From, class To> constexpr bool has_quick_cast() {
  if (std::is_same_v<From, UnsignedFloat8> || std::is_same_v<To, UnsignedFloat8>) return false;
  if (is_integer<From> && is_integer<To>) return false;  // as quick when exact
  return !std::is_same_v<From, Float64> || !(std::is_base_of_v<Float64, To> || std::is_same_v<To, Bool>);
}

template <class From, class To> QuickCasts quick_casts() {
  QuickCasts found{};
  if constexpr (has_quick_cast<From, To>()) found.ordinary = convert<From, To>;
  constexpr bool to_half = std::is_same_v<To, Float16> || std::is_same_v<To, BFloat16>;
  if constexpr (to_half && !is_integer<From> && sizeof(typename From::Raw) > 1)
    found.careful = convert<From, Careful<To>>;
  if (std::is_same_v<From, Float64> && std::is_same_v<To, Int<cast::i64>>) found.careful = truncate_widely;
  return found;
}

template <class F> QuickCasts with_type(const Type& type, F f) {
  if (!is_small_float(type)) return with_native(type, f);
  return type.specials != ZERO_NAN ? with_small_float(type, f) : QuickCasts{};
}

}  // namespace

QuickCasts find_avx2_casts(const Type& from, const Type& to) {
  return with_type(from, [&](auto source) {
    const auto kernel = [](auto target) { return quick_casts<TYPE(source), TYPE(target)>(); };
    return to.kind == Kind::Complex ? with_complex(to, kernel) : with_type(to, kernel);
  });
}

}  // namespace devaddr
