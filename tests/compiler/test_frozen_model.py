"""A frozen model as its callers see it: other inputs, threads, memory, saving and refusals."""

import copy
import dataclasses
import gc
import io
import math
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from compiled_models import Net, Residual, classifier, conv, maps, randomized
from test_frozen_layers import assert_same, bottleneck
from torch import nn

import tileconv
from launching import PYTHON, output_of
from tileconv._freezing.lookup import MOST_GRAPHS

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit", "error::torch.jit.TracerWarning")


def images(batch=1, height=20, width=20):
    return torch.randn(batch, 3, height, width)


def flatten_by_hand(self, x):
    return self.head(self.body(x).mean((2, 3), keepdim=True).view(x.size(0), -1))


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    body = nn.Sequential(
        conv(3, 32, stride=2), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(3, 1, 1),
        Residual(conv(32, 32), nn.BatchNorm2d(32)),
        bottleneck(nn.SiLU(), channels=32),
        conv(32, 64), nn.GroupNorm(4, 64),
    )  # fmt: skip
    return randomized(Net(flatten_by_hand, body=body, head=nn.Linear(64, 10))).eval()


@pytest.fixture(scope="module")
def frozen(network):
    return tileconv.freeze(network, images())


def test_the_model_stays_as_it_was_and_later_changes_do_not_reach_the_result():
    model, input = randomized(classifier().double()), maps()
    model[1].eval()
    twin, example, random_state = copy.deepcopy(model), input.clone(), torch.get_rng_state()
    frozen = tileconv.freeze(model, example)
    assert [m.training for m in model.modules()] == [m.training for m in twin.modules()]
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert torch.equal(example, input) and torch.equal(torch.get_rng_state(), random_state)
    for tensor in model.state_dict().values():
        tensor.zero_()
    assert_same(frozen.train(), twin.eval(), input)
    assert not frozen.training


@pytest.mark.parametrize("prepare", [tileconv.convert, tileconv.compile, tileconv.freeze])
def test_converted_compiled_and_frozen_models(prepare):
    model, input = randomized(classifier().double()).eval(), maps()
    frozen = tileconv.freeze(prepare(copy.deepcopy(model)), input)
    assert_same(frozen, model, input)
    assert "convolution + batch norm + add + ReLU" in tileconv.report(frozen, input)


def test_no_other_size_needs_a_capture_after_an_example_of_batch_one(network, frozen):
    for sizes in (1, 20, 20), (5, 33, 17), (16, 8, 40):
        assert_same(frozen, network, images(*sizes))
    assert len(frozen.graphs.captured) == 2  # For a batch of 1, and for all others.


def test_other_layouts_and_empty_batches(network):
    frozen = tileconv.freeze(network.body)
    for input in images(2).permute(0, 1, 3, 2), images(2).to(memory_format=torch.channels_last):
        torch.testing.assert_close(frozen(input), network.body(input), rtol=1e-4, atol=1e-4)
    assert tileconv.freeze(network.body[:5], images())(images(0)).shape == (0, 32, 10, 10)


def test_code_that_depends_on_sizes_gets_graphs_that_share_their_weights():
    def forward(self, x):
        return self.conv(x) if x.shape[2] % 2 else self.conv(x) + 1

    model = Net(forward, conv=conv(64, 64, 1)).eval()
    frozen = tileconv.freeze(model, torch.randn(2, 64, 3, 3).to(memory_format=torch.channels_last))
    packed = packed_bytes()
    for side in 4, 5, 6:
        input = torch.randn(2, 64, side, side).to(memory_format=torch.channels_last)
        assert_same(frozen, model, input)
    assert len(frozen.graphs.captured) == 2
    assert packed_bytes() == packed


