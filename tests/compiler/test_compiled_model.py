"""What stays as it was after `compile`, and what a compiled model lasts through."""

import copy
import inspect
import io
import pickle
import pickletools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from compiled_models import (
    Net,
    assert_equal,
    assert_same_step,
    block,
    check,
    classifier,
    conv,
    forward_operators,
    maps,
    ours_in,
    randomized,
    step,
    twins,
)
from torch import nn

import tileconv
from conv_models import run_python
from tileconv._compiler import capture
from tileconv._compiler.backend import graphs_on_this_thread

FUSED_BLOCK = {"convolution": 1, "_norm_convolution": 1}


def test_the_model_stays_the_same_object_with_the_same_parts():
    def parts(model):
        classes = [type(module) for module in model.modules()]
        return classes, list(map(id, model.parameters())), list(model.state_dict()), repr(model)

    model = classifier().double()
    before, signature = parts(model), inspect.signature(model.forward)
    assert tileconv.compile(model) is model
    assert ours_in(forward_operators(model, maps()))
    assert parts(model) == before
    assert inspect.signature(model.forward) == signature


def test_revert_undoes_it():
    stock = nn.Sequential(block(), block()).double()
    model = copy.deepcopy(stock)
    for part in model[0], model, model:
        tileconv.compile(part)
    assert assert_same_step(stock, model, maps()) == {"convolution": 2, "_norm_convolution": 2}
    assert tileconv.revert(model) is model
    assert assert_same_step(stock, model, maps()) == {}
    assert b"tileconv" not in pickle.dumps(model)


def test_a_forward_of_the_instance_is_compiled_and_given_back():
    model = block().double()
    own = model.forward = lambda input: model[3](model[1](input))
    tileconv.compile(model)(maps())
    assert ours_in(forward_operators(model, maps())) == {"_norm_convolution": 1}
    assert tileconv.revert(model).forward is own


def through_torch_save(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_torch_save])
@pytest.mark.parametrize("make", [block, lambda: torch.fx.symbolic_trace(block())])
def test_a_duplicate_is_compiled_and_has_its_own_weights(duplicate, make):
    stock, compiled = twins(make())
    if make is block:
        assert_same_step(stock, compiled, maps())
    twin = duplicate(compiled)
    randomized(compiled)
    assert assert_same_step(stock, twin, maps()) == FUSED_BLOCK


def test_what_a_pickle_names_is_a_stored_format():
    model = tileconv.compile(nn.Identity(), "direct")
    words = {word for _, word, _ in pickletools.genops(pickle.dumps(model, 4))}
    ours = {"tileconv._compiler.model", "CompiledForward", "direct", "replicate", "forward"}
    stock = {word for _, word, _ in pickletools.genops(pickle.dumps(nn.Identity(), 4))}
    extra = {word for word in words - stock if isinstance(word, str)}
    assert extra - {"builtins", "getattr", "_replicate_for_data_parallel"} == ours


def test_a_replica_of_data_parallel_runs_its_own_layers():
    stock, compiled = twins(block())
    replica = compiled._replicate_for_data_parallel()
    replica._modules = randomized(stock)._modules
    assert_equal(replica(input := maps()), stock(input))


def test_train_and_eval():
    stock, compiled = twins(block())
    for training in True, False, True:
        assert (
            assert_same_step(stock.train(training), compiled.train(training), maps()) == FUSED_BLOCK
        )
    with torch.inference_mode():
        assert_equal(compiled.eval()(input := maps()), stock.eval()(input))


def test_any_number_of_input_sizes():
    # Each height is a graph of its own, since Python counts up to it.
    model = Net(lambda m, x: m.a(x) * len(list(range(x.size(2)))), a=nn.Sequential(conv()))
    stock, compiled = twins(model)
    before = graphs_on_this_thread.count
    for height in range(2, 13):
        assert assert_same_step(stock, compiled, maps(2, 4, height, 5)) == {"convolution": 1}
    assert graphs_on_this_thread.count - before == 11


def test_most_sizes_share_a_graph():
    stock, compiled = twins(classifier())
    before = graphs_on_this_thread.count
    for sizes in [(2 + n % 3, 4, 6 + n, 5 + 2 * n) for n in range(12)]:
        assert "_norm_convolution" in assert_same_step(stock, compiled, maps(*sizes))
    assert graphs_on_this_thread.count - before <= 4


