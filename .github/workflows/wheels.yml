name: wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
        torch: ["2.11", "2.12", "2.13", "2.14"]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install cibuildwheel==4.3.5
      - run: cibuildwheel --output-dir dist
        env:
          TORCH_MINOR: ${{ matrix.torch }}
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.runner }}-torch${{ matrix.torch }}
          path: dist/*.whl
