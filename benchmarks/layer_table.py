"""Reads a table of layers, and runs one of them through tileconv or stock PyTorch."""

import csv
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

TABLE = Path(__file__).with_name("conv_layers.csv")
LAYOUTS = ("contiguous", "channels_last")
FAMILIES = ("direct", "depthwise", "winograd")
# Relative L2 error against float64.
ERROR_BOUNDS = {
    torch.float32: 1e-5,
    torch.float64: 1e-13,
    torch.bfloat16: 4e-3,
    torch.float16: 5e-4,
}

Sizes = tuple[int, ...]


@dataclass(frozen=True)
class Layer:
    suite: str
    name: str
    batch: int
    c_in: int
    c_out: int
    input: Sizes
    kernel: Sizes
    stride: Sizes
    padding: Sizes
    dilation: Sizes
    groups: int
    transposed: bool

    @property
    def layouts(self) -> tuple[str, ...]:
        return LAYOUTS if len(self.input) > 1 else LAYOUTS[:1]

    @property
    def weight_shape(self) -> Sizes:
        outer, inner = (self.c_in, self.c_out) if self.transposed else (self.c_out, self.c_in)
        return (outer, inner // self.groups, *self.kernel)

    @property
    def output(self) -> Sizes:
        axes = zip(self.input, self.kernel, self.stride, self.padding, self.dilation, strict=True)
        if self.transposed:
            return tuple((n - 1) * s + d * (k - 1) + 1 - 2 * p for n, k, s, p, d in axes)
        return tuple((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes)

    @property
    def flop(self) -> int:
        """Of one pass by the direct method, which is how Winograd can exceed the FMA limit."""
        positions = math.prod(self.input if self.transposed else self.output)
        return 2 * self.batch * positions * math.prod(self.weight_shape)

    def tensors(self, layout: str, dtype: torch.dtype, device: str = "cpu") -> list[Tensor]:
        """The input, weight and bias, which want gradients, and the output's gradient."""

        def random(*shape: int) -> Tensor:
            tensor = torch.randn(shape, device=device).to(dtype)
            if layout == "contiguous" or len(shape) < 4:
                return tensor
            formats = {4: torch.channels_last, 5: torch.channels_last_3d}
            return tensor.to(memory_format=formats[len(shape)])

        leaves = (self.batch, self.c_in, *self.input), self.weight_shape, (self.c_out,)
        upstream = random(self.batch, self.c_out, *self.output)
        return [*(random(*shape).requires_grad_() for shape in leaves), upstream]

    def forward(self, library: ModuleType, leaves: Sequence[Tensor]) -> Tensor:
        name = f"conv{'_transpose' if self.transposed else ''}{len(self.input)}d"
        input, weight, bias, *_ = *leaves, None
        return getattr(library, name)(
            input,
            weight,
            bias,
            self.stride,
            self.padding,
            dilation=self.dilation,
            groups=self.groups,
        )

    def run(self, library: ModuleType, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The output and, unless grad mode is off, all three gradients."""
        *leaves, upstream = tensors
        output = self.forward(library, leaves)
        if not torch.is_grad_enabled():
            return [output]
        return [output.detach(), *torch.autograd.grad(output, leaves, upstream)]

    def largest_error(self, results: Sequence[Tensor], tensors: Sequence[Tensor]) -> float:
        """Against stock PyTorch in contiguous float64, the only form of it that is always right."""
        wide = [t.detach().double().contiguous().requires_grad_(t.requires_grad) for t in tensors]
        exact = self.run(torch.nn.functional, wide)
        errors = [(a - b).norm() / b.norm() for a, b in zip(results, exact, strict=True)]
        return torch.stack(errors).max().item()


def read_layers(path: Path = TABLE) -> list[Layer]:
    def layer(row: dict[str, str]) -> Layer:
        rank = row["input"].count("x") + 1

        def sizes(column: str) -> Sizes:
            values = tuple(map(int, row[column].split("x")))
            return values * rank if len(values) == 1 else values

        return Layer(
            suite=row["suite"],
            name=f"{row['model']}/{row['layer']}",
            transposed=row["transposed"] == "1",
            **{column: int(row[column]) for column in ("batch", "c_in", "c_out", "groups")},
            **{c: sizes(c) for c in ("input", "kernel", "stride", "padding", "dilation")},
        )

    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = csv.DictReader(file, restval="")
        try:
            return [layer(row) for row in rows]
        except KeyError as error:
            raise ValueError(f"{path} has no comma-separated column {error}") from None
        except ValueError as error:
            raise ValueError(f"{path}, line {rows.line_num}: {error}") from None


def write_layers(layers: Sequence[Layer], path: Path) -> None:
    def row(layer: Layer) -> dict[str, object]:
        model, _, name = layer.name.partition("/")
        rest = {
            column: "x".join(map(str, value)) if isinstance(value, tuple) else int(value)
            for column, value in vars(layer).items()
            if not isinstance(value, str)
        }
        return {"suite": layer.suite, "model": model, "layer": name, "count": 1, **rest}

    with path.open("w", newline="") as file:
        table = csv.DictWriter(file, list(row(layers[0])), lineterminator="\n")
        table.writeheader()
        table.writerows(map(row, layers))
