# The steps that check the C++: the engine with its fuzzer, tests/native, and the runtime's core. Sourced by `run`.

# The core runs only inside Python, so the runtime's tests and a soak run on an instrumented build of the package.
core_sanitizers() {
  local site=$work/sanitized
  rm -rf "$site"
  "$python" -m pip install -q --no-deps --target "$site" -Ccmake.define.SANITIZE=address,undefined "$work"/dist/*.tar.gz
  local sanitized=(env PYTHONPATH="$site" PYTHONMALLOC=malloc ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1
    LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)" "$python" -P)
  [[ $("${sanitized[@]}" -c 'import devaddr; print(devaddr.__file__)') == "$site"/* ]]
  "${sanitized[@]}" -m pytest --device cpu tests/test_{operators,ordering,ownership,stateful,spill}.py
  "$cudasim" "${sanitized[@]}" -m pytest --device cuda:0 tests/test_operators.py
  "${sanitized[@]}" tests/soak --device cpu --seconds 2.5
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
