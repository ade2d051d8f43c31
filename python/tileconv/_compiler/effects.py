"""What a node may do besides computing its result. Whatever is not listed is assumed the worst."""

import inspect
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any

from torch import Tensor, fx

from tileconv import _torch_internals as internals
from tileconv._compiler.nodes import (
    ACTIVATIONS,
    CONVOLUTION_NAMES,
    OURS,
    all_examples,
    argument,
    example,
    first_operand,
    is_number,
    is_ordinary,
    is_tensor,
    name_of,
    names,
    nodes_in,
    operands,
    returns,
)


class Kind(Enum):
    NUMBER = auto()  # Reads at most sizes, and gives no tensor.
    FRESH = auto()  # Gives new memory, with values that don't depend on its operands' strides.
    VIEW = auto()  # Gives a view of its first operand, whatever strides that has.
    IN_PLACE = auto()  # Like FRESH, but into its first operand.
    STRIDED = auto()  # Another function of torch: it may notice strides, give a view, or write.
    OPAQUE = auto()  # It may also change the grad mode or autocast, or keep its operands.


def _ranked(*patterns: str) -> list[str]:
    return [pattern.format(rank) for pattern in patterns for rank in (1, 2, 3)]


_FRESH = {
    *names("add sub rsub mul div truediv true_divide neg abs pow square sqrt rsqrt reciprocal"),
    *names("exp log log1p sin cos erf clamp clip clamp_min clamp_max maximum minimum where"),
    *names("addcmul lerp masked_fill lt le gt ge eq ne"),
    *ACTIVATIONS,
    *names("hardtanh tanh elu selu celu mish softplus prelu glu softmax log_softmax"),
    *names("batch_norm instance_norm group_norm layer_norm linear matmul convolution"),
    *names("sum mean amax amin var std cat concat concatenate stack clone flip roll"),
    *names("pad constant_pad_nd interpolate pixel_shuffle pixel_unshuffle"),
    *names("new_empty new_zeros new_ones new_full zeros_like ones_like empty_like"),
    *CONVOLUTION_NAMES,
    *_ranked("max_pool{}d", "avg_pool{}d", "adaptive_avg_pool{}d", "adaptive_max_pool{}d"),
    *_ranked("dropout{}d"),  # One number for each channel, unlike `dropout`.
}
_VIEWS = {
    *names("permute transpose movedim squeeze unsqueeze expand expand_as"),
    *names("narrow chunk split unbind detach"),
}
_DROPOUTS = {"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout"}
CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "cpu"}
_IN_PLACE_OPERATORS = {
    f"i{name}": name
    for name in names("add sub mul truediv floordiv mod pow matmul and or xor lshift rshift")
}


def plain_name(node: fx.Node) -> str:
    """The name of its out-of-place form."""
    name = name_of(node)
    return _IN_PLACE_OPERATORS.get(name, name.removesuffix("_"))


def is_idle_dropout(node: fx.Node) -> bool:
    """It returns its operand itself, although its example is a copy."""
    if plain_name(node) not in _DROPOUTS:
        return False
    default = name_of(node) != "alpha_dropout"
    training = argument(node, 2, "training", node.kwargs.get("train", default))
    return training is False or argument(node, 1, "p") == 0


def position_of_inplace(node: fx.Node) -> int | None:
    """Among the parameters of its function, if that has such a one."""
    if not inspect.isfunction(node.target):
        return None
    parameters = list(inspect.signature(node.target).parameters)
    return parameters.index("inplace") if "inplace" in parameters else None


def _writes_first_operand(node: fx.Node) -> bool:
    name, first = name_of(node), first_operand(node)
    if node.target in OURS or not is_tensor(first):
        return False
    if name in _IN_PLACE_OPERATORS or name == "setitem":
        return True
    if name.endswith("_"):
        return name not in ("and_", "or_")
    position = position_of_inplace(node)
    # Any true value counts, as in the common slip nn.ReLU(channels).
    asked = position is not None and argument(node, position, "inplace")
    return bool(asked) and returns(node, first)


