"""Every private name of torch that tileconv needs, by the feature that is lost if it moves.

torch may move such a name in any release, so none is looked up before its feature needs it.
"""

import inspect
import logging
import pkgutil
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx


class Feature:
    """The names that one feature needs, written as "module:attribute.attribute".

    A name with a keyword becomes that attribute of this object. One without is a member that our
    code reads, sets or overrides on torch's objects, and the feature calls `require` first.
    """

    def __init__(self, title: str, *members: str, **objects: str) -> None:
        self.title, self.members, self.objects = title, members, objects

    def __getattr__(self, keyword: str) -> Any:
        if keyword not in vars(self).get("objects", ()):
            raise AttributeError(keyword)
        self.require()
        value = vars(self)[keyword] = pkgutil.resolve_name(self.objects[keyword])
        return value

    @cached_property
    def complaint(self) -> str | None:
        missing = [name for name in (*self.members, *self.objects.values()) if not _exists(name)]
        if not missing:
            return None
        return (
            f"tileconv can't offer {self.title}, since torch {torch.__version__} lacks "
            f"{', '.join(missing)}. The rest works. A newer tileconv may know this torch."
        )

    def require(self) -> None:
        if self.complaint:
            raise RuntimeError(self.complaint)

    def check(self) -> bool:
        """For what tileconv sets up unasked. It logs, since a warning may be set to raise."""
        if self.complaint:
            logging.getLogger("tileconv").warning(self.complaint)
        return not self.complaint


def _exists(name: str) -> bool:
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        owner, _, member = name.rpartition(".")
        return ":" in owner and _exists(owner) and _uses(pkgutil.resolve_name(owner), member)
    return True


def _uses(cls: object, member: str) -> bool:
    """An attribute of instances shows only in the code of their class."""
    methods = [value for base in getattr(cls, "__mro__", ()) for value in vars(base).values()]
    return any(member in method.__code__.co_names for method in filter(inspect.isfunction, methods))


if TYPE_CHECKING:
    from torch.nn.modules.conv import _ConvNd as Convolution
    from torch.nn.modules.conv import _ConvTransposeNd as TransposedConvolution
else:  # Our modules derive from these at import, so they are found without their names.
    Convolution = torch.nn.Conv2d.__base__
    TransposedConvolution = torch.nn.ConvTranspose2d.__base__

MODULES = Feature(
    "`convert` and `tileconv.nn`",
    "torch.nn:Conv2d._conv_forward",
    "torch.nn:Conv2d._reversed_padding_repeated_twice",
    "torch.nn:ConvTranspose2d._output_padding",
)
ENABLE = Feature(
    "`enable`",
    "torch:ops.aten.convolution_backward.default._dispatch_cache",
    convolution="torch:ops.aten._convolution.default",
)
SCHEDULER = Feature(
    "`MultiplicativeLR`",
    "torch.optim.lr_scheduler:LRScheduler._get_closed_form_lr",
    "torch.optim.lr_scheduler:LRScheduler._get_lr_called_within_step",
    "torch.optim.lr_scheduler:LRScheduler._is_initial",
    "torch.optim.lr_scheduler:LRScheduler._last_lr",
    "torch.optim.lr_scheduler:LRScheduler._step_count",
)
COMPARE = Feature(
    "`compare`",
    dispatch_mode="torch.utils._python_dispatch:TorchDispatchMode",
    tree_map="torch.utils._pytree:tree_map",
)
TREES = Feature(
    "what looks into a model's inputs and results",
    tree_leaves="torch.utils._pytree:tree_leaves",
    tree_map_only="torch.utils._pytree:tree_map_only",
)
TRANSFORMS = Feature(
    "its rules for torch.func and forward-mode AD",
    dispatch_key="torch._C:DispatchKey.FuncTorchDynamicLayerFrontMode",
)
FORWARD_MODE = Feature("forward-mode AD", enabled="torch.autograd.forward_ad:_set_fwd_grad_enabled")
PER_SAMPLE = Feature(
    "`call_for_per_sample_grads`", weight="torch.nn.utils._expanded_weights:ExpandedWeight"
)
FLOPS = Feature("counts for FlopCounterMode", formulas="torch.utils.flop_counter:flop_registry")

# Two steps of one feature: the first is taken at import, and the second takes seconds.
_BUDGET = "the right cost of its convolutions to an activation_memory_budget"
TRACING = Feature(_BUDGET, mode="torch._subclasses.functional_tensor:FunctionalTensorMode")
PARTITIONER = Feature(
    _BUDGET,
    "torch._functorch.partitioners:get_default_op_list",
    "torch._functorch.partitioners:OpTypes.compute_intensive_ops",
    module="torch._functorch.partitioners:",
)

