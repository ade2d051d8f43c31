"""Saves what users store, with the tileconv that it imports, for test_released.py to load.

Run it once for a release, with that release's build, and never again: the files in the folder of
its version are the record of what later versions must keep opening.
"""

import inspect
import itertools
import json
import pickle
import sys
import zipfile
from pathlib import Path

import torch
from torch import nn

import tileconv

SAMPLERS = {
    "weighted": lambda: tileconv.WeightedSampler(range(9), 12, seed=1),
    "without_replacement": lambda: tileconv.WeightedSampler(range(16), 12, False, seed=2),
    "class_balanced": lambda: tileconv.ClassBalancedSampler(list("aaaaaaabbbcc"), seed=3),
    "repeat_factor": lambda: tileconv.RepeatFactorSampler([0.5, 1.25, 3.25, 7], seed=4),
    "endless": lambda: tileconv.WeightedSampler(range(9), 4, num_replicas=2, rank=1, endless=True),
}


def new_scheduler():
    groups = [{"params": [torch.zeros(1)], "lr": rate} for rate in (1.0, 0.25)]
    return tileconv.MultiplicativeLR(torch.optim.SGD(groups), [0.5, 0.9])


def next_rates(scheduler):
    scheduler.optimizer.step()
    scheduler.step()
    return [group["lr"] for group in scheduler.optimizer.param_groups]


def next_two_passes(sampler):
    return [list(itertools.islice(sampler, 12)) for _ in range(2)]


def signatures():
    """The parameters of each public function, class and method, by its name in tileconv."""
    public = {name: getattr(tileconv, name) for name in tileconv.__all__}
    public |= {f"nn.{name}": getattr(tileconv.nn, name) for name in tileconv.nn.__all__}
    for name, cls in list(public.items()):
        for method, function in inspect.getmembers(cls) if inspect.isclass(cls) else []:
            ours = inspect.isfunction(function) and function.__module__.startswith("tileconv")
            if ours and not method.startswith("_"):
                public[f"{name}.{method}"] = function
    return {
        name: [
            [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
            for p in inspect.signature(function).parameters.values()
        ]
        for name, function in public.items()
        if callable(function)
    }


def save_interface(folder):
    operators = torch.ops.tileconv.convolution, torch.ops.tileconv.convolution_backward
    lines = [f" {json.dumps(name)}: {json.dumps(value)}" for name, value in signatures().items()]
    (folder / "signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    (folder / "schemas.txt").write_text("".join(f"{op.default._schema}\n" for op in operators))


def save_samplers(folder):
    records = {}
    for name, make in SAMPLERS.items():
        sampler = make()
        list(itertools.islice(sampler, 13))
        list(itertools.islice(sampler, 5))
        state, resumed, pickled = sampler.state_dict(), make(), pickle.dumps(sampler)
        resumed.load_state_dict(state)
        records[name] = {
            "state": state,
            "after_state": next_two_passes(resumed),
            "pickle": pickled,
            "after_pickle": next_two_passes(sampler),
        }
    (folder / "samplers.pkl").write_bytes(pickle.dumps(records))


def save_scheduler(folder):
    scheduler = new_scheduler()
    for _ in range(3):
        next_rates(scheduler)
    record = {"state": scheduler.state_dict(), "pickle": pickle.dumps(scheduler)}
    torch.save(record | {"next_rates": next_rates(scheduler)}, folder / "scheduler.pt")


def without_debug_records(path):
    """Those of TorchScript hold the paths of the source files."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            if not name.endswith(".debug_pkl"):
                archive.writestr(name, content, zipfile.ZIP_DEFLATED)


def save_script(module, path):
    module.save(path)
    without_debug_records(path)


def save_export(model, input, path):
    program = torch.export.export(model, (input,))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, path)


def save_models(folder):
    torch.manual_seed(0)
    layers = [
        nn.Conv2d(2, 4, 3, padding=1, groups=2),
        nn.Tanh(),
        tileconv.nn.Conv2d(4, 2, 3, stride=2, padding="same", padding_mode="reflect"),
        tileconv.nn.Conv2d(2, 2, 2, padding="same", bias=False),
        nn.ConvTranspose2d(2, 1, 3, stride=2, output_padding=1),
    ]
    model = tileconv.convert(nn.Sequential(*layers), "direct")
    input = torch.randn(2, 2, 6, 5, requires_grad=True)
    output = model(input)
    gradients = torch.autograd.grad(output.square().sum(), [input, *model.parameters()])
    torch.save([input.detach(), output.detach(), *gradients], folder / "step.pt")

    torch.save(model, folder / "pickled.pt")
    torch.save(tileconv.convert(nn.LazyConv2d(2, 3)), folder / "pickled_subclass.pt")
    torch.save(torch.fx.symbolic_trace(model), folder / "fx.pt")
    captures = {"scripted": torch.jit.script(model), "traced": torch.jit.trace(model, input)}
    for name, captured in captures.items():
        save_script(captured, folder / f"{name}.pt")
    save_export(model, input.detach(), folder / "exported.pt2")


class EveryOperator(nn.Module):
    """Its frozen graph calls each operator that one can hold."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2, 1),
            nn.Conv2d(4, 16, 1), nn.SiLU(), nn.Conv2d(16, 16, 3, 2, 1, groups=16), nn.ReLU6(),
            nn.ConvTranspose2d(16, 4, 2, 2), nn.GroupNorm(2, 4), nn.AvgPool2d(2, 1),
        )  # fmt: skip
        self.head = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 3), nn.GELU())

    def forward(self, input):
        maps = self.body(input)
        features = (maps * nn.functional.adaptive_avg_pool2d(maps, 1).sigmoid()).mean((2, 3))
        return self.head(features), nn.functional.linear(features, features)


def save_frozen(folder):
    torch.manual_seed(0)
    model, input = EveryOperator(), torch.randn(2, 2, 6, 5)
    with torch.no_grad():
        model(input)  # Moves the running statistics.
        torch.save([input, model.eval()(input), model.body(input)], folder / "inference.pt")
    frozen = tileconv.freeze(model, input)
    traced = torch.jit.trace(frozen, input)
    save_script(traced, folder / "frozen_traced.pt")
    save_export(frozen, input, folder / "frozen_exported.pt2")
    torch.save(tileconv.freeze(model.body), folder / "frozen_pickled.pt")
    torch.save(tileconv.compile(model.body), folder / "compiled_pickled.pt")
    schemas = {node.schema() for node in traced.graph.nodes() if "tileconv::" in node.kind()}
    (folder / "frozen_schemas.txt").write_text("".join(f"{line}\n" for line in sorted(schemas)))


def check_for_paths(folder):
    roots = sys.prefix, Path(tileconv.__file__).parents[1], Path(__file__).resolve().parent
    for path in folder.iterdir():
        content = path.read_bytes()
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                content += b"".join(map(archive.read, archive.namelist()))
        if found := [root for root in roots if str(root).encode() in content]:
            sys.exit(f"{path.name} holds the path {found[0]}")


def main():
    folder = Path(__file__).with_name(tileconv.__version__)
    folder.mkdir(exist_ok=True)
    parts = {
        "signatures.json": save_interface,
        "samplers.pkl": save_samplers,
        "scheduler.pt": save_scheduler,
        "step.pt": save_models,
        "inference.pt": save_frozen,
    }
    for file, save in parts.items():
        if not (folder / file).exists():  # A new format is saved as soon as it is fixed.
            save(folder)
    check_for_paths(folder)


if __name__ == "__main__":
    main()
