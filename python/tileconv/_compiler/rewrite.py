"""The passes in their order. Each leaves a graph that computes what the captured one does."""

from collections.abc import Callable
from typing import Any

from torch import fx

from tileconv._compiler import examples, fusions, layout, links, simplify, spellings, subgraphs
from tileconv._compiler.nodes import CONVOLUTIONS, TAKEN_AS_IT_COMES, WHY_LEFT, insert_call
from tileconv._compiler.uncaptured import our_convolutions
from tileconv._convolution.algorithm import resolved

Pass = Callable[[fx.Graph], None]


def copy_of(graph: fx.Graph) -> fx.Graph:
    """Dynamo may run the captured graph again, on fake tensors."""
    copy = fx.Graph()
    copy.output(copy.graph_copy(graph, {}))
    return copy


def _choose_algorithm(graph: fx.Graph, algorithm: str) -> None:
    """A converted layer keeps a choice of its own. "auto" is resolved anew in each call."""
    nodes = [n for n in graph.nodes if n.target in CONVOLUTIONS and n.kwargs["algorithm"] == "auto"]
    if nodes:
        choice = insert_call(nodes[0], resolved, "auto") if algorithm == "auto" else algorithm
        for node in nodes:
            node.update_kwarg("algorithm", choice)


def rewrite_graph(graph: fx.Graph, algorithm: str, fuse: Pass = fusions.fuse) -> None:
    simplify.drop_identities(graph)
    simplify.make_out_of_place(graph)
    spellings.use_our_operators(graph)
    fuse(graph)
    layout.choose_layouts(graph)
    _choose_algorithm(graph, algorithm)


def rewritten(
    captured: fx.GraphModule,
    algorithm: str,
    show: Pass = lambda graph: None,
    prepare: Pass = lambda graph: None,
    fuse: Pass = fusions.fuse,
) -> Callable[..., Any]:
    """`show` is given the rewritten graph, and the body of each checkpoint in it.

    The last two are for the whole graph alone. `prepare` comes before all passes.
    """
    module = fx.GraphModule(captured, copy_of(captured.graph))
    prepare(module.graph)
    subgraphs.repair_custom_backwards(module)
    subgraphs.use_real_checkpoints(module, lambda body: rewritten(body, algorithm, show))
    if reason := examples.why_untrusted(module.graph):
        for node in module.graph.nodes:
            node.meta.update({WHY_LEFT: reason, TAKEN_AS_IT_COMES: True})
    else:
        rewrite_graph(module.graph, algorithm, fuse)
    show(module.graph)
    if fuse is fusions.fuse and not reason:
        module.graph = copy_of(module.graph)  # Whoever was shown the graph may read it later.
        links.link(module.graph)
    module.recompile()
    return our_convolutions(algorithm)(module.forward) if reason else module.forward
