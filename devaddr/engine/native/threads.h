// The engine's threads. They start on first use, and a forked child starts its own.
#pragma once

#include <cstdint>
#include <functional>

namespace devaddr {

// In bytes, read plus written.
constexpr std::int64_t WORTH_A_THREAD = 512 << 10, SMALLEST_SHARE = 128 << 10;

void set_num_threads(int count);
int num_threads();

// Calls `work` on this thread and on up to `most - 1` others, and returns when all calls have. Since
// the others may be busy or late, `work` must take its tasks from a shared counter until none is left.
void in_parallel(std::int64_t most, const std::function<void()>& work);

}  // namespace devaddr