def _is_basic_index(index: object) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return all(
        part is None
        or part is Ellipsis
        or type(part) in (int, slice)
        or (isinstance(part, fx.Node) and is_number(part))
        for part in parts
    )


def kind_of(node: fx.Node) -> Kind:
    if node.target in OURS:
        return Kind.FRESH
    name, inputs = name_of(node), operands(node)
    if node.op in ("placeholder", "get_attr"):
        return Kind.STRIDED
    if is_number(node) and (not inputs or name in ("size", "sym_size", "numel", "dim")):
        return Kind.NUMBER
    if not name or name.startswith("_") or (example(node) is None and name != "setitem"):
        return Kind.OPAQUE
    if name == "getitem" and not is_tensor(node.args[0]):
        return Kind.VIEW
    if "out" in node.kwargs or not all(map(is_ordinary, inputs)):
        return Kind.STRIDED
    if name in _VIEWS or (name == "getitem" and _is_basic_index(node.args[1])):
        return Kind.VIEW
    if not is_ordinary(node) or is_idle_dropout(node):
        return Kind.STRIDED
    if _writes_first_operand(node):
        return Kind.IN_PLACE if plain_name(node) in _FRESH else Kind.STRIDED
    converts = name in CASTS and example(node).dtype != example(first_operand(node)).dtype
    return Kind.FRESH if name in _FRESH or converts else Kind.STRIDED


def written_by(node: fx.Node) -> list[fx.Node]:
    """The operands that it may change. A norm's running statistics are not counted."""
    if node.op == "output":
        return []
    # These leave no trace in the version of an example. The first is `tensor.data = ...`.
    name = name_of(node)
    if node.target is Tensor.set_ or (name.startswith("_foreach") and name.endswith("_")):
        return nodes_in(node.args[:1])
    if name in ("embedding", "embedding_bag") and argument(node, 3, "max_norm") not in (None, -1):
        return list(filter(is_tensor, nodes_in(argument(node, 1, "weight"))))
    if kind_of(node) is Kind.OPAQUE:
        tensors = filter(is_tensor, operands(node))
        return [t for t in tensors if any(map(internals.was_ever_written, all_examples(t)))]
    if _writes_first_operand(node):
        return [first_operand(node)]
    return [out for out in internals.leaves(node.kwargs.get("out")) if isinstance(out, fx.Node)]


def _is_given_counter(node: fx.Node) -> bool:
    """Such as a batch norm's. Integers that are made in the graph might be a view of floats."""
    is_given = node.op in ("placeholder", "get_attr")
    return is_given and is_tensor(node) and not example(node).is_floating_point()


def disturbs(node: fx.Node) -> bool:
    """Whether floating-point work would give another result after this node than before it."""
    if kind_of(node) is Kind.OPAQUE:
        return True
    return not all(map(_is_given_counter, written_by(node)))


def between(first: fx.Node, last: fx.Node) -> Iterator[fx.Node]:
    node = first.next
    while node is not last:
        yield node
        node = node.next


def owners(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """For each node, the one that brought its memory into the graph."""
    owner: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        kind = kind_of(node)
        source: Any = None
        if kind in (Kind.VIEW, Kind.IN_PLACE) or is_idle_dropout(node):
            source = first_operand(node)
            # Each of several results may be a view of another operand.
            if isinstance(source, fx.Node) and not is_tensor(source):
                source = _aliased(node, operands(source)) or source
        elif kind in (Kind.STRIDED, Kind.OPAQUE):
            source = _aliased(node, operands(node))
        owner[node] = owner.get(source, node)
    return owner


def written_memory(graph: fx.Graph, owners: dict[fx.Node, fx.Node]) -> set[fx.Node]:
    return {owners[target] for node in graph.nodes for target in written_by(node)}


def _aliased(node: fx.Node, candidates: list[fx.Node]) -> fx.Node | None:
    results = list(filter(internals.is_ordinary_fake, internals.leaves(example(node))))
    for other in filter(is_ordinary, candidates):
        if any(internals.share_memory(r, e) for r in results for e in all_examples(other)):
            return other
    return None