def test_the_last_graph_is_followed_by_a_warning(monkeypatch):
    monkeypatch.setattr(capture, "GRAPH_LIMIT", 1)
    stock, compiled = twins(block())
    assert_same_step(stock, compiled, maps())
    with pytest.warns(UserWarning, match="only the convolutions .* captured 1 times"):
        assert assert_same_step(stock, compiled, maps(3, 4, 5, 5)) == {"convolution": 2}


def test_a_model_that_never_repeats_itself_is_given_up_with_a_warning(monkeypatch):
    def function(m, x):
        m.names.append(f"call {len(m.names)}")
        return m.a(x) * len(m.names[-1])

    monkeypatch.setattr(capture, "FUTILE_LIMIT", 2)
    stock, compiled = twins(Net(function, a=conv(), names=[]))
    with pytest.warns(UserWarning, match="every call has to be captured anew"):
        for _ in range(3):
            assert_same_step(stock, compiled, maps())


def test_hooks_see_and_replace_the_real_tensors_whenever_they_are_added():
    stock, compiled = twins(block())
    assert_same_step(stock, compiled, maps())
    seen, handles = {}, []

    def double(layer, inputs, output):
        seen[layer] = output.clone()
        return 2 * output

    for model in stock, compiled:
        handles.append(model[1].register_forward_hook(double))
        handles.append(model[3].register_forward_pre_hook(lambda layer, inputs: inputs[0] - 1))
        handles.append(model.register_forward_hook(lambda layer, inputs, output: -output))
    assert assert_same_step(stock, compiled, maps())["convolution"] == 2
    assert_equal(seen[compiled[1]], seen[stock[1]])
    for handle in handles:
        handle.remove()
    assert assert_same_step(stock, compiled, maps()) == FUSED_BLOCK


def test_a_hook_on_all_modules_that_is_added_later():
    stock, compiled = twins(block())
    assert_same_step(stock, compiled, maps())
    with nn.modules.module.register_module_forward_hook(lambda layer, inputs, output: 2 * output):
        assert assert_same_step(stock, compiled, maps()) == {"convolution": 2}


def test_backward_hooks_and_a_return_to_one_graph():
    stock, compiled = twins(nn.Sequential(conv(), block()))
    assert_same_step(stock, compiled, maps())
    handles = [
        model[0].register_full_backward_pre_hook(lambda layer, gradients: (3 * gradients[0],))
        for model in (stock, compiled)
    ]
    assert_same_step(stock, compiled, maps())
    for handle in handles:
        handle.remove()
    assert "_norm_convolution" in assert_same_step(stock, compiled, maps())


def with_a_break(m, x):
    y = m.a(x)
    if y.sum().item() > -1e9:
        y = y.view(y.shape) + x
    for layer in m.loop:
        y = layer(y)
        torch._dynamo.graph_break()
    return y


def test_code_that_cannot_be_captured_keeps_our_convolutions():
    model = Net(with_a_break, a=block(), loop=nn.ModuleList([conv(), nn.ReLU(), conv()]))
    stock, compiled = twins(model)
    ours = assert_same_step(stock, compiled, maps())
    assert ours == {"convolution": 3, "_norm_convolution": 1}


def test_bad_input_gets_eagers_error_and_spoils_nothing():
    stock, compiled = twins(classifier())
    with pytest.raises(RuntimeError, match="channels"):
        compiled(maps(2, 3, 6, 5))
    assert "_norm_convolution" in assert_same_step(stock, compiled, maps())


def test_keywords_and_models_without_work():
    model = Net(lambda m, x: x)
    model.forward = lambda input, *, model: {"sum": input + model, "nothing": None}
    assert tileconv.compile(model)(input=torch.ones(1), model=2) == {"sum": 3, "nothing": None}
    assert tileconv.compile(nn.Identity())(input := maps()) is input


def test_lazy_layers_draw_eagers_weights():
    models = [nn.Sequential(nn.LazyBatchNorm2d(), nn.LazyConv2d(4, 3)) for _ in range(2)]
    tileconv.compile(models[1])
    input = maps(dtype=torch.float32)
    for model in models:
        torch.manual_seed(1)
        model(input)
    assert assert_same_step(*models, input, tolerance=1e-4) == {"_norm_convolution": 1}