def test_every_condition_on_the_sizes_counts_beside_one_that_has_alternatives():
    def forward(self, x):
        rows, columns = x.shape
        x = x + 1 if rows % 2 else x - 1
        return x * 2 if (rows > 4) | (columns > 4) else x / (rows // 3 + 1)

    frozen = tileconv.freeze(model := Net(forward))
    for sizes in (5, 5), (6, 5), (6, 2), (1, 5), (3, 3):
        assert_same(frozen, model, maps(*sizes))


def packed_bytes():
    gc.collect()
    return torch.ops.tileconv._frozen_memory()[0]


def test_what_is_kept_for_other_sizes_is_bounded_and_dies_with_the_model():
    before, layer = packed_bytes(), conv(64, 64)
    frozen = tileconv.freeze(layer, torch.randn(1, 64, 8, 8))
    for side in range(2, 60):
        frozen(torch.randn(1, 64, side, 61 - side // 2))
    transformed_bytes = 4 * layer.weight.nbytes * 1.1
    assert 0 < packed_bytes() - before <= 3 * transformed_bytes
    del frozen
    assert packed_bytes() == before


def test_graphs_for_changing_numbers_are_bounded():
    frozen = tileconv.freeze(Net(lambda self, x, factor: x * factor))
    with pytest.warns(UserWarning, match="Pass numbers that change as tensors"):
        for factor in [*range(MOST_GRAPHS + 1), 1.0, 0]:
            torch.testing.assert_close(
                frozen(torch.ones(2).int(), factor), torch.ones(2).int() * factor
            )
    assert len(frozen.graphs.captured) == MOST_GRAPHS


WARM_CALLS = """
import resource, statistics, torch, tileconv
from torch import nn
layers = [nn.Conv2d(3, 64, 3), nn.MaxPool2d(2, 1), nn.GroupNorm(4, 64), nn.Conv2d(64, 8, 3, 8)]
input = torch.randn(3, 3, 256, 256)  # Maps of 50 MB, which glibc would map afresh each time.
frozen = tileconv.freeze(nn.Sequential(*layers), input)
faults = []
for _ in range(9):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    frozen(input)
    faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
print(statistics.median(faults))  # A thread touches its scratch in whichever call first needs it.
"""


def test_a_warm_call_takes_no_fresh_pages():
    assert int(output_of(*PYTHON, "-c", WARM_CALLS)) < 20  # Python's own heap may grow a little.


def test_results_are_not_overwritten_by_later_calls():
    layer, inputs = conv(4, 1).eval(), [maps(dtype=torch.float32) for _ in range(4)]
    frozen = tileconv.freeze(layer, inputs[0])
    results = [frozen(input) for input in inputs]
    del frozen
    torch.testing.assert_close(results, [layer(input) for input in inputs])


def test_the_same_bits_on_any_number_of_threads(frozen):
    input, threads, results = images(3, 64, 56), torch.get_num_threads(), []
    try:
        for count in 1, 2, 3, 16:
            torch.set_num_threads(count)
            results.append(frozen(input))
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(result, results[0]) for result in results)


def test_several_threads_call_it_at_once_from_its_first_call_on(network, frozen):
    inputs = [images(1 + n % 3, 10 + n % 23, 12) for n in range(120)]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(tileconv.freeze(network), inputs))
    assert all(map(torch.equal, results, map(frozen, inputs)))


def test_keywords_and_nested_inputs_and_results():
    class Model(nn.Linear):
        def forward(self, pair, *, extra=None, name="none"):
            output = super().forward(pair[0]) + extra["added"]
            return {"output": output, "same": (pair[1], output), "name": name, "rows": len(output)}

    model = Model(4, 4)
    frozen = tileconv.freeze(model)
    for rows in 2, 3:
        pair, extra = (torch.randn(rows, 4), torch.randn(1)), {"added": torch.randn(4)}
        found, expected = (m(pair, extra=extra, name="x") for m in (frozen, model))
        assert found.pop("name") == expected.pop("name")
        torch.testing.assert_close(found, expected)
        assert found["same"][0] is pair[1]


def test_writes_to_inputs_and_buffers_happen_as_in_eager_code():
    def forward(self, x):
        self.norm.running_mean += 1
        return self.norm(self.conv(x.mul_(2)))

    model = randomized(Net(forward, conv=conv(), norm=nn.BatchNorm2d(4)).double()).eval()
    frozen = tileconv.freeze(model, maps())
    for own in maps(), maps(2, 4, 6, 10)[..., ::2]:
        eager = own.clone()
        torch.testing.assert_close(frozen(own), model(eager))
        assert torch.equal(own, eager)


def test_a_buffer_that_only_some_calls_write():
    def forward(self, x, update):
        if update:
            self.norm.running_mean.copy_(x.mean(0))
        return x - self.norm.running_mean * 2

    model = Net(forward, norm=nn.BatchNorm1d(3))
    frozen = tileconv.freeze(model)
    for update in False, True, False, True, False:
        input = torch.randn(2, 3)
        torch.testing.assert_close(frozen(input, update), model(input, update))


def pooled_and_squeezed(self, x):
    features = F.adaptive_avg_pool2d(self.conv(x), 1).squeeze()
    return features.view(features.size(0), -1) / features.dim()


@pytest.mark.parametrize("batch", [1, 2])
def test_code_that_treats_a_size_of_one_in_its_own_way(batch):
    model = Net(pooled_and_squeezed, conv=conv(3, 4))
    frozen = tileconv.freeze(model, images(batch))
    for other in 1, 3:
        assert_same(frozen, model, images(other))
    with pytest.warns(torch.jit.TracerWarning, match="Trace a batch of 2"):
        assert_same(torch.jit.trace(frozen, images()), model, images())


def arithmetic_on_sizes(self, x):
    height, width = x.shape[2:]
    x = F.pad(x, (0, max(math.ceil(width / 4) * 4 - width, 0)))
    x = self.conv(x)[..., : min(width, 10)].permute(0, 2, 3, 1).reshape(len(x), -1, height, 2)
    return F.adaptive_avg_pool2d(x, (height // 2, 1))


def test_a_trace_follows_arithmetic_on_sizes():
    model = Net(arithmetic_on_sizes, conv=conv(3, 4))
    module = torch.jit.trace(tileconv.freeze(model, images(1, 8, 9)), images(1, 8, 9))
    input = images(3, 12, 14)
    torch.testing.assert_close(module(input), model(input))


def recurrent(self, x):
    return self.rnn(self.conv(x).flatten(2).transpose(1, 2))[0] / self.root


def set_up_once(self, x):
    if not self.ready:
        with threading.Lock():
            self.ready = True
    return self.conv(x)


def test_models_that_dynamo_needs_help_with():
    models = [
        Net(recurrent, conv=conv(3, 4), rnn=nn.LSTM(4, 2, batch_first=True), root=np.sqrt(2)),
        Net(set_up_once, conv=conv(3, 4), ready=False),
        nn.Sequential(tileconv.freeze(conv(3, 4)), nn.ReLU()),
    ]
    for model in models:
        input = images(3, 4, 5)
        torch.testing.assert_close(tileconv.freeze(model, images(2, 4, 4))(input), model(input))


def test_a_constant_that_is_returned_or_random_is_made_anew():
    model = Net(lambda self, x: (self.conv.bias * 2, x + torch.randn(5)), conv=conv())
    frozen, input = tileconv.freeze(model), maps(dtype=torch.float32)
    first, second = frozen(input), frozen(input)
    first[0].zero_()
    assert torch.equal(second[0], model.conv.bias * 2)
    assert not torch.equal(first[1], second[1])


def test_a_cache_that_the_first_call_fills():
    def forward(self, x):
        if self.width != x.shape[-1]:
            self.width, self.ramp = x.shape[-1], torch.arange(x.shape[-1])
        return x + self.ramp

    model = Net(forward, width=None, ramp=None)
    frozen = tileconv.freeze(model, maps(2, 3))
    for width in 3, 5, 3:
        assert_same(frozen, model, maps(2, width))


def test_casting_it_and_the_callers_modes(network):
    with torch.inference_mode():
        frozen = tileconv.freeze(network, images())
        assert_same(frozen, network, images())
    assert not frozen(images()).is_inference()
    assert frozen.cpu().float().graphs.captured
    assert_same(frozen.double(), copy.deepcopy(network).double(), images().double())


def test_the_algorithm():
    layer, input = conv(32, 32), torch.randn(1, 32, 24, 24)
    auto, direct = (tileconv.freeze(layer, input, algorithm=name) for name in ("auto", "direct"))
    assert not torch.equal(auto(input), direct(input))
    with tileconv.algorithm("direct"):
        assert torch.equal(auto(input), direct(input))


def test_as_the_backbone_of_a_model_that_is_trained(frozen):
    model = nn.Sequential(frozen, nn.Linear(10, 2)).train()
    for wrapped in model, tileconv.compile(copy.copy(model)):
        model.zero_grad()
        wrapped(images(2)).sum().backward()
        assert model[1].weight.grad.any()


def reloaded(save, load):
    file = io.BytesIO()
    save(file)
    return load(io.BytesIO(file.getvalue())), len(file.getvalue())


def traced(frozen):
    module = torch.jit.trace(frozen, images())
    return reloaded(lambda file: torch.jit.save(module, file), torch.jit.load)


def exported(frozen):
    any_size = torch.export.Dim.DYNAMIC
    sizes = (({0: any_size, 2: any_size, 3: any_size},),)
    program = torch.export.export(frozen, (images(2, 24, 28),), dynamic_shapes=sizes)
    return reloaded(
        lambda f: torch.export.save(program, f), lambda f: torch.export.load(f).module()
    )


@pytest.mark.parametrize("save", [traced, exported])
def test_a_saved_model_has_the_same_bits_and_each_weight_once(network, frozen, save):
    loaded, size = save(frozen)
    for input in images(3, 32, 18), images(2, 16, 16), images(4, 16, 16):
        assert torch.equal(loaded(input), frozen(input))
    assert size < 1.5 * sum(parameter.nbytes for parameter in network.parameters())
    with pytest.raises(RuntimeError, match="a frozen model has no gradients"):
        loaded(images(2).requires_grad_())


def test_an_export_refuses_sizes_for_which_its_graph_is_wrong():
    model = nn.Sequential(Net(lambda self, x: x + 1 if len(x) > 4 else x - 1))
    frozen, sizes = tileconv.freeze(model, maps(2, 3)), {"input": {0: torch.export.Dim.AUTO}}
    module = torch.export.export(frozen, (maps(3, 3),), dynamic_shapes=sizes).module()
    assert_same(module, model, maps(4, 3))
    with pytest.raises((RuntimeError, AssertionError)):
        module(maps(5, 3))
    with pytest.raises(RuntimeError, match="call it with them once before"):
        torch.jit.trace(frozen, maps(5, 3))


def test_copies_and_pickles(frozen):
    input = images()
    for twin in copy.deepcopy(frozen), pickle.loads(pickle.dumps(frozen)):
        assert torch.equal(twin(input), frozen(input))


def test_a_weight_that_was_changed_is_packed_again():
    weight, bias, input = torch.randn(16, 8), torch.randn(16), torch.randn(3, 8)
    for change in weight.neg_, bias.neg_, lambda: weight.set_(torch.randn(16, 8)), lambda: None:
        found = torch.ops.tileconv._frozen_linear(input, weight, bias, None, "none", 0.0)
        torch.testing.assert_close(found, torch.nn.functional.linear(input, weight, bias))
        change()


def test_asked_for_a_gradient(frozen):
    input = images().requires_grad_()
    with pytest.raises(RuntimeError, match=r"no gradients, but its input of size \(1, 3, 20, 20\)"):
        frozen(input)
    with torch.no_grad():
        assert not frozen(input).requires_grad
    with torch.autograd.forward_ad.dual_level(), pytest.raises(RuntimeError, match="no gradients"):
        frozen(torch.autograd.forward_ad.make_dual(images(), images()))


@dataclasses.dataclass
class Unknown:
    value: torch.Tensor


def count(self, x):
    self.calls += 1
    return x * self.calls


def difference(self, x):
    change, self.last = x - self.last, x
    return change


def stream(self, x):
    joined, self.last = torch.cat([self.last, x], 3), x[..., -5:]
    return joined


def remember(self, x):
    self.last = self.last + x
    return self.last


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda self, x: x if x.sum() > 0 else -x, r"test_frozen_model.py:\d+, `.*x.sum\(\) > 0"),
        (count, "each call changes what the next one does"),
        (difference, "each call changes what the next one does"),
        (stream, "each call changes what the next one does"),
        (remember, "each call changes what the next one does"),
        (lambda self, x: Unknown(x + 1), "it returns a Unknown"),
    ],
)
def test_a_model_that_it_cannot_capture(forward, reason):
    with pytest.raises(RuntimeError, match=f"can't capture this Net as one graph: .*{reason}"):
        tileconv.freeze(Net(forward, calls=0, last=maps()), maps())