BACKEND_REGISTRY = "torch._dynamo.backends.registry"
BACKEND = Feature(
    'backend="tileconv" without an entry point',
    known=f"{BACKEND_REGISTRY}:_BACKENDS",
    register=f"{BACKEND_REGISTRY}:register_backend",
)

REPLICATE = "_replicate_for_data_parallel"
_SETTINGS = {
    "fail_on_recompile_limit_hit": False,
    "skip_nnmodule_hook_guards": False,  # Or a hook that is added later would never run.
    "skip_tensor_guards_with_matching_dict_tags": False,  # `model.to` keeps the dictionaries.
    "optimize_ddp": False,  # Autograd runs node by node, so DDP overlaps without a split.
}
COMPILE = Feature(
    "`compile`, nor what builds on it",
    *(f"torch._dynamo:config.{setting}" for setting in _SETTINGS),
    "torch._dynamo:config.accumulated_recompile_limit",
    "torch._dynamo:config.disable",
    "torch._dynamo:config.dont_skip_tracing",
    "torch._dynamo:config.recompile_limit",
    "torch._dynamo:config.suppress_errors",
    "torch.fx.experimental.sym_node:SymNode.hint",
    "torch.nn:Module._backward_hooks",
    "torch.nn:Module._backward_pre_hooks",
    "torch.nn:Module._buffers",
    "torch.nn:Module._forward_hooks",
    "torch.nn:Module._forward_pre_hooks",
    "torch.nn:Module._parameters",
    f"torch.nn:Module.{REPLICATE}",
    "torch:Tensor._version",
    capture_error="torch._dynamo.exc:TorchDynamoException",
    config="torch._dynamo:config",
    dispatch_modes="torch._C:_len_torch_dispatch_stack",
    fake_tensor="torch._subclasses.fake_tensor:FakeTensor",
    graph_limit_error="torch._dynamo.exc:FailOnRecompileLimitHit",
    get_data="torch._C:_autograd._get_data_attr",
    has_global_hook="torch.nn.modules.module:_has_any_global_hook",
    higher_order_operator="torch._ops:HigherOrderOperator",
    is_alias_of="torch._C:_is_alias_of",
    is_fx_tracing="torch.fx._symbolic_trace:is_fx_symbolic_tracing",
    is_under_torch_func="torch._C:_are_functorch_transforms_active",
    log_api_usage="torch._C:_log_api_usage_once",
    python_dispatcher="torch._dispatch.python:enable_python_dispatcher",
    saved_tensor_hooks="torch._C:_autograd._top_saved_tensors_default_hooks",
    set_grad_enabled="torch._C:_set_grad_enabled",
    set_strategy="torch._dynamo.eval_frame:set_code_exec_strategy",
    skip="torch._dynamo.types:FrameAction.SKIP",
    strategy="torch._dynamo.types:FrameExecStrategy",
    suggest_layout="torch._prims_common:suggest_memory_format",
)
FREEZE = Feature(
    "`freeze`",
    "torch._dynamo:config.allow_rnn",
    "torch._subclasses.fake_tensor:FakeTensorMode.from_tensor",
    "torch._subclasses.fake_tensor:FakeTensorMode.shape_env",
    "torch.fx.experimental.symbolic_shapes:ShapeEnv.evaluate_guards_expression",
    "torch.fx.experimental.symbolic_shapes:ShapeEnv.produce_guards",
    "torch.nn:Module._apply",
    enter_autocast="torch.amp:_enter_autocast",
    flatten="torch.utils._pytree:tree_flatten",
    forget_code="torch._dynamo.eval_frame:reset_code",
    local_source="torch._dynamo.source:LocalSource",
    mark_dynamic="torch._dynamo:maybe_mark_dynamic",
    unflatten="torch.utils._pytree:tree_unflatten",
    weight_norm="torch:_weight_norm",
)

# Where the functions live that Dynamo puts into a graph for torch.nn.functional and operators.
FUNCTIONAL_MODULES = "torch.nn.functional", "torch._C._nn", "torch.functional", "_operator"
EXAMPLE_VALUE = "example_value"  # In a node's `meta`: a fake of what eager code computes there.


def forget_convolution_kernels() -> None:
    """torch's Python dispatcher remembers whether an operator has a CPU kernel."""
    for operator in ENABLE.convolution, torch.ops.aten.convolution_backward.default:
        operator._dispatch_cache.clear()


# On 2.11 all threads share Dynamo's settings, and a switch that it flips around a whole graph.
# Calls that overlapped would restore each other's, and later graphs would silently be skipped.
_DYNAMO_TURN = threading.RLock() if torch.__version__ < "2.12" else nullcontext()


