"""The options by which the benchmarks choose their layers and layouts."""

import argparse
import re
from collections.abc import Iterable
from pathlib import Path

from layer_table import LAYOUTS, TABLE, Layer, read_layers

Case = tuple[Layer, str]  # With its layout.


def positive(text: str) -> int:
    """For argparse's `type`, like the next two."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, but is {text}")
    return int(text)


def output_path(text: str) -> Path:
    if not Path(text).parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder to write {text} in")
    return Path(text)


def pattern(text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r}: {error}") from None


def add_selection(
    parser: argparse.ArgumentParser, table: Path | None = TABLE, wanted: str = ""
) -> None:
    add = parser.add_argument
    if table:
        add(
            "--table", type=Path, default=table, help=f"a CSV file with the columns of {TABLE.name}"
        )
    add("--filter", type=pattern, default=wanted, help="a regex, sought in suite/model/layer")
    add("--layout", choices=LAYOUTS, help="only this one")


def selected_cases(
    parser: argparse.ArgumentParser, options: argparse.Namespace, others: Iterable[Layer] = ()
) -> list[Case]:
    """Of the table's layers, if there is one, and the others."""
    try:
        layers = read_layers(options.table) if "table" in options else []
    except (OSError, ValueError) as error:
        parser.error(f"--table: {error}")
    cases = [
        (layer, layout)
        for layer in [*layers, *others]
        for layout in layer.layouts
        if re.search(options.filter, f"{layer.suite}/{layer.name}")
        and options.layout in (None, layout)
    ]
    if not cases:
        in_layout = f" in --layout {options.layout}" if options.layout else ""
        parser.error(f"no layer matches --filter {options.filter!r}{in_layout}")
    return cases
