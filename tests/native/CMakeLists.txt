# The engine's fuzzer. Configure with -DSANITIZE=address,undefined or -DSANITIZE=thread, or with neither.
cmake_minimum_required(VERSION 3.18)
project(fuzz LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(native ${CMAKE_CURRENT_SOURCE_DIR}/../../devaddr/engine/native)
add_subdirectory(${native} engine)

add_executable(fuzz fuzz.cpp)
target_compile_options(fuzz PRIVATE -O2 -Wall -Wextra -ffp-contract=off)
target_include_directories(fuzz PRIVATE ${native})
target_link_libraries(fuzz PRIVATE engine)

# To compile quickly, only the engine is instrumented, and no level that this processor cannot run.
if(SANITIZE)
  include(CheckCXXSourceRuns)
  check_cxx_source_runs("int main() { return !__builtin_cpu_supports(\"avx512bw\"); }" HAS_AVX512)
  get_directory_property(targets DIRECTORY ${native} BUILDSYSTEM_TARGETS)
  foreach(target ${targets})
    target_compile_options(${target} PRIVATE -O1)
    if(HAS_AVX512 OR NOT target STREQUAL avx512)
      target_compile_options(${target} PRIVATE -g1 -fsanitize=${SANITIZE} -fno-sanitize-recover=all)
    endif()
  endforeach()
  target_link_options(fuzz PRIVATE -fsanitize=${SANITIZE})
endif()