def test_a_copy_that_still_reaches_the_model_is_refused_before_it_runs():
    model = nn.BatchNorm2d(4).double()
    forward = model.forward
    model.forward = lambda input: forward(input)
    with pytest.raises(RuntimeError, match="its copy still reaches the model itself"):
        tileconv.freeze(model, maps())
    assert not model.running_mean.any() and not model.num_batches_tracked


def test_a_hook_that_stores_a_tensor_is_named():
    layer, stored = conv().double(), {}
    layer.register_forward_hook(lambda layer, inputs, output: stored.update(output=output))
    with pytest.warns(UserWarning, match="stores a tensor that it does not return"):
        tileconv.freeze(nn.Sequential(layer, nn.ReLU()), maps())


def test_bad_arguments(network, frozen):
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module, but got str"):
        tileconv.freeze("model")
    with pytest.raises(ValueError, match="but got 'fast'"):
        tileconv.freeze(network, algorithm="fast")
    with pytest.raises(TypeError, match="must not be scripted"):
        tileconv.freeze(torch.jit.script(conv()))
    with pytest.raises(ValueError, match="lazy layers"):
        tileconv.freeze(nn.LazyLinear(3), maps())
    with pytest.raises(TypeError, match=r"one by one: freeze\(model, \*inputs\)"):
        tileconv.freeze(conv(), (maps(),))
    with pytest.raises(TypeError, match="but got a Identity"):
        frozen(nn.Identity())  # Hashable, and may hold tensors that change.
    with pytest.raises(TypeError, match="but got a ndarray"):
        frozen(images().numpy())
    with pytest.raises(RuntimeError, match="to have 3 channels, but got 5"):
        frozen(torch.randn(1, 5, 20, 20))
