"""The samples and error inputs that the installed torch tests its own convolutions with."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import tileconv
from conv_cases import REAL_DTYPES, assert_match_float64, output_and_gradients
from conv_models import (
    MODULE_NAMES,
    assert_same_step,
    assert_same_step_when_enabled,
    running_no_stock_kernel,
)

# The import freezes the flags of torch.backends, and this block thaws them on its way out.
with torch.backends.__allow_nonbracketed_mutation():
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

FUNCTION_NAMES = [f"conv{kind}{rank}d" for kind in ["", "_transpose"] for rank in (1, 2, 3)]


def operator_info(name):
    (info,) = [info for info in op_db if info.name == f"nn.functional.{name}"]
    return info


def samples_of(name, device, dtype):
    samples = list(operator_info(name).sample_inputs(device, dtype))
    assert samples
    return [([t for t in [s.input, *s.args] if t is not None], s.kwargs) for s in samples]


@pytest.mark.parametrize("dtype", [*REAL_DTYPES, torch.complex64])
@pytest.mark.parametrize("name", FUNCTION_NAMES)
def test_samples(device, name, dtype):
    for tensors, keywords in samples_of(name, device, dtype):
        ours, stock = (partial(getattr(side, name), **keywords) for side in (tileconv, F))
        upstream = torch.randn_like(ours(*tensors))
        results = output_and_gradients(ours, tensors, upstream)
        assert_match_float64(results, stock, tensors, upstream)


@pytest.mark.parametrize("dtype", [*REAL_DTYPES, torch.complex64])
@pytest.mark.parametrize("name", FUNCTION_NAMES)
def test_samples_when_enabled(name, dtype):
    for tensors, keywords in samples_of(name, "cpu", dtype):
        function = partial(getattr(F, name), **keywords)
        upstream = torch.randn_like(function(*tensors))
        with tileconv.enable("tiled"), running_no_stock_kernel():
            results = output_and_gradients(function, tensors, upstream)
        assert_match_float64(results, function, tensors, upstream)


@pytest.mark.parametrize("name", [n for n in FUNCTION_NAMES if operator_info(n).error_inputs_func])
def test_error_inputs_keep_their_messages_when_enabled(name):
    errors = list(operator_info(name).error_inputs("cpu"))
    assert errors
    for error in errors:
        sample = error.sample_input
        with tileconv.enable(), pytest.raises(error.error_type, match=error.error_regex):
            getattr(F, name)(sample.input, *sample.args, **sample.kwargs)


@pytest.mark.parametrize("name", [n for n in FUNCTION_NAMES if operator_info(n).error_inputs_func])
def test_error_inputs(device, name):
    errors = list(operator_info(name).error_inputs(device))
    assert errors
    for error in errors:
        sample = error.sample_input
        if "not supported for strided" in error.error_regex:  # We take "same" with a stride.
            continue
        with pytest.raises(error.error_type):
            getattr(tileconv, name)(sample.input, *sample.args, **sample.kwargs)


@pytest.mark.parametrize("name", MODULE_NAMES)
def test_module_samples_and_error_inputs(device, name):
    (info,) = [info for info in module_db if info.module_cls is getattr(torch.nn, name)]
    context = {"device": device, "dtype": torch.float64, "requires_grad": False, "training": True}
    samples = info.module_inputs_func(info, **context)
    assert samples
    for sample in samples:
        arguments, keywords = sample.constructor_input.args, sample.constructor_input.kwargs
        stock, ours = (
            getattr(package, name)(*arguments, **keywords).to(device, torch.float64)
            for package in (torch.nn, tileconv.nn)
        )
        ours.load_state_dict(stock.state_dict())
        assert_same_step(ours, stock, *sample.forward_input.args, tolerance=1e-10)
        if device == "cpu":
            assert_same_step_when_enabled(stock, *sample.forward_input.args, tolerance=1e-10)

    for error in (
        info.module_error_inputs_func(info, **context) if info.module_error_inputs_func else []
    ):
        built, called = (
            error.module_error_input.constructor_input,
            error.module_error_input.forward_input,
        )
        with pytest.raises(error.error_type):
            getattr(tileconv.nn, name)(*built.args, **built.kwargs)(*called.args, **called.kwargs)
