option(TILECONV_PORTABLE512 "For tests: portable 64-byte vectors, in place of avx512 and portable" OFF)
set(TILECONV_LEAF_FLAGS "" CACHE STRING "For tests: a list of further flags for the leaf kernels")

# Each folder includes only those before it. Those from direct to pool are siblings.
add_library(tileconv_cpu STATIC convolution.cpp)
foreach(folder base runtime kernels tile driver direct depthwise winograd bfloat16 norm pool plan
    frozen)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  target_sources(tileconv_cpu PRIVATE ${sources})
endforeach()
target_link_libraries(tileconv_cpu PUBLIC tileconv_core PRIVATE OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})

# Compiles a folder of leaf kernels into the namespace `name`. Further arguments are compiler flags.
function(add_leaf_kernels folder name vector_bytes vector_registers)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  add_library(tileconv_${name} OBJECT ${sources})
  target_link_libraries(tileconv_${name} PRIVATE tileconv_core)
  string(TOUPPER ${name} upper_name)
  target_compile_definitions(tileconv_${name} PRIVATE
    TILECONV_${upper_name} TILECONV_TARGET=${name}
    TILECONV_VECTOR_BYTES=${vector_bytes} TILECONV_VECTOR_REGISTERS=${vector_registers})
  # Left to the compiler, fusing would differ between register tiles, and with it the bits.
  target_compile_options(tileconv_${name} PRIVATE -ffp-contract=off -Wno-psabi ${ARGN}
    ${TILECONV_LEAF_FLAGS})
  target_sources(tileconv_cpu PRIVATE $<TARGET_OBJECTS:tileconv_${name}>)
endfunction()

function(add_instruction_set)
  add_leaf_kernels(kernels/simd ${ARGN})
endfunction()

# GCC interleaves the vectors of a strip only when asked. Unswitching would double the compile time.
set_source_files_properties(kernels/simd/norm.cpp PROPERTIES COMPILE_OPTIONS
  "$<$<CXX_COMPILER_ID:GNU>:-fschedule-insns;-fsched-pressure;-fno-unswitch-loops>")

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set_source_files_properties(kernels/simd/sparse.cpp PROPERTIES COMPILE_OPTIONS -mbmi)
  if(NOT TILECONV_PORTABLE512)
    set(avx512_flags -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma
      $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)  # GCC 12 warns of its own header.
    add_instruction_set(avx512 64 32 ${avx512_flags})
    include(CheckCXXSourceCompiles)  # binutils knows AMX from 2.36 on.
    check_cxx_source_compiles([[int main() { asm("tilerelease"); }]] TILECONV_ASSEMBLES_AMX)
    if(TILECONV_ASSEMBLES_AMX AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
      add_leaf_kernels(kernels/simd/units units 64 32 ${avx512_flags} -mavx512bf16)
      target_compile_definitions(tileconv_units PRIVATE TILECONV_AVX512)
      set_source_files_properties(kernels/isa.cpp PROPERTIES COMPILE_DEFINITIONS TILECONV_HAS_UNITS)
    endif()
  endif()
  add_instruction_set(avx2 32 16 -mavx2 -mfma -mf16c)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon 16 32)
endif()
if(TILECONV_PORTABLE512)
  add_instruction_set(portable512 64 32)
  target_compile_definitions(tileconv_cpu PRIVATE TILECONV_PORTABLE512)
else()
  add_instruction_set(portable 16 16)
endif()
add_leaf_kernels(kernels/simd/units stand_ins 64 32)
