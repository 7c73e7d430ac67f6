// What the fuzzer's checks share: buffers beside guard pages, the codes in them, and a way to fail.
#pragma once

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>

#include "plans.h"

extern "C" {
__attribute__((weak)) void __asan_poison_memory_region(const volatile void*, size_t);
__attribute__((weak)) void __asan_unpoison_memory_region(const volatile void*, size_t);
}

namespace harness {

using namespace plans;
using Byte = unsigned char;

inline std::string current;  // what to say if the process dies

// By bare system calls: ThreadSanitizer's wrappers would wait for a lock that it holds while it reports.
inline void die(int) {
  syscall(SYS_write, STDERR_FILENO, current.data(), current.size());
  syscall(SYS_exit_group, 1);
}

inline void require(bool holds, const std::string& complaint) {
  if (!holds) std::fprintf(stderr, "%s\n", complaint.c_str()), die(0);
}

inline void require_equal(const std::vector<Byte>& expected, const Byte* got, const std::string& name) {
  if (!std::memcmp(got, expected.data(), expected.size())) return;
  const auto [right, wrong] = std::mismatch(expected.begin(), expected.end(), got);
  require(false, "byte " + std::to_string(wrong - got) + " of " + name + " is " + std::to_string(*wrong) + ", not " +
                     std::to_string(*right));
}

// Random bytes that start or end at a guard page. The rest of the page at the other end is watched too.
class Buffer {
 public:
  Buffer(i64 bytes, Random& random) : bytes(bytes), room_((bytes + page_ - 1) / page_ * page_) {
    void* const pages = mmap(nullptr, room_ + 2 * page_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    start_ = static_cast<Byte*>(pages) + page_;
    require(pages != MAP_FAILED && !mprotect(start_, room_, PROT_READ | PROT_WRITE), "no memory for a buffer");
    std::memset(start_, SLACK, room_);
    const bool at_end = !random.one_in(3);
    data = at_end ? start_ + room_ - bytes : start_, slack_ = at_end ? start_ : start_ + bytes;
    for (i64 at = 0; at < bytes; at += 8) {
      const u64 noise = random.bits();
      std::memcpy(data + at, &noise, std::min<i64>(8, bytes - at));
    }
    if (__asan_poison_memory_region) __asan_poison_memory_region(slack_, room_ - bytes);
  }
  Buffer(const Buffer&) = delete;

  ~Buffer() {
    if (__asan_unpoison_memory_region) __asan_unpoison_memory_region(start_, room_);
    require(std::count(slack_, slack_ + room_ - bytes, SLACK) == room_ - bytes, "a byte beside a buffer changed");
    munmap(start_ - page_, room_ + 2 * page_);
  }

  void make_read_only() { mprotect(start_, room_, PROT_READ); }

  const i64 bytes;
  Byte* data;

 private:
  static constexpr Byte SLACK = 0xa5;
  const i64 page_ = sysconf(_SC_PAGESIZE), room_;
  Byte *start_, *slack_;
};

// One real number, or one part of a complex one.
inline u64 load(const Side& side, const Byte* buffer, i64 offset) {
  if (side.element.packed) return buffer[offset / 2] >> offset % 2 * 4 & 15;
  const int size = part_size(side.element);
  u64 code = 0;
  for (int i = 0; i < size; i++)
    code |= u64(buffer[side.origin + offset + i]) << 8 * (side.element.swapped ? size - 1 - i : i);
  return code;
}

inline void store(const Side& side, Byte* buffer, i64 offset, u64 code) {
  if (side.element.packed) {
    buffer[offset / 2] =
        offset % 2 ? (buffer[offset / 2] & 0x0f) | code << 4 : (buffer[offset / 2] & 0xf0) | (code & 15);
    return;
  }
  const int size = part_size(side.element);
  for (int i = 0; i < size; i++)
    buffer[side.origin + offset + i] = code >> 8 * (side.element.swapped ? size - 1 - i : i);
}

inline u64 hash(const Byte* data, i64 bytes, u64 value = 0) {
  for (i64 at = 0; at < bytes; at++) value = value * 0x100000001b3 + data[at];
  return value;
}

}  // namespace harness
