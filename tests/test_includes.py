"""The includes of csrc point one way, as the diagram in docs/architecture.md has them."""

import re
from pathlib import Path

import pytest

CSRC = Path(__file__).parents[1] / "csrc"
# A folder may include itself and those in earlier rows. Those in one row are siblings.
ROWS = [
    ["core"],
    ["cpu/base"],
    ["cpu/runtime"],
    ["cpu/kernels", "cpu/kernels/simd", "cpu/kernels/simd/units"],
    ["cpu/tile"],
    ["cpu/driver"],
    ["cpu/direct", "cpu/depthwise", "cpu/winograd", "cpu/bfloat16", "cpu/norm", "cpu/pool"],
    ["cpu/plan"],
    ["cpu", "cpu/frozen"],
    ["aten"],
    ["aten/fused"],
    ["bindings"],
]
MAY_INCLUDE = {
    folder: {folder, *(earlier for row in ROWS[:number] for earlier in row)}
    for number, row in enumerate(ROWS)
    for folder in row
}
# Compiled for each instruction set, so it reaches the others through the table in kernels.h alone.
for allowed in MAY_INCLUDE.values():
    allowed -= {"cpu/kernels/simd", "cpu/kernels/simd/units"}
MAY_INCLUDE["cpu/kernels/simd"] |= {"cpu/kernels", "cpu/kernels/simd"}
MAY_INCLUDE["cpu/kernels/simd/units"] |= {
    "cpu/kernels/simd/units",
    *MAY_INCLUDE["cpu/kernels/simd"],
}
MAY_INCLUDE |= {"cuda": {"core", "cuda"}, "sampler": {"core", "sampler"}}
MAY_INCLUDE["aten"].add("cuda")
MAY_INCLUDE["bindings"].add("sampler")
SOURCES = [path for path in CSRC.rglob("*") if path.suffix in (".h", ".cpp", ".cu")]


@pytest.mark.parametrize("folder", sorted({str(path.parent.relative_to(CSRC)) for path in SOURCES}))
def test_a_folder_includes_only_those_below_it(folder):
    wrong = [
        f"{path.name} includes {header}"
        for path in SOURCES
        if path.parent == CSRC / folder
        for header in re.findall(r'^#include "(.+)"', path.read_text(), re.MULTILINE)
        if str(Path(header).parent) not in MAY_INCLUDE[folder]
    ]
    assert not wrong
