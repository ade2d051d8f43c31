"""Every private name of torch that compiling needs. None is looked up before it is used."""

import pkgutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx

BACKEND_REGISTRY = "torch._dynamo.backends.registry"
# Where the functions live that Dynamo puts into a graph for torch.nn.functional and operators.
FUNCTIONAL_MODULES = "torch.nn.functional", "torch._C._nn", "torch.functional", "_operator"
EXAMPLE_VALUE = "example_value"  # In a node's `meta`: a fake of what eager code computes there.
REPLICATE = "_replicate_for_data_parallel"


@cache
def _find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise RuntimeError(
            f"tileconv.compile needs {name}, which torch {torch.__version__} lacks. "
            "tileconv.convert and tileconv.enable work without it."
        ) from error


def backend_is_known(name: str) -> bool:
    return name in _find(f"{BACKEND_REGISTRY}:_BACKENDS")


def register_backend(name: str, backend: Callable[..., Any]) -> None:
    _find(f"{BACKEND_REGISTRY}:register_backend")(backend, name=name)


@contextmanager
def dynamo_settings(
    graph_limit: int, suppress_errors: bool, into_torch: bool = False
) -> Iterator[None]:
    """For the length of one call of a model."""
    config = _find("torch._dynamo:config")
    wanted = {
        "recompile_limit": graph_limit,
        "accumulated_recompile_limit": graph_limit,
        "suppress_errors": suppress_errors,
        "fail_on_recompile_limit_hit": False,
        "skip_nnmodule_hook_guards": False,  # Or a hook that is added later would never run.
        "skip_tensor_guards_with_matching_dict_tags": False,  # `model.to` keeps the dictionaries.
        "optimize_ddp": False,  # Autograd runs node by node, so DDP overlaps without a split.
    }
    if into_torch:  # Dynamo then also follows calls of torch's own Python functions.
        wanted["dont_skip_tracing"] = True
    for name in wanted:
        _find(f"torch._dynamo:config.{name}")
    before = {name: getattr(config, name) for name in wanted}
    try:
        for name, value in wanted.items():
            setattr(config, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(config, name, value)


def capture_error() -> type[Exception]:
    return _find("torch._dynamo.exc:TorchDynamoException")


def graph_limit_error() -> type[Exception]:
    return _find("torch._dynamo.exc:FailOnRecompileLimitHit")


def never_capture_alone(function: Callable[..., Any]) -> None:
    """Dynamo still follows a call of `function`, but starts no graph in it or below it."""
    action = _find("torch._dynamo.types:FrameAction").SKIP
    strategy = _find("torch._dynamo.types:FrameExecStrategy")(action, action)
    _find("torch._dynamo.eval_frame:set_code_exec_strategy")(function.__code__, strategy)


def is_traced_by_another_tool() -> bool:
    return (
        torch.compiler.is_exporting()
        or torch.jit.is_tracing()
        or _find("torch.fx._symbolic_trace:is_fx_symbolic_tracing")()
    )


def why_dynamo_is_off() -> str | None:
    if _find("torch._dynamo:config").disable:
        return "torch.compile is disabled"
    if _find("torch._C:_are_functorch_transforms_active")():
        return "it runs under torch.func"
    if _find("torch._C:_len_torch_dispatch_stack")():
        return "it runs under a TorchDispatchMode"
    if _find("torch.nn.modules.module:_has_any_global_hook")():
        return "there is a hook on all modules"  # A graph that is older than it would skip it.
    return None


def saved_tensors_are_hooked() -> bool:
    return _find("torch._C:_autograd._top_saved_tensors_default_hooks")(False) is not None


def hooks_of(module: torch.nn.Module) -> tuple[int, ...]:
    return (
        *module._forward_pre_hooks,
        *module._forward_hooks,
        *module._backward_pre_hooks,
        *module._backward_hooks,
    )


def tensor_tables(module: torch.nn.Module) -> list[dict[str, Any]]:
    return [module._parameters, module._buffers]


def leaves(tree: Any) -> list[Any]:
    return _find("torch.utils._pytree:tree_leaves")(tree)


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    return _find("torch.utils._pytree:tree_map_only")(Tensor, function, tree)


def is_ordinary_fake(value: object) -> bool:
    return type(value) is _find("torch._subclasses.fake_tensor:FakeTensor")


def as_dynamo_runs_fakes() -> AbstractContextManager[None]:
    return _find("torch._dispatch.python:enable_python_dispatcher")()


def hint(number: int | torch.SymInt) -> int | None:
    """Its value in the call that was captured, without a guard. None if it depends on data."""
    return number if isinstance(number, int) else number.node.hint


def share_memory(first: Tensor, second: Tensor) -> bool:
    return _find("torch._C:_is_alias_of")(first, second)


def was_ever_written(tensor: Tensor) -> bool:
    return tensor.is_inference() or tensor._version > 0


def is_checkpoint(node: fx.Node) -> bool:
    return _higher_order_name(node) == "tag_activation_checkpoint"


def checkpoint_context(body: fx.GraphModule) -> Callable[..., Any] | None:
    return body.meta.get("_checkpoint_context_fn")


def custom_backward(node: fx.Node) -> Any:
    """The node of the backward's graph, if this is a call of a torch.autograd.Function."""
    return node.args[1] if _higher_order_name(node) == "autograd_function_apply" else None


def _higher_order_name(node: fx.Node) -> str | None:
    target: Any = node.target
    return target.name() if isinstance(target, _find("torch._ops:HigherOrderOperator")) else None


def sets_grad_mode(node: fx.Node) -> bool:
    return node.target is _find("torch._C:_set_grad_enabled")


def only_logs(node: fx.Node) -> bool:
    return node.target is _find("torch._C:_log_api_usage_once")


def belongs_to_torch_func(node: fx.Node) -> bool:
    return "_functorch" in (getattr(node.target, "__module__", None) or "") and (
        _higher_order_name(node) is None
    )


def break_reason(module: fx.GraphModule) -> tuple[str, Any] | None:
    """Why this graph ends before its function does, and the user's stack at that place."""
    reason: Any = getattr(module, "compile_subgraph_reason", None)
    return (reason.reason, reason.user_stack) if reason and reason.graph_break else None


def error_stack(error: Exception) -> Any:
    return getattr(error, "real_stack", None)
