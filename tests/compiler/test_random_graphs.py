"""Random programs against eager float64. Set GRAPH_SEEDS, as in 0:500, to draw more of them."""

import os
import random
from collections import Counter

import torch
import torch.nn.functional as F
from compiled_models import assert_equal, forward_operators, maps, ours_in, step, twins
from torch import nn
from torch.utils.checkpoint import checkpoint

SEEDS = range(*map(int, os.environ.get("GRAPH_SEEDS", "0:16").split(":")))
CHANNELS = 8  # A whole vector, so that convolutions take in the work of norms.
SHAPE = 2, CHANNELS, 4, 4

# Statements, with their weights. They read {a} and {b}, and may define {y}: all of one shape.
STATEMENTS = {
    "{y} = self.{conv}({a})": 12,
    "{y} = self.{norm}({a})": 8,
    "{y} = self.{norm}(self.{conv}({a}))": 8,
    "{y} = self.{conv}(self.{act}(self.{norm}({a})))": 8,
    "{y} = self.{norm}({a}); {y} += {b}; {y} = self.{act}({y})": 6,
    "t = self.{conv}({a}); {y} = t + self.{norm}(t)": 2,
    "{y} = self.{act}({a})": 8,
    "self.{act}({a})": 3,
    "{y} = {a} * torch.sigmoid({a})": 2,
    "{y} = {a} + {b}": 5,
    "{y} = ({a} + {b}) / 1.0": 1,
    "{y} = {a} * {b}.tanh()": 1,
    "{y} = {a} * 1.5": 3,
    "{a} += {b}": 3,
    "{a}.mul_(0.5)": 2,
    "{a}[:, :2].mul_(-2)": 1,
    "{a}[0] = {b}[1]": 1,
    "{a}.view_as({a}).add_(1)": 1,
    "{y} = {a} * self.gain + {b}": 2,
    "{y} = {a} + {b}.mean((2, 3), keepdim=True)": 2,
    "{y} = F.adaptive_avg_pool2d({b}, 1).sigmoid().expand_as({a}) * {a}": 2,
    "{y} = self.{conv}({a} * {a}.mean((2, 3), keepdim=True).sigmoid())": 3,
    "{y} = self.narrow(torch.cat([{a}, {b}], 1))": 3,
    "{y} = self.{conv}(self.{act}(self.{norm}({a}))) + {a}": 4,
    "t = self.narrow(torch.cat([{a}, {b}], 1)); {y} = torch.cat([{a}, {b}, t], 1)[:, 1::3]": 2,
    "{y} = torch.cat({a}.chunk(2, 1)[::-1], 1)": 1,
    "{y} = self.unpadded(F.pad({a}, (0, 2, 1, 1)))": 3,
    "{y} = F.max_pool2d({a}, 3, 1, 1)": 2,
    "{y} = F.interpolate(F.avg_pool2d({a}, 2), scale_factor=2)": 2,
    "{y} = self.linear(self.layer_norm({a}.permute(0, 2, 3, 1))).permute(0, 3, 1, 2)": 2,
    "{y} = {a}.transpose(2, 3)": 2,
    "{y} = {a}.flatten(1).view({a}.shape)": 1,
    "{y} = {a}.reshape(2, 2, -1, 4, 4).transpose(1, 2).reshape({a}.shape)": 1,
    "{y} = {a}.contiguous()": 2,
    "{y} = {a}.contiguous(memory_format=torch.channels_last)": 1,
    "{y} = {a}.double()": 1,
    "{y} = {a}.clone()": 1,
    "{y} = {a}.detach() + {b}": 1,
    "{y} = {a} + torch.randn_like({a})": 1,
    "{y} = F.dropout({a}, 0.3)": 2,
    "{y} = F.dropout({a}, 0.0)": 2,
    "{y} = F.dropout2d({a}, 0.3)": 1,
    "{y} = checkpoint(lambda t: F.dropout(self.{conv}(t)), {a}, use_reentrant=False)": 1,
    "with torch.no_grad(): t = self.{norm}(self.{conv}({a}))\n    {y} = t + {b}": 2,
    "with torch.no_grad(): {a}.add_(1)": 1,
    "torch._dynamo.graph_break()": 2,
}
LAYERS = {
    "conv": [
        lambda: nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1),
        lambda: nn.Conv2d(CHANNELS, CHANNELS, 1, bias=False),
        lambda: nn.Conv2d(CHANNELS, CHANNELS, 3, padding="same", groups=CHANNELS),
        lambda: nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1, padding_mode="reflect"),
        lambda: nn.ConvTranspose2d(CHANNELS, CHANNELS, 3, padding=1),
    ],
    "norm": [
        lambda: nn.BatchNorm2d(CHANNELS),
        lambda: nn.BatchNorm2d(CHANNELS, affine=False),
        lambda: nn.BatchNorm2d(CHANNELS).eval(),
        lambda: nn.GroupNorm(2, CHANNELS),
        lambda: nn.InstanceNorm2d(CHANNELS, affine=True, track_running_stats=True),
    ],
    "act": [
        nn.ReLU,
        nn.GELU,
        nn.Sigmoid,
        nn.Tanh,
        lambda: nn.ReLU(inplace=True),
        lambda: nn.ReLU6(inplace=True),
        lambda: nn.SiLU(inplace=True),
        lambda: nn.LeakyReLU(0.2, inplace=True),
        lambda: nn.Hardswish(inplace=True),
    ],
}


