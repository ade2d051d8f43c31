"""Scripted and traced models: the same values, and training after a reload."""

import pytest
import torch
from torch import nn

import tileconv
from conv_cases import Case
from conv_models import (
    MODULE_NAMES,
    assert_close,
    assert_same_step,
    images,
    run_python,
    running_only_ours,
    step,
    twins,
)

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")

CAPTURES = {
    "script": lambda model, *inputs: torch.jit.script(model),
    "trace": lambda model, *inputs: torch.jit.trace(model, inputs),
}
captures = pytest.mark.parametrize("capture", CAPTURES.values(), ids=CAPTURES)


@captures
@pytest.mark.parametrize("name", MODULE_NAMES)
def test_modules(device, capture, name):
    stock, ours = twins(getattr(nn, name)(2, 4, 3, stride=2, padding=1, groups=2), device)
    rank = len(stock.kernel_size)
    captured = capture(ours, torch.randn(2, 2, *[5] * rank, device=device))
    for length in 5, 6, 6:  # The executor optimises once it has seen a few calls.
        assert_same_step(captured, stock, torch.randn(3, 2, *[length] * rank, device=device))


@captures
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_functions(capture, transposed, rank):
    """On the CPU alone: a scripted function stays "auto", which a GPU would hand over."""
    case = Case((2, 2, *[4] * rank), (2, 2, *[3] * rank), transposed=transposed)
    input, *others = case.tensors()
    captured = capture(getattr(tileconv, case.name), input, *others)
    with running_only_ours():
        ours = step(lambda x: captured(x, *others), input, others)
    assert_close(ours, step(lambda x: case.stock(x, *others), input, others))


@captures
def test_every_spelling_of_the_arguments(capture):
    def chain(input, weight):
        input = tileconv.conv2d(input, weight, None, (1, 2), [1, 2], 1)
        input = tileconv.conv2d(input[0], weight, padding="valid")
        return tileconv.conv_transpose2d(input, weight, stride=2, output_padding=(1, 0))

    input, weight = images(), torch.randn(3, 3, 3, 3)
    assert torch.equal(capture(chain, input, weight)(input, weight), chain(input, weight))


@captures
@pytest.mark.parametrize("mode", ["zeros", "reflect"])
def test_same_padding_with_a_stride_follows_the_input_size(capture, mode):
    layer = tileconv.nn.Conv2d(3, 4, 3, stride=2, padding="same", padding_mode=mode)
    captured, other = capture(layer, images(2, 8, 8)), images(1, 7, 9)
    assert torch.equal(captured(other), layer(other))


def test_a_scripted_module_takes_output_size_and_keeps_its_algorithm():
    layer = tileconv.nn.ConvTranspose2d(3, 2, 3, stride=2, algorithm="direct")
    scripted, input = torch.jit.script(layer), images()
    assert torch.equal(scripted(input, [22, 25]), layer(input, [22, 25]))
    assert '"direct"' in str(torch.jit.freeze(scripted.eval()).graph)


def test_saved_models_train_in_a_new_process(tmp_path):
    stock, ours = twins()
    torch.save(stock, tmp_path / "stock.pt")
    for name, capture in CAPTURES.items():
        capture(ours, images()).save(tmp_path / f"{name}.pt")
    code = """
        import sys, torch
        from conv_models import assert_close, images, running_only_ours

        def trained(model, input=images()):
            optimizer = torch.optim.SGD(model.parameters(), 0.5)
            for _ in range(4):
                optimizer.zero_grad()
                model(input).square().mean().backward()
                optimizer.step()
            return list(model.parameters())

        expected = trained(torch.load(f"{sys.argv[1]}/stock.pt", weights_only=False))
        for name in "script", "trace":
            with running_only_ours():
                assert_close(trained(torch.jit.load(f"{sys.argv[1]}/{name}.pt")), expected)
    """
    run_python(code, tmp_path)
