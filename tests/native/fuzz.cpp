// Runs the engine on random plans, at every level, beside guard pages, and checks each byte against the oracle.
//
//   fuzz FIRST_SEED COUNT [large]
//
// A seed means one copy and one scaled plan, the same on every machine, so the digest that it prints must be the same
// too. With `large`, every plan is big enough for several threads.
#include <cfenv>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <thread>

#include "harness.h"
#include "scaled_check.h"
#include "threads.h"

extern "C" {
__attribute__((weak)) void __sanitizer_set_death_callback(void (*)());
const char* __ubsan_default_options() { return "abort_on_error=1:print_stacktrace=1"; }
const char* __tsan_default_options() { return "halt_on_error=1"; }
}

namespace {

using namespace harness;

// Calls `visit(src, dst, is_padding)` with the offsets of each element.
template <class F> void walk(const Box& box, size_t rank, i64 src, i64 dst, const F& visit) {
  if (!rank) return visit(src, dst, false);
  const Dim& dim = box.dims[rank - 1];
  if (rank > 1)
    for (i64 i = 0; i < dim.size; i++) walk(box, rank - 1, src + i * dim.src, dst + i * dim.dst, visit);
  else
    for (i64 i = 0; i < dim.size + box.pad; i++) visit(src + i * dim.src, dst + i * dim.dst, i >= dim.size);
}

template <class F> void walk(const std::vector<Box>& boxes, const F& visit) {
  for (const Box& box : boxes) walk(box, box.dims.size(), box.src, box.dst, visit);
}

// Any bits at all; or a value of the target, or one halfway between two, or a neighbour of these.
u64 random_value(Random& random, const Type& from, const Type& to) {
  using namespace oracle;
  u64 code = random.bits();
  if (random.one_in(4)) return random.one_in(2) ? code : code >> random.below(64);
  const u64 largest = is_float(to) ? largest_code(to) : top_code(to);
  if (random.one_in(4)) code = (code & ~top_code(to)) | (random.one_in(3) ? 0 : largest);
  Number number = decode(to, code);
  if (number.magnitude >> 63 == 0 && random.one_in(2)) number.magnitude = 2 * number.magnitude + 1, number.exponent--;
  code = is_float(from) ? to_float(from, number, false).code : to_int(from, number, true).code;
  return code + random.between(-1, 1);
}

// Mostly values that fit, so that the fast paths run, and so that one overflow must be noticed among many values,
// and the noise between the elements must not be.
void fill_source(Random& random, const Plan& plan, Byte* buffer) {
  const Type &from = plan.src.element.type, &to = plan.dst.element.type;
  const bool wild = random.one_in(3);
  std::vector<u64> values;
  for (int misses = 0; values.size() < 1024;) {
    const u64 code = random_value(random, from, to) & oracle::ones(8 * part_size(plan.src.element));
    const bool fits =
        oracle::decode(from, code).is == oracle::Number::Finite && !oracle::cast(from, to, code, false).overflowed;
    if (wild || fits || ++misses > 1 << 14) values.push_back(code);  // some pairs have nothing in common
  }
  i64 seen = 0, chosen = 0;
  walk(plan.copies, [&](i64 src, i64, bool is_padding) {
    for (int part = 0; part < parts(plan.src.element) && !is_padding; part++) {
      const i64 at = src + part * part_size(plan.src.element);
      store(plan.src, buffer, at, random.pick(values));
      if (random.one_in(++seen)) chosen = at;
    }
  });
  if (seen && random.one_in(2)) store(plan.src, buffer, chosen, random_value(random, from, to));
}

struct Expected {
  std::vector<Byte> bytes;
  std::vector<i64> nans;  // the offsets of results whose payload is free
  bool overflowed = false;
};

Expected expect(const Plan& plan, const Byte* source, const std::vector<Byte>& before, bool saturate) {
  const Element &from = plan.src.element, &to = plan.dst.element;
  Expected expected{before, {}};
  const auto write = [&](i64 src, i64 dst, bool is_zero) {
    for (int part = 0; part < parts(to); part++) {
      const i64 at = dst + part * part_size(to);
      const bool reads = !is_zero && part < parts(from);
      u64 code = reads ? load(plan.src, source, src + part * part_size(from)) : 0;
      if (reads && plan.casts) {
        const oracle::Result result = oracle::cast(from.type, to.type, code, saturate);
        code = result.code, expected.overflowed |= result.overflowed;
        if (oracle::decode(to.type, code).is == oracle::Number::NaN) expected.nans.push_back(at);
      }
      store(plan.dst, expected.bytes.data(), at, code);
    }
  };
  walk(plan.zeros, [&](i64, i64 dst, bool) { write(0, dst, true); });
  walk(plan.copies, write);
  return expected;
}

void compare(const Plan& plan, const Expected& expected, Byte* got) {
  const Type& type = plan.dst.element.type;
  for (i64 at : expected.nans)
    if (oracle::decode(type, load(plan.dst, got, at)).is == oracle::Number::NaN)
      store(plan.dst, got, at, oracle::nan_code(type));
  require_equal(expected.bytes, got, "the destination");
}

// Every second seed takes the next pair of types, so that all pairs have their turn.
Plan choose_plan(Random& random, u64 seed, bool large) {
  const i64 types = TYPES.size();
  int from = seed / 2 % types, to = seed / 2 / types % types;
  if (seed % 2 || large) {
    const i64 among = random.one_in(3) ? types : COMMON_TYPES;
    from = random.below(among), to = random.one_in(3) ? from : random.below(among);
  }
  if (TYPES[from].kind == Kind::Complex && TYPES[to].kind != Kind::Complex) to = from;
  const i64 pair_bytes = step({TYPES[from], false, false}) + step({TYPES[to], false, false});
  const i64 elements = large || random.one_in(100) ? random.of_bits(21, random.one_in(4) ? 25 : 22) / pair_bytes
                       : random.one_in(8)          ? random.of_bits(13, 17)
                                                   : random.of_bits(1, 13);
  for (;;)
    if (Plan plan = random_plan(random, from, to, elements); plan.src.bytes + plan.dst.bytes < 64 << 20) return plan;
}

// Returns a hash of what the engine wrote.
u64 check(u64 seed, bool large) {
  Random random{Random{seed}.bits()};
  const Plan plan = choose_plan(random, seed, large);
  const bool saturate = random.one_in(2), twice = random.one_in(large ? 3 : 20);
  const int threads = random.between(large ? 2 : 1, 5);
  const int rounding = random.pick<int>({FE_TONEAREST, FE_UPWARD, FE_TOWARDZERO});  // which the engine must ignore

  Buffer source(plan.src.bytes, random), target(plan.dst.bytes, random);
  if (plan.casts) fill_source(random, plan, source.data);
  source.make_read_only();
  const std::vector<Byte> before(target.data, target.data + target.bytes);
  const Expected expected = expect(plan, source.data, before, saturate);
  const char* const src = plan.copies.empty() ? nullptr : reinterpret_cast<char*>(source.data + plan.src.origin);

  set_num_threads(threads);
  alarm(300);  // a hang is a failure too
  for (auto level = levels(); *level; level++) {
    current = "FAILED: seed " + std::to_string(seed) + (large ? " (large)" : "") + " at level " + (*level)->name +
              " with " + std::to_string(threads) + " threads" + (saturate ? ", saturating\n" : "\n") + describe(plan);
    const i64 caches[]{CACHE, 0, 32 << 10};  // a small one sends small plans down the paths of large ones
    const Program program(**level, plan.src.element, plan.dst.element, plan.copies, plan.zeros, plan.layered,
                          caches[seed % 3]);
    const auto run_into = [&](Byte* out) {
      std::fesetround(rounding);
      const bool overflowed =
          program.run(src, out ? reinterpret_cast<char*>(out + plan.dst.origin) : nullptr, saturate);
      require(std::fegetround() == rounding, "the caller's rounding mode changed");
      std::fesetround(FE_TONEAREST);
      require(overflowed == expected.overflowed, overflowed ? "an overflow was made up" : "an overflow was missed");
      if (out) compare(plan, expected, out);
    };
    std::copy(before.begin(), before.end(), target.data);
    std::thread other;
    if (twice) other = std::thread([&] { run_into(std::vector(before).data()); });
    run_into(target.data);
    if (plan.casts) run_into(nullptr);
    if (twice) other.join();
  }
  return hash(target.data, target.bytes);
}

}  // namespace

int main(int argc, char** argv) {
  const bool large = argc == 4 && !std::strcmp(argv[3], "large");
  require(argc == 3 + large && std::atoll(argv[2]) > 0, "usage: fuzz FIRST_SEED COUNT [large]");
  for (int fatal : {SIGALRM, SIGABRT, SIGSEGV, SIGBUS, SIGFPE, SIGILL}) {
    struct sigaction now;
    sigaction(fatal, nullptr, &now);
    if (now.sa_handler == SIG_DFL) std::signal(fatal, die);  // a sanitizer's handler says more
  }
  if (__sanitizer_set_death_callback) __sanitizer_set_death_callback([] { die(0); });
  const u64 first = std::atoll(argv[1]), count = std::atoll(argv[2]);
  u64 digest = 0;
  for (u64 seed = first; seed < first + count; seed++) {
    digest = Random{digest ^ check(seed, large)}.bits();
    digest = Random{digest ^ scaled_check::check(seed, large)}.bits();
  }
  std::printf("%s plans passed at levels:", argv[2]);
  for (auto level = levels(); *level; level++) std::printf(" %s", (*level)->name);
  std::printf("\ndigest %016llx\n", static_cast<unsigned long long>(digest));
}
