"""A private name of torch that has moved costs one feature, with a message, and no more."""

import ast
import logging
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import tileconv
from launching import PYTHON, output_of
from tileconv import _torch_internals as internals
from tileconv._compiler import registration
from tileconv._convolution import recomputation

PACKAGE = Path(tileconv.__file__).parent
FEATURES = {
    title: value for title, value in vars(internals).items() if isinstance(value, internals.Feature)
}
NAMES = [
    (title, name) for title, f in FEATURES.items() for name in (*f.members, *f.objects.values())
]
MEMBERS = {re.split("[.:]", name)[-1] for feature in FEATURES.values() for name in feature.members}


def is_private(word):
    return word.startswith("_") and not word.endswith("__")


def names_defined(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            yield getattr(node, "attr", None) or getattr(node, "id", "")


def strays(source, ours):
    """The private names of torch in `source`. An attribute counts unless it is among `ours`."""
    for node in ast.walk(ast.parse(source)):
        paths = []
        if isinstance(node, ast.Import | ast.ImportFrom):
            home = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            paths = [home + alias.name for alias in node.names]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            paths = [node.value.replace(":", ".")] if " " not in node.value else []
        elif isinstance(node, ast.Attribute) and is_private(node.attr):
            paths = [ast.unparse(node)]
            if node.attr not in ours:
                yield node.attr
        for path in paths:
            if path.startswith("torch.") and not path.startswith("torch.ops.tileconv."):
                yield from filter(is_private, path.split("."))


def test_no_private_name_is_outside_the_list():
    sources = {path: path.read_text() for path in PACKAGE.rglob("*.py")}
    del sources[Path(internals.__file__)]
    operators = [name.partition("::") for name in torch._C._dispatch_get_all_op_names()]
    ours = {
        *MEMBERS,
        *(name for source in sources.values() for name in names_defined(ast.parse(source))),
        *(name for space, _, name in operators if space == "tileconv"),
        *("_asdict", "_fields", "_replace"),  # Of named tuples.
    }
    found = {path.name: set(strays(source, ours)) for path, source in sources.items()}
    assert {name: words for name, words in found.items() if words} == {}


@pytest.mark.parametrize(
    "source",
    [
        "import torch._hidden",
        "from torch._hidden import shown",
        "from torch.shown import _hidden",
        "torch._C.shown()",
        "tensor._hidden",
        "find('torch.shown:_hidden')",
    ],
)
def test_each_kind_of_stray_is_found(source):
    assert list(strays(source, ours={"_C"}))


@pytest.mark.parametrize(
    "cls",
    [*(getattr(tileconv.nn, name) for name in tileconv.nn.__all__), tileconv.MultiplicativeLR],
)
def test_private_methods_that_we_override_are_listed(cls):
    def private_members(package):
        bases = [base for base in cls.__mro__ if base.__module__.startswith(package)]
        return {name for base in bases for name in vars(base) if is_private(name)}

    assert private_members("tileconv") & private_members("torch") <= MEMBERS


@pytest.mark.parametrize("title", FEATURES)
def test_this_torch_has_every_name(title):
    assert FEATURES[title].complaint is None


@pytest.mark.parametrize(
    "name",
    ["torch._moved:name", "torch._C:_moved", "torch.nn:Module._moved", "torch.nn:Moved._buffers"],
)
def test_each_kind_of_missing_name_is_noticed(name):
    assert f"lacks {name}." in internals.Feature("it", name).complaint


@pytest.fixture
def remove(monkeypatch):
    """Renames an entry of the list. Deleting it from torch would break torch's own uses of it."""

    def rename(title, name):
        feature, moved = FEATURES[title], f"{name}_moved"
        members = [moved if member == name else member for member in feature.members]
        objects = {key: moved if value == name else value for key, value in feature.objects.items()}
        for found in "complaint", *objects:
            monkeypatch.delitem(vars(feature), found, raising=False)
        monkeypatch.setattr(feature, "members", members)
        monkeypatch.setattr(feature, "objects", objects)
        # The next look-ups cache their results, which must not outlast the test.
        monkeypatch.setitem(vars(feature), "complaint", None)
        del feature.complaint
        return moved

    return rename


def convolve(input):
    return tileconv.conv1d(input, torch.ones(1, 1, 2))


def count_flops():
    with FlopCounterMode(display=False):
        convolve(torch.ones(1, 1, 4))


def schedule():
    optimizer = torch.optim.SGD([torch.ones(1)])
    tileconv.MultiplicativeLR(optimizer, 0.5)


def enable():
    with tileconv.enable():
        nn.Conv1d(1, 1, 2)(torch.ones(1, 1, 4))


CALLS = {
    "MODULES": lambda: tileconv.convert(nn.Conv1d(1, 1, 2))(torch.ones(1, 1, 4)),
    "ENABLE": enable,
    "SCHEDULER": schedule,
    "FORWARD_MODE": lambda: torch.func.jvp(convolve, *[(torch.ones(1, 1, 4),)] * 2),
    "FLOPS": count_flops,
}
# These take too long to try beside every name.
SLOW_CALLS = {
    "COMPILE": lambda: tileconv.compile(nn.ReLU())(torch.ones(1)),
    "FREEZE": lambda: tileconv.freeze(nn.ReLU(), torch.ones(1)),
    "COMPARE": lambda: tileconv.compare(nn.Conv1d(1, 1, 2), torch.ones(1, 1, 4)),
    "TREES": lambda: tileconv.compare(nn.Conv1d(1, 1, 2), torch.ones(1, 1, 4)),
}
UNASKED = {
    "BACKEND": registration._register,
    "PARTITIONER": recomputation._extend_costly_operators.__wrapped__,
}
AT_IMPORT = ["PER_SAMPLE", "TRACING", "TRANSFORMS"]


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize(("title", "name"), [pair for pair in NAMES if pair[0] not in AT_IMPORT])
def test_a_missing_name_costs_its_feature_alone(remove, logged, title, name):
    message = (
        f"{FEATURES[title].title}, since torch {torch.__version__} lacks {remove(title, name)}"
    )
    if title in UNASKED:
        UNASKED[title]()
        assert message in logged[0]
    else:
        with pytest.raises(RuntimeError, match=re.escape(message)):
            (CALLS | SLOW_CALLS)[title]()
    for other in CALLS.keys() - {title}:
        CALLS[other]()


def test_compare_does_without_compile(remove, logged):
    moved = remove("COMPILE", "torch._dynamo:config")
    result = SLOW_CALLS["COMPARE"]()
    assert result.step.our_seconds > 0 and result.compiled_step is None
    assert moved in logged[0]


@pytest.fixture
def logged(monkeypatch):
    messages = []
    monkeypatch.setattr(logging.getLogger("tileconv"), "warning", messages.append)
    return messages


WITHOUT_ANY = """
import logging, pkgutil, sys, torch

def nothing(name):
    raise ImportError(name)

pkgutil.resolve_name = nothing
logging.basicConfig(stream=sys.stdout)
import tileconv

weight = torch.ones(1, 1, 2, requires_grad=True)
tileconv.conv1d(torch.ones(1, 1, 4), weight).sum().backward()
assert weight.grad.tolist() == [[[3, 3]]]
assert len(list(tileconv.WeightedSampler([1.0, 2.0], 5))) == 5
"""


def test_import_needs_none_of_them_and_says_what_it_could_not_set_up():
    lines = output_of(*PYTHON, "-c", WITHOUT_ANY).splitlines()
    assert len(lines) == len(AT_IMPORT)
    for title in AT_IMPORT:
        assert any(FEATURES[title].title in line for line in lines)
