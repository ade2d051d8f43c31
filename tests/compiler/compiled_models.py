"""Compares a compiled model with its eager twin, and shows which operators really ran."""

import copy
from collections import Counter
from contextlib import contextmanager

import torch
from torch import nn

import tileconv


class Net(nn.Module):
    """A model whose forward is `function(self, *inputs)`, with the given layers."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *inputs):
        return self.function(self, *inputs)


class Residual(nn.Sequential):
    def forward(self, input):
        output = super().forward(input)
        output += input
        return output.relu_()


def conv(inputs=4, outputs=4, kernel=3, **settings):
    return nn.Conv2d(inputs, outputs, kernel, **{"padding": kernel // 2, **settings})


def block(norm=None):
    return nn.Sequential(conv(), norm or nn.BatchNorm2d(4), nn.ReLU(inplace=True), conv())


def layers():
    return {"a": conv(), "b": conv(), "norm": nn.BatchNorm2d(4)}


def iadd(y, x):
    y += x
    return y


def classifier():
    return nn.Sequential(
        *block(),
        Residual(conv(), nn.BatchNorm2d(4)),
        nn.MaxPool2d(2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(4, 3),
    )


def images(batch=1, height=20, width=20):
    return torch.randn(batch, 3, height, width)


def maps(*sizes, dtype=torch.float64):
    return torch.randn(sizes or (2, 4, 6, 5), dtype=dtype)


def randomized(model):
    """Scales that start at one, and shifts at zero, would hide a mix-up of the two."""
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point() and tensor.dim() == 1:
                tensor.uniform_(0.5 if name.endswith("running_var") else -1, 1.5)
    return model


def twins(model, dtype=torch.float64):
    """The model, and a compiled copy."""
    stock = randomized(model.to(dtype))
    return stock, tileconv.compile(copy.deepcopy(stock))


def tensors_in(value):
    return [leaf for leaf in torch.utils._pytree.tree_leaves(value) if torch.is_tensor(leaf)]


def loss_of(outputs):
    generator = torch.Generator().manual_seed(1)
    return sum((o * torch.randn(o.shape, generator=generator)).sum() for o in outputs)


def step(model, *inputs):
    """Everything that a forward and a backward pass leave behind. It draws the same masks."""
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    given = [leaf.clone() for leaf in leaves]
    model.zero_grad()
    torch.default_generator.manual_seed(2)
    outputs = tensors_in(model(*given))
    if (loss := loss_of(outputs)).requires_grad:
        loss.backward()
    return {
        "outputs": outputs,
        "strides": [
            [s for s, n in zip(o.stride(), o.shape, strict=True) if n > 1] for o in outputs
        ],
        "inputs": given,
        "gradients": [tensor.grad for tensor in (*leaves, *model.parameters())],
        "buffers": [buffer.clone() for buffer in model.buffers()],
    }


def assert_equal(ours, stock, tolerance=1e-9):
    torch.testing.assert_close(ours, stock, rtol=tolerance, atol=tolerance, equal_nan=True)


@contextmanager
def operators_run():
    """Counts the outermost operators that run on real tensors: warm the model up first."""
    counts = Counter()
    with torch.autograd.profiler.profile() as profile:
        yield counts

    def is_operator(event):
        return event.name.startswith(("aten::", "tileconv::"))

    for event in filter(is_operator, profile.function_events):
        parent = event.cpu_parent
        while parent and not is_operator(parent):
            parent = parent.cpu_parent
        counts[event.name] += parent is None


def forward_operators(model, *inputs):
    with operators_run() as counts:
        model(
            *(input.detach().requires_grad_(input.is_floating_point()).clone() for input in inputs)
        )
    return +counts


def ours_in(counts):
    """A linked operator counts as its plain form."""
    names = (name for name in counts.elements() if "tileconv::" in name)
    plain = (name.removeprefix("tileconv::").removeprefix("_linked") for name in names)
    return dict(Counter("convolution" if name == "_convolution" else name for name in plain))


def assert_same_step(stock, compiled, *inputs, tolerance=1e-9):
    """Returns the operators of ours that a forward pass runs, with their counts."""
    assert_equal(step(compiled, *inputs), step(stock, *inputs), tolerance)
    forward_operators(stock, *inputs)  # Keeps the twins' buffers in step.
    return ours_in(forward_operators(compiled, *inputs))


def check(model, *inputs):
    return assert_same_step(*twins(model), *(inputs or [maps()]))
