# Defines OpenMP::OpenMP_CXX, on the runtime that torch uses: GNU's on Linux, and its own copy of
# LLVM's on macOS. A second runtime would bring a second pool of threads, which fights the first.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" OR (APPLE AND NOT TILECONV_TORCH))
  find_package(OpenMP REQUIRED COMPONENTS CXX)
  return()
endif()

add_library(clang_openmp INTERFACE)
add_library(OpenMP::OpenMP_CXX ALIAS clang_openmp)
# Past the driver, which would link its own runtime, or in Apple's case refuse.
target_compile_options(clang_openmp INTERFACE "SHELL:-Xclang -fopenmp")
target_include_directories(clang_openmp INTERFACE ${CMAKE_CURRENT_LIST_DIR}/openmp)

if(APPLE)
  # A linker records a library by the name that it gives itself, and this one's is a path on the
  # machine that built torch. So we link a renamed copy, and torch's own is found at run time.
  set(renamed ${CMAKE_CURRENT_BINARY_DIR}/libomp_by_rpath.dylib)  # -lomp would find the original.
  if(NOT EXISTS ${TORCH_DIR}/lib/libomp.dylib)
    message(FATAL_ERROR "The torch in ${TORCH_DIR} has no libomp of its own. Use the one from pip.")
  endif()
  file(COPY_FILE ${TORCH_DIR}/lib/libomp.dylib ${renamed})
  execute_process(COMMAND ${CMAKE_INSTALL_NAME_TOOL} -id @rpath/libomp.dylib ${renamed}
                  COMMAND_ERROR_IS_FATAL ANY)
  # As a flag, since CMake would put the folder of a library on the run-time path.
  target_link_libraries(clang_openmp INTERFACE -L${CMAKE_CURRENT_BINARY_DIR} -lomp_by_rpath)
else()
  add_library(clang_on_gomp STATIC ${CMAKE_CURRENT_LIST_DIR}/openmp/clang_on_gomp.cpp)
  target_link_libraries(clang_openmp INTERFACE clang_on_gomp)
  target_link_libraries(clang_on_gomp PRIVATE gomp)
endif()
