#!/bin/sh
# Usage: repair_wheel.sh WHEEL FOLDER. Writes the wheel to the folder, on Linux with a manylinux tag.
# torch's libraries stay out, and so does OpenMP: a second copy would start a second thread pool.
if [ "$(uname)" = Darwin ]; then
  mkdir -p "$2" && exec cp "$1" "$2"
fi
exec auditwheel repair --exclude 'libtorch*.so' --exclude 'libc10*.so' --exclude libgomp.so.1 \
  --wheel-dir "$2" "$1"
