// Runs the boxes of a plan. Casts mean what they mean in engine/native/cast.h, but use integers only:
// so a device needs neither doubles nor subnormals, and one compilation serves every pair of types.

enum { ZERO, COPY, CAST };
enum { BOOL, INT, FLOAT };
enum { IEEE, TOP_NAN, ZERO_NAN, NONE };  // as in dtypes.py
enum { FINITE, INFINITE, NOT_A_NUMBER };

// As kernel.py writes them. `size` is the bytes of one part, or 0 for a packed nibble.
typedef struct { long kind, parts, size, bits, has_sign, mantissa, bias, specials; } Type;
typedef struct { long action, boxes; Type from, to; } Table;
typedef struct { long first_group, count, src, dst, first_dim, rank; } Box;
typedef struct { long size, src, dst; } Dim;

// An exact value: digits * 2^exponent. A NaN keeps its payload in the top of `digits`.
typedef struct { ulong digits; int exponent, state; bool negative; } Number;

static ulong ones(int bits) { return bits ? ~0UL >> (64 - bits) : 0; }

// The magnitude code of the largest finite float.
static ulong largest(Type t) {
  return ones(t.bits - t.has_sign) - (t.specials == IEEE ? 1UL << t.mantissa : t.specials == TOP_NAN);
}

static Number decode(ulong raw, Type t) {
  Number n = {0, 0, FINITE, false};
  if (t.kind == BOOL) {
    n.digits = raw != 0;
    return n;
  }
  raw &= ones(t.bits);
  n.negative = t.has_sign && raw >> (t.bits - 1);
  if (t.kind == INT) {
    n.digits = n.negative ? -raw & ones(t.bits) : raw;
    return n;
  }
  const ulong code = raw & ones(t.bits - t.has_sign), fraction = code & ones(t.mantissa);
  const int field = code >> t.mantissa;
  if (code > largest(t) || (t.specials == ZERO_NAN && n.negative && !code)) {
    n.state = t.specials == IEEE && !fraction ? INFINITE : NOT_A_NUMBER;
    n.digits = t.specials == IEEE ? fraction << (64 - t.mantissa) : 0;
    return n;
  }
  const bool normal = field || !t.mantissa;  // e8m0 has neither subnormals nor zero
  n.digits = fraction | (ulong)normal << t.mantissa;
  n.exponent = field + !normal - t.bias - t.mantissa;
  return n;
}

// Floats truncate and clamp; ints wrap unless they saturate.
static ulong to_int(Number n, Type t, bool clamps, bool* bad) {
  const ulong limit = n.negative ? (ulong)t.has_sign << (t.bits - 1) : ones(t.bits - t.has_sign);
  const bool huge = n.state == INFINITE || (n.digits && n.exponent > (int)clz(n.digits));
  ulong size = n.exponent >= 0 ? n.digits << n.exponent : n.exponent > -64 ? n.digits >> -n.exponent : 0;
  if (n.state == NOT_A_NUMBER) {
    *bad = true;
    return 0;
  }
  if (huge || size > limit) {
    *bad = true;
    size = clamps ? limit : size;
  }
  return (n.negative ? -size : size) & ones(t.bits);
}

// The magnitude code nearest to a finite value, ties to even, as if exponents had no upper end.
static ulong nearest(Number n, Type t) {
  if (!n.digits) return 0;
  const int spare = clz(n.digits), field = n.exponent + 63 - spare + t.bias;
  const ulong digits = n.digits << spare, tie = 1UL << 63;
  if (!t.mantissa) return max(field + (int)(digits >> 62 & 1), 0);
  const int dropped = 63 - t.mantissa + max(1 - field, 0);
  if (dropped > 64) return 0;
  const ulong kept = digits >> 1 >> (dropped - 1), rest = digits << (64 - dropped);
  return ((ulong)max(field - 1, 0) << t.mantissa) + kept + (rest > tie || (rest == tie && kept & 1));
}

