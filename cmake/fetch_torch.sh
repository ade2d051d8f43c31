#!/bin/sh
# Usage: fetch_torch.sh FOLDER MINOR... Unpacks the latest torch of each minor release, such as
# 2.12, into FOLDER/MINOR. It is only compiled against, so its dependencies stay out.
set -e
folder=$1
shift
for minor; do
  test -d "$folder/$minor/torch" ||
    pip install --no-deps --no-compile --target "$folder/$minor" "torch==$minor.*"
done