def keep_output(layer, inputs, output):
    layer.kept = output


HOOKS = [
    lambda layer: layer.register_forward_hook(lambda layer, inputs, output: output * 0.5),
    lambda layer: layer.register_forward_pre_hook(lambda layer, inputs: inputs[0].flip(3)),
    lambda layer: layer.register_forward_hook(keep_output),
]


class Program(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.source = source
        self.gain = nn.Parameter(torch.randn(CHANNELS, 1, 1))
        self.narrow, self.unpadded = (
            nn.Conv2d(2 * CHANNELS, CHANNELS, 1),
            nn.Conv2d(CHANNELS, CHANNELS, 3),
        )
        self.layer_norm, self.linear = nn.LayerNorm(CHANNELS), nn.Linear(CHANNELS, CHANNELS)
        names = {"torch": torch, "F": F, "checkpoint": checkpoint, "__name__": __name__}
        exec(compile(source, "program.py", "exec"), names)
        self.function = names["function"]

    def forward(self, input):
        outputs = self.function(self, input)
        return outputs, [getattr(layer, "kept", None) for layer in self.hooked]


def draw(rng):
    # Three layers of a kind are few enough for most programs to use one twice.
    layers = {f"{kind}{n}": rng.choice(LAYERS[kind])() for kind in LAYERS for n in range(3)}
    values, lines = ["x"], []
    for statement in rng.choices(list(STATEMENTS), STATEMENTS.values(), k=rng.randint(4, 12)):
        a = values[-1] if rng.random() < 0.75 else rng.choice(values)
        picks = {kind: f"{kind}{rng.randrange(3)}" for kind in LAYERS}
        lines.append(statement.format(y=f"v{len(values)}", a=a, b=rng.choice(values), **picks))
        values += [f"v{len(values)}"] * ("{y}" in statement)
    returned = [values[-1], *rng.sample(values, rng.randrange(2))]
    body = [*lines, f"return {', '.join(returned)}"]
    program = Program("\n    ".join(["def function(self, x):", *body]))
    for name, layer in layers.items():
        program.add_module(name, layer)
        if rng.random() < 0.1:
            rng.choice(HOOKS)(layer)
        if rng.random() < 0.1:
            layer.requires_grad_(False)
    program.hooked = list(layers.values())
    return program


def case(seed):
    """The first program of this seed that eager code accepts: many overwrite a saved tensor."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    while True:
        layouts = rng.choices([torch.contiguous_format, torch.channels_last], [3, 1], k=2)
        stock, compiled = twins(draw(rng).to(memory_format=layouts[0]))
        input = maps(*SHAPE).contiguous(memory_format=layouts[1])
        try:
            return compiled, input, step(stock, input)
        except RuntimeError:
            continue


def run(seed):
    compiled, input, expected = case(seed)
    try:
        assert_equal(step(compiled, input), expected, 1e-7)
    except Exception as error:
        raise AssertionError(f"seed {seed}:\n{compiled.source}\n{compiled}") from error
    return forward_operators(compiled, input)


def test_random_programs():
    operators = sum(map(run, SEEDS), Counter())
    assert not [name for name in operators if name.startswith("aten::") and "conv" in name]
    ours = ours_in(operators)
    for name in "_norm_convolution", "_norm", "_activate", "convolution":
        assert ours[name] >= len(SEEDS) // 4, ours