def test_a_converted_model():
    stock = randomized(block().double())
    compiled = tileconv.compile(tileconv.convert(copy.deepcopy(stock)))
    assert assert_same_step(stock, compiled, maps()) == FUSED_BLOCK


def test_the_algorithm_reaches_the_convolutions():
    layer, input = conv(64, 64), maps(2, 64, 28, 28, dtype=torch.float32)
    fast = tileconv.conv2d(input, layer.weight, layer.bias, padding=1)
    with tileconv.algorithm("direct"):
        direct = tileconv.conv2d(input, layer.weight, layer.bias, padding=1)
    assert not torch.equal(fast, direct)
    assert torch.equal(tileconv.compile(layer, "direct")(input), direct)
    assert torch.equal(tileconv.compile(layer)(input), fast)
    with tileconv.algorithm("direct"):
        assert torch.equal(layer(input), direct)


def test_on_another_device_only_the_convolutions_are_ours():
    model, input = tileconv.compile(classifier().to("meta")), torch.empty(2, 4, 6, 5, device="meta")
    assert model(input).shape == (2, 3)
    assert ours_in(forward_operators(model, input)) == {"convolution": 3}


def test_each_device_of_this_host(device):
    stock, compiled = twins(classifier().to(device), torch.float32)
    input = maps(dtype=torch.float32).to(device)
    assert_equal(compiled(input), stock(input), 1e-4)


def test_several_threads_may_call_it_and_leave_dynamo_as_it_was():
    def in_pieces(self, x):
        torch._dynamo.graph_break()
        return self.a(x)

    stock, compiled = twins(block().eval())
    inputs, limit = [maps() for _ in range(4)], torch._dynamo.config.recompile_limit
    with ThreadPoolExecutor(4) as pool:
        assert_equal(list(pool.map(compiled, inputs)), list(map(stock, inputs)))
    assert torch._dynamo.config.recompile_limit == limit
    assert "_norm_convolution" in check(Net(in_pieces, a=block()))


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_other_tools_see_the_stock_model():
    stock, compiled = twins(block().eval())
    input = maps()
    for model in (
        torch.jit.trace(compiled, input),
        torch.fx.symbolic_trace(compiled),
        torch.export.export(compiled, (input,)).module(),
        torch.compile(compiled, backend="eager", fullgraph=True),
    ):
        assert_equal(model(input), stock(input))
        assert not ours_in(forward_operators(model, input))
    with pytest.raises(AttributeError, match=r"call tileconv\.revert\(model\) first"):
        torch.jit.script(compiled)


def test_the_backend_of_torch_compile():
    stock = randomized(block().double())
    compiled = torch.compile(copy.deepcopy(stock), backend="tileconv")
    assert assert_same_step(stock, compiled, maps()) == FUSED_BLOCK
    for settings in (
        {"mode": "max-autotune"},
        {"options": {"fast": 1}},
        {"options": {"algorithm": 1}},
    ):
        with pytest.raises(Exception, match="but got"):
            torch.compile(block(), backend="tileconv", **settings)(maps().float())


def test_it_needs_no_compiler_and_imports_dynamo_late():
    run_python("""
        import os, sys
        os.environ.update(PATH="", CC="/missing", CXX="/missing")
        import torch, tileconv
        model = tileconv.compile(torch.nn.Sequential(torch.nn.Conv2d(2, 2, 1), torch.nn.ReLU()))
        assert "torch._dynamo" not in sys.modules
        assert "tileconv" in torch.compiler.list_backends()
        with torch.autograd.profiler.profile() as profile:
            model(torch.ones(1, 2, 2, 2)).sum().backward()
        assert "tileconv::_activate" in {event.name for event in profile.function_events}
    """)


def test_dynamos_configuration_stays():
    before = torch._dynamo.config.get_config_copy()
    check(conv())
    assert torch._dynamo.config.get_config_copy() == before


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_bad_arguments():
    with pytest.raises(TypeError, match=r"model must be a torch.nn.Module, but got function"):
        tileconv.compile(step)
    with pytest.raises(ValueError, match=r"algorithm must be one of .* but got 'fast'"):
        tileconv.compile(conv(), "fast")
    with pytest.warns(UserWarning, match="it is scripted"):
        tileconv.compile(torch.jit.script(conv()))
