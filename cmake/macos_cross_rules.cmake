# Zig's linker can't write a bundle, so the Python module is a dylib, which Python also loads.
set(CMAKE_SHARED_MODULE_CREATE_CXX_FLAGS -shared)
