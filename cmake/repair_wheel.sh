#!/bin/sh
# Usage: repair_wheel.sh WHEEL FOLDER. Writes the wheel to the folder with a manylinux tag.
# torch's libraries stay out, and so does OpenMP: a second copy would start a second thread pool.
exec auditwheel repair --exclude 'libtorch*.so' --exclude 'libc10*.so' --exclude libgomp.so.1 \
  --wheel-dir "$2" "$1"
