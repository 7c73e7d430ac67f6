#include "caster.h"

#include <algorithm>
#include <cstring>

namespace devaddr {
namespace {

constexpr i64 LOOKAHEAD = 4096;  // bytes
constexpr int LONGEST_REST = 63;

}  // namespace

Cast::Cast(const Kernels& kernels, const Element& src, const Element& dst)
    : parts(src.parts()), in_size(src.size() / parts), out_size(dst.size() / parts), from(src.type), to(dst.type) {
  if (!std::memcmp(&from, &to, sizeof(Type))) return;
  if (parts == 2) from.kind = to.kind = Kind::Float;
  exact = kernels.find_cast(from, to);
  if (kernels.find_quick_casts) quick = kernels.find_quick_casts(from, to);
  for (i64 i = 0; i < 2 * BATCH; i++) in_order[i] = {i * SEGMENT * in_size, i * SEGMENT * out_size};
}

bool Caster::try_quick(const char* in, char* out, const Moves& moves, bool stream) {
  for (Attempts& own : attempts_) {
    if (!own.kernel || (own.rest && own.rest--)) continue;
    const Verdict verdict = own.kernel(in, out, moves, cast_.from, cast_.to, stream);
    if (verdict == Verdict::Right || (verdict == Verdict::Overflowed && !saturate_)) {
      own.next_rest = 0, overflowed_ |= verdict == Verdict::Overflowed;
      return true;
    }
    own.rest = own.next_rest, own.next_rest = std::min(2 * own.next_rest + 1, LONGEST_REST);
  }
  return false;
}

void Caster::scalars(const char* in, char* out, i64 count, bool stream) {
  const i64 in_size = cast_.in_size, out_size = cast_.out_size;
  // A block or two up front let the others start on a line: a store that straddles two lines costs two.
  if (const i64 head = count >= 16 * CAST_BLOCK ? -std::uintptr_t(out) % LINE / out_size : 0)
    blocks(in, out, ceil_div(head, CAST_BLOCK)), in += head * in_size, out += head * out_size, count -= head;
  if (count >= CAST_BLOCK) {
    const i64 last = count - CAST_BLOCK;  // a ragged end is covered by a block that overlaps the others
    blocks(in, out, count / CAST_BLOCK, stream);
    if (count % CAST_BLOCK) blocks(in + last * in_size, out + last * out_size, 1);
    return;
  }
  if (!count) return;
  // The rest of the block repeats the values: any other filler could overflow by itself.
  alignas(LINE) char from[CAST_BLOCK * 8], to[CAST_BLOCK * 16];
  std::memcpy(from, in, count * in_size);
  for (i64 filled = count; filled < CAST_BLOCK; filled *= 2)
    std::memcpy(from + filled * in_size, from, std::min(filled, CAST_BLOCK - filled) * in_size);
  blocks(from, to, 1);
  std::memcpy(out, to, count * out_size);
}

void Caster::blocks(const char* in, char* out, i64 count, bool stream) {
  const auto [first, second] = cast_.exact;
  const i64 batch = cast_.quick.ordinary || second ? Cast::BATCH : count;
  alignas(LINE) char floats[Cast::BATCH * CAST_BLOCK * sizeof(float)];
  for (i64 now; count; count -= now, in += now * CAST_BLOCK * cast_.in_size, out += now * CAST_BLOCK * cast_.out_size) {
    now = std::min(batch, count);
    if (try_quick(in, out, {cast_.in_order, 2 * now, stream ? in + LOOKAHEAD : nullptr, 0}, stream)) continue;
    overflowed_ |= first(in, second ? floats : out, now, cast_.from, cast_.to, saturate_);
    if (second) overflowed_ |= second(floats, out, now, cast_.from, cast_.to, saturate_);
  }
}

}  // namespace devaddr
