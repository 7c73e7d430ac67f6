# devaddr._core: the host engine, the planner, and the core of the runtime.
cmake_minimum_required(VERSION 3.18)
project(devaddr LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
add_subdirectory(devaddr/engine/native)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

set(sources
    backends/cuda/native/images.cpp
    backends/cuda/native/jobs.cpp
    backends/cuda/native/launches.cpp
    backends/cuda/native/tiles.cpp
    backends/cuda/native/warps.cpp
    engine/native/dlpack.cpp
    engine/native/module.cpp
    layout/native/bindings.cpp
    layout/native/boxes.cpp
    layout/native/indexing.cpp
    runtime/native/bindings.cpp
    runtime/native/deferred.cpp
    runtime/native/forecast.cpp
    runtime/native/operation.cpp
    runtime/native/pool.cpp
    runtime/native/signals.cpp
    runtime/native/steps.cpp
    runtime/native/storage.cpp)
list(TRANSFORM sources PREPEND devaddr/)
if(SANITIZE)
  set(linking NOSTRIP)  # a sanitizer's report needs the symbols
else()
  set(linking LTO)
endif()
nanobind_add_module(_core ${linking} NOMINSIZE STABLE_ABI ${sources})
target_compile_options(_core PRIVATE -Wall -Wextra -fno-plt)
target_link_libraries(_core PRIVATE engine)

# For the gate. The engine has a fuzzer of its own, so only the rest is instrumented.
if(SANITIZE)
  target_compile_options(_core PRIVATE -O1 -g1 -fsanitize=${SANITIZE} -fno-sanitize-recover=all)
  target_link_options(_core PRIVATE -fsanitize=${SANITIZE})
endif()

install(TARGETS _core LIBRARY DESTINATION devaddr)
install(DIRECTORY formats/ DESTINATION devaddr/_formats)
