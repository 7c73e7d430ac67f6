# The steps that check the C++: the engine with its fuzzer, tests/native, and the runtime's core. Sourced by `run`.

# The core runs only inside Python, so the runtime's tests and a soak run on an instrumented build of the package.
core_sanitizers() {
  local site=$work/sanitized nvrtc
  rm -rf "$site"
  "$python" -m pip install -q --no-deps --target "$site" -Ccmake.define.SANITIZE=address,undefined -Cinstall.strip=false \
    "$work"/dist/*.tar.gz
  [[ $(nm -D "$site"/devaddr/_core*.so) == *__asan_report*__ubsan_handle* ]]
  # AddressSanitizer intercepts `dlopen`, so NVRTC does not find its builtins by its own run path.
  nvrtc=$(dirname "$(find "$work/tools" -name 'libnvrtc-builtins.so*' -print -quit)")
  local -x LD_LIBRARY_PATH=$nvrtc${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
  # PYTHONSAFEPATH keeps the checkout off the path, in the tests' subprocesses too.
  local sanitized=(env PYTHONPATH="$site" PYTHONSAFEPATH=1 PYTHONMALLOC=malloc
    ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1
    LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)" "$python")
  local pytest=("${sanitized[@]}" -m pytest --capture=sys) # a report to a captured descriptor would be lost
  [[ $("${sanitized[@]}" -c 'from devaddr import _core; print(_core.__file__)') == "$site"/* ]]
  "${pytest[@]}" --device cpu tests/test_{operators,ordering,ownership,stateful,spill,eviction,process,interrupts,trace}.py
  "${sanitized[@]}" tests/soak --device cpu --seconds 2.5
  # Only a device with queues reaches the events, the sequence numbers and the free lists by stream.
  "$cudasim" "${pytest[@]}" --device cuda:0 tests/test_{operators,ordering,ownership,faults}.py
  "$cudasim" "${sanitized[@]}" tests/soak --device cuda:0 --seconds 2.5
}

# fuzzer NAME CMAKE_OPTION...: build it as $work/fuzz-NAME/fuzz.
fuzzer() {
  local build=$work/fuzz-$1
  shift
  debian cmake make
  cmake -S tests/native -B "$build" "$@" >/dev/null
  cmake --build "$build" --parallel 2 >/dev/null
}

# 2450 plans give each pair of dtypes a turn.
address_sanitizer() {
  fuzzer asan -DSANITIZE=address,undefined
  "$work/fuzz-asan/fuzz" "$@"
}

# Older versions of ThreadSanitizer cannot start where addresses are very random.
thread_sanitizer() {
  local launcher=(setarch --addr-no-randomize)
  "${launcher[@]}" true 2>/dev/null || launcher=()
  fuzzer tsan -DSANITIZE=thread
  "${launcher[@]}" "$work/fuzz-tsan/fuzz" "$@"
}

# Other seeds than the gate's, and the engine as it ships too.
long_fuzz() {
  fuzzer plain
  "$work/fuzz-plain/fuzz" 100000 50000
  "$work/fuzz-plain/fuzz" 100000 500 large
  address_sanitizer 200000 20000
  address_sanitizer 200000 200 large
  thread_sanitizer 300000 100 large
}

aarch64_fuzz() {
  debian g++-aarch64-linux-gnu qemu-user
  fuzzer plain
  fuzzer aarch64 -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
  local here there
  here=$("$work/fuzz-plain/fuzz" 0 4900)
  there=$(qemu-aarch64 -L /usr/aarch64-linux-gnu "$work/fuzz-aarch64/fuzz" 0 4900)
  printf '%s\n' "$(uname -m): $here" "aarch64: $there"
  [[ ${here##*digest} == "${there##*digest}" ]]
}
