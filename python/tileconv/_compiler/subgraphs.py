"""Gives eager's meaning back to the graphs inside a graph, which Dynamo made for AOTAutograd."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import checkpoint

from tileconv import _torch_internals as internals
from tileconv._compiler import effects
from tileconv._compiler.nodes import name_of


class Checkpoint(torch.nn.Module):
    """Dynamo's own operator would draw other random masks when it runs the body again."""

    def __init__(self, body: Callable[..., Any], state: set[int], settings: dict[str, Any]) -> None:
        super().__init__()
        self.body, self.state, self.settings = body, state, settings

    def forward(self, *inputs: Any) -> Any:
        # `checkpoint` refuses inputs that have changed by the backward pass, as buffers will have.
        kept = {position: inputs[position] for position in self.state}

        def run(*given: Any) -> Any:
            return self.body(*(kept.get(position, input) for position, input in enumerate(given)))

        passed = [None if position in kept else input for position, input in enumerate(inputs)]
        return checkpoint(run, *passed, **self.settings)


def _state_positions(body: fx.Graph) -> set[int]:
    """The inputs that the body may update."""
    updated = effects.written_memory(body, effects.owners(body))
    return {
        position
        for position, node in enumerate(body.find_nodes(op="placeholder"))
        if not getattr(node.meta.get(internals.EXAMPLE_VALUE), "requires_grad", True)
        and (node in updated or any(name_of(user).endswith("_norm") for user in node.users))
    }


def use_real_checkpoints(
    module: fx.GraphModule, rewrite: Callable[[fx.GraphModule], Callable[..., Any]]
) -> None:
    for node in filter(internals.is_checkpoint, list(module.graph.nodes)):
        reference, *inputs = node.args
        body = getattr(module, reference.target)
        settings = dict(node.kwargs)
        if context := internals.checkpoint_context(body):
            settings["context_fn"] = context
        name = f"checkpoint_{node.name}"
        module.add_module(name, Checkpoint(rewrite(body), _state_positions(body.graph), settings))
        node.op, node.target, node.args, node.kwargs = "call_module", name, tuple(inputs), {}


def repair_custom_backwards(module: fx.GraphModule) -> None:
    """Dynamo puts each backward under no_grad, where create_graph=True would lose its terms."""
    for reference in filter(None, map(internals.custom_backward, module.graph.nodes)):
        backward = getattr(module, reference.target)
        calls = [node for node in backward.graph.nodes if node.op.startswith("call")]
        if len(calls) > 1 and all(map(internals.sets_grad_mode, (calls[0], calls[-1]))):
            backward.graph.erase_node(calls[0])
            backward.graph.erase_node(calls[-1])
            backward.recompile()