@contextmanager
def dynamo_settings(
    graph_limit: int, suppress_errors: bool, into_torch: bool = False
) -> Iterator[None]:
    """For the length of one call of a model."""
    config = COMPILE.config
    wanted = {
        "recompile_limit": graph_limit,
        "accumulated_recompile_limit": graph_limit,
        "suppress_errors": suppress_errors,
        **_SETTINGS,
    }
    if into_torch:  # Dynamo then also follows calls of torch's own Python functions.
        wanted["dont_skip_tracing"] = True
    with _DYNAMO_TURN:
        before = {name: getattr(config, name) for name in wanted}
        try:
            for name, value in wanted.items():
                setattr(config, name, value)
            yield
        finally:
            for name, value in before.items():
                setattr(config, name, value)


@contextmanager
def settings_for_freezing() -> Iterator[None]:
    """Without its backends, torch's choice among them puts no bounds on the sizes."""
    with (
        dynamo_settings(graph_limit=8, suppress_errors=False),
        COMPILE.config.patch(allow_rnn=True),
        torch.backends.mkldnn.flags(False, None, None, None),
        torch.backends.nnpack.flags(False),
    ):
        yield


def size_guard(fakes: list[Any]) -> Callable[[list[Any]], bool]:
    """Tells whether a graph that was captured with these fakes holds for other sizes of them."""
    if not fakes:
        return lambda sizes: True
    shapes = fakes[0].fake_mode.shape_env
    symbols = [size for fake in fakes for size in fake.shape]
    names = [FREEZE.local_source(f"t{number}") for number in range(len(symbols))]
    # torch's own joining leaves out the parentheses, and one `or` then overrules all before it.
    guards = shapes.produce_guards(symbols, names, ignore_static=False)
    code = " and ".join(f"({guard})" for guard in guards) or "True"

    def holds(sizes: list[Any]) -> bool:
        with suppress(ZeroDivisionError):  # The bounds of a size come after the guards that use it.
            return bool(shapes.evaluate_guards_expression(code, sizes))
        return False

    return holds


def fake_of(value: Tensor, other_fake: Any) -> Tensor:
    return other_fake.fake_mode.from_tensor(value, static_shapes=True)


def is_fake(value: object) -> bool:
    return isinstance(value, COMPILE.fake_tensor)


def capture_error() -> type[Exception]:
    return COMPILE.capture_error


def graph_limit_error() -> type[Exception]:
    return COMPILE.graph_limit_error


def never_capture_alone(function: Callable[..., Any]) -> None:
    """Dynamo still follows a call of `function`, but starts no graph in it or below it."""
    COMPILE.set_strategy(function.__code__, COMPILE.strategy(COMPILE.skip, COMPILE.skip))


def is_traced_by_another_tool() -> bool:
    return torch.compiler.is_exporting() or torch.jit.is_tracing() or COMPILE.is_fx_tracing()


def why_dynamo_is_off() -> str | None:
    if COMPILE.config.disable:
        return "torch.compile is disabled"
    if COMPILE.is_under_torch_func():
        return "it runs under torch.func"
    if COMPILE.dispatch_modes():
        return "it runs under a TorchDispatchMode"
    if COMPILE.has_global_hook():
        return "there is a hook on all modules"  # A graph that is older than it would skip it.
    return None


def saved_tensors_are_hooked() -> bool:
    return COMPILE.saved_tensor_hooks(False) is not None


def hooks_of(module: torch.nn.Module) -> tuple[int, ...]:
    return (
        *module._forward_pre_hooks,
        *module._forward_hooks,
        *module._backward_pre_hooks,
        *module._backward_hooks,
    )


def tensor_tables(module: torch.nn.Module) -> list[dict[str, Any]]:
    COMPILE.require()
    return [module._parameters, module._buffers]


def leaves(tree: Any) -> list[Any]:
    return TREES.tree_leaves(tree)


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    return TREES.tree_map_only(Tensor, function, tree)


def is_ordinary_fake(value: object) -> bool:
    return type(value) is COMPILE.fake_tensor


def as_dynamo_runs_fakes() -> AbstractContextManager[None]:
    return COMPILE.python_dispatcher()


def hint(number: int | torch.SymInt) -> int | None:
    """Its value in the call that was captured, without a guard. None if it depends on data."""
    return number if isinstance(number, int) else number.node.hint


def suggested_layout(tensor: Tensor) -> torch.memory_format:
    """The one that most of torch's kernels give a result of this tensor."""
    return COMPILE.suggest_layout(tensor)


def share_memory(first: Tensor, second: Tensor) -> bool:
    return COMPILE.is_alias_of(first, second)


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
    return target.name() if isinstance(target, COMPILE.higher_order_operator) else None


def sets_grad_mode(node: fx.Node) -> bool:
    return node.target is COMPILE.set_grad_enabled


def reads_or_sets_data(node: fx.Node) -> bool:
    """Whether it is `tensor.data`, or an assignment to that."""
    return node.target is COMPILE.get_data or node.target is Tensor.set_


def only_logs(node: fx.Node) -> bool:
    return node.target is COMPILE.log_api_usage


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