static ulong to_float(Number n, Type t, bool saturate, bool* bad) {
  const ulong most = largest(t), sign = (ulong)(n.negative && t.has_sign) << (t.bits - 1);
  const ulong nan = t.specials == IEEE ? (most + 1) | 1UL << t.mantissa >> 1 : t.specials == NONE ? 0 : most + 1;
  if (n.state == NOT_A_NUMBER) {
    *bad |= t.specials == NONE;
    return t.bits < 32 ? nan : sign | nan | n.digits >> (64 - t.mantissa);
  }
  const bool zero = n.state == FINITE && !n.digits;
  if (!t.has_sign && (zero ? !t.mantissa : n.negative)) {
    *bad = true;
    return saturate ? 0 : nan;
  }
  if (n.state == INFINITE && t.specials == IEEE) return sign | (most + 1);
  ulong code = n.state == INFINITE ? most + 1 : nearest(n, t);
  if (code > most) {
    *bad = true;
    code = most + (!saturate && t.specials != NONE);  // infinity or NaN, where there is one
  }
  return t.specials == ZERO_NAN && !code ? 0 : sign | code;
}

static ulong cast(ulong raw, Type from, Type to, bool saturate, bool* bad) {
  const Number n = decode(raw, from);
  if (to.kind == BOOL) return n.digits || n.state != FINITE;
  return to.kind == INT ? to_int(n, to, saturate || from.kind == FLOAT, bad) : to_float(n, to, saturate, bad);
}

static ulong load(global const uchar* bytes, long at, long size) {
  if (size == 0) return bytes[at >> 1] >> 4 * (at & 1) & 15;
  if (size == 1) return bytes[at];
  if (size == 2) return *(global const ushort*)(bytes + at);
  if (size == 4) return *(global const uint*)(bytes + at);
  return *(global const ulong*)(bytes + at);
}

static void store(global uchar* bytes, long at, long size, ulong raw) {
  if (size == 0) bytes[at >> 1] = (bytes[at >> 1] & 0xf0 >> 4 * (at & 1)) | (raw & 15) << 4 * (at & 1);
  else if (size == 1) bytes[at] = raw;
  else if (size == 2) *(global ushort*)(bytes + at) = raw;
  else if (size == 4) *(global uint*)(bytes + at) = raw;
  else *(global ulong*)(bytes + at) = raw;
}

// A group takes STRETCH elements of one box, in the destination's order. `dst` and `flag` may be null.
// So may `pages`, which has two offsets for each index along the second dimension.
kernel void transform(global uchar* dst, long dst_offset, global const uchar* src, long src_offset, global uchar* flag,
                      long flag_offset, global const uchar* pages, long pages_offset, global const Table* table,
                      int saturate, int nibble) {
  if (pages) {
    global const long* page = (global const long*)(pages + pages_offset) + 2 * get_group_id(1);
    src_offset += page[0], dst_offset += page[1];
  }
  const Type from = table->from, to = table->to;
  const long action = table->action, group = get_group_id(0);
  global const Box* boxes = (global const Box*)(table + 1);
  long low = 0;
  for (long high = table->boxes; high - low > 1;) {
    const long middle = (low + high) / 2;
    if (boxes[middle].first_group <= group) low = middle;
    else high = middle;
  }
  const Box box = boxes[low];
  global const Dim* dims = (global const Dim*)(boxes + table->boxes) + box.first_dim;
  const long start = (group - box.first_group) * STRETCH, stop = min(start + STRETCH, box.count);

  bool bad = false;
  for (long index = start + get_local_id(0); index < stop; index += get_local_size(0)) {
    long in = box.src, out = box.dst, rest = index;
    for (int d = 0; d < box.rank; d++) {
      const Dim dim = dims[d];
      // The last dim needs no division, and one of 32 bits is several times cheaper than one of 64.
      const long next = d + 1 == box.rank ? 0 : box.count >> 32 ? rest / dim.size : (uint)rest / (uint)dim.size;
      in += (rest - next * dim.size) * dim.src;
      out += (rest - next * dim.size) * dim.dst;
      rest = next;
    }
    if (dst && !to.size && (out & 1) != nibble) continue;
    for (int part = 0; part < to.parts; part++) {
      ulong raw = 0;
      if (action != ZERO && part < from.parts) {
        raw = load(src + src_offset, in + part * from.size, from.size);
        if (action == CAST) raw = cast(raw, from, to, saturate, &bad);
      }
      if (dst) store(dst + dst_offset, out + part * to.size, to.size, raw);
    }
  }
  if (bad && flag) *(global uint*)(flag + flag_offset) = 1;
}
