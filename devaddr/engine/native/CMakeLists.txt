cmake_minimum_required(VERSION 3.18)
project(engine LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
add_compile_options(-O3 -Wall -Wextra -fno-trapping-math -ffp-contract=off)

find_package(Threads REQUIRED)
add_library(engine STATIC caster.cpp levels.cpp line.cpp tile.cpp tiling.cpp pass.cpp program.cpp scaled_program.cpp
                          strip.cpp threads.cpp)
target_link_libraries(engine PUBLIC Threads::Threads)

# kernels.cpp is compiled once for each instruction set; levels.cpp picks one at run time.
function(add_level name)
  add_library(${name} OBJECT kernels.cpp)
  target_compile_definitions(${name} PRIVATE LEVEL=${name})
  target_compile_options(${name} PRIVATE -fno-builtin ${ARGN})  # no loop may turn into a call of memcpy
  target_sources(engine PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

add_level(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(engine PRIVATE quick_casts.cpp)
  set_source_files_properties(quick_casts.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mf16c")
  add_level(avx2 -mavx2 -mf16c)
  add_level(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mf16c -mprefer-vector-width=512)
endif()
