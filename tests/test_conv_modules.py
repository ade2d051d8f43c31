"""The six modules, `algorithm`, `explain`, and the hand-over to torch."""

import inspect
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import tileconv
from conv_cases import Case, assert_match_float64, output_and_gradients
from conv_models import MODULE_NAMES, assert_close, assert_same_step, step

PADDING_MODES = ["zeros", "reflect", "replicate", "circular"]


def module_twins(name, device, *arguments, **keywords):
    stock = getattr(torch.nn, name)(*arguments, device=device, **keywords)
    ours = getattr(tileconv.nn, name)(*arguments, device=device, **keywords)
    ours.load_state_dict(stock.state_dict())
    return stock, ours


@pytest.mark.parametrize("name", MODULE_NAMES)
def test_constructor_is_that_of_torch_plus_algorithm(name):
    stock, ours = getattr(torch.nn, name), getattr(tileconv.nn, name)
    defaults = [
        [(p.name, p.default) for p in inspect.signature(cls).parameters.values()]
        for cls in (stock, ours)
    ]
    assert issubclass(ours, stock)
    assert defaults[1] == [*defaults[0], ("algorithm", "auto")]
    assert repr(ours(2, 4, 3, algorithm="direct")).endswith("algorithm='direct')")


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("mode", PADDING_MODES)
@pytest.mark.parametrize("padding", [2, "same", "valid"])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_every_padding(device, rank, mode, padding, batch):
    kernel = (2, 3, 4)[-rank:]
    stock, ours = module_twins(
        f"Conv{rank}d", device, 4, 6, kernel, padding=padding, padding_mode=mode, groups=2
    )
    assert_same_step(ours, stock, torch.randn(*batch, 4, *[5] * rank, device=device))


@pytest.mark.parametrize("mode", PADDING_MODES)
def test_same_padding_with_a_stride(device, mode):
    layer = tileconv.nn.Conv2d(2, 3, 3, stride=2, padding="same", padding_mode=mode, device=device)
    input = torch.randn(2, 2, 6, 7, device=device)
    padded = F.pad(input, [1, 1, 0, 1], mode="constant" if mode == "zeros" else mode)
    assert layer(input).shape == (2, 3, 3, 4)
    assert_close(layer(input), F.conv2d(padded, layer.weight, layer.bias, stride=2))


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_output_size(device, rank):
    stock, ours = module_twins(f"ConvTranspose{rank}d", device, 2, 3, 3, stride=3, padding=1)
    input = torch.randn(2, 2, *[3] * rank, device=device)
    for size in None, [7] * rank, [2, 3, *[9] * rank]:
        assert_close(ours(input, output_size=size), stock(input, output_size=size))
    with pytest.raises(ValueError, match="output size"):
        ours(input, output_size=[10] * rank)


class AlgorithmLog(TorchDispatchMode):
    """Lists the algorithm that each of our operators is called with."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "tileconv":
            self.names.append(args[-1] if isinstance(args[-1], str) else "auto")
        return operator(*args, **(kwargs or {}))


def algorithms_of_a_step(layer):
    with AlgorithmLog() as log:
        step(layer, torch.randn(1, 2, 5))
    return log.names


def test_algorithm_gives_auto_its_meaning_on_one_thread_for_one_block():
    automatic, tiled = (tileconv.nn.Conv1d(2, 2, 3, algorithm=name) for name in ["auto", "tiled"])
    with tileconv.algorithm("direct"), ThreadPoolExecutor() as pool:
        assert algorithms_of_a_step(automatic) == ["direct"] * 2
        assert algorithms_of_a_step(tiled) == ["tiled"] * 2
        assert pool.submit(algorithms_of_a_step, automatic).result() == ["auto"] * 2
    assert algorithms_of_a_step(automatic) == ["auto"] * 2


@pytest.mark.parametrize("function", [tileconv.conv1d, tileconv.ConvFunction.apply])
def test_backward_uses_the_choice_of_its_forward(function):
    rest = [None, [1], [0], [1], False, [0], 1] if function is not tileconv.conv1d else []
    with tileconv.algorithm("direct"):
        output = function(torch.randn(1, 2, 5), torch.randn(2, 2, 3, requires_grad=True), *rest)
    with tileconv.algorithm("tiled"), AlgorithmLog() as log:
        output.sum().backward()
    assert log.names == ["direct"]


def test_explain_names_each_pass_and_heeds_the_context():
    input, weight = torch.empty(8, 64, 28, 28), torch.empty(64, 64, 3, 3)
    with tileconv.algorithm("direct"), torch.autocast("cpu"):
        text = tileconv.explain(input, weight, padding="same")
    for words in "forward: direct", "input gradient: direct", "weight gradient: direct", "bfloat16":
        assert words in text
    with pytest.raises(RuntimeError, match="groups=3"):
        tileconv.explain(input, weight, groups=3)


def test_a_dtype_without_a_kernel_goes_to_torch_under_auto_alone():
    input, weight = torch.randint(9, (2, 3, 6, 7)), torch.randint(9, (4, 3, 2, 3))
    case = Case(input.shape, weight.shape, stride=2, padding="same")
    assert torch.equal(case.ours(input, weight), case.stock(input, weight))
    assert "handed over to torch" in tileconv.explain(input, weight)
    with pytest.raises(NotImplementedError, match="dtype Long"), tileconv.algorithm("tiled"):
        case.ours(input, weight)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="it needs oneDNN's layout")
def test_gradients_through_a_hand_over():
    case = Case((2, 3, 6, 7), (4, 3, 2, 3), stride=2, padding=1)
    tensors, upstream = case.tensors(), torch.randn(2, 4, 4, 4)
    results = output_and_gradients(
        lambda input, *rest: case.ours(input.to_mkldnn(), *rest).to_dense(), tensors, upstream
    )
    assert_match_float64(results, case.stock, tensors, upstream)


def test_tensor_subclasses_keep_their_type():
    class Tagged(torch.Tensor):
        pass

    input, weight = torch.randn(2, 3, 5), torch.randn(4, 3, 2)
    output = tileconv.conv1d(input.as_subclass(Tagged), weight)
    assert type(output) is Tagged
    assert_close(output.as_subclass(torch.Tensor), F.conv1d(input, weight))


def test_explain_takes_a_layer_that_needs_its_output_padding():
    input, weight = torch.empty(3, 8, 1), torch.empty(8, 7, 100)
    text = tileconv.explain(input, weight, 2, 50, transposed=True, output_padding=1)
    assert "weight gradient: direct" in text
