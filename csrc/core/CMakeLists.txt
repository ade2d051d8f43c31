add_library(tileconv_core STATIC lowering.cpp)
target_include_directories(tileconv_core PUBLIC ${CMAKE_CURRENT_SOURCE_DIR}/..)
target_compile_features(tileconv_core PUBLIC cxx_std_20)
set_target_properties(tileconv_core PROPERTIES POSITION_INDEPENDENT_CODE ON)
