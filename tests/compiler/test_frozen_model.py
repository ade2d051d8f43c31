"""A frozen model as its callers see it: other inputs, threads and memory."""

import copy
import gc
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from compiled_models import Net, classifier, conv, images, maps, randomized
from test_frozen_layers import assert_same
from torch import nn

import tileconv
from launching import PYTHON, output_of
from tileconv._freezing.lookup import MOST_GRAPHS

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit", "error::torch.jit.TracerWarning")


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


def test_a_warm_call_is_not_mistaken_for_another_of_the_same_sizes():
    model = nn.Sequential(nn.ReLU(inplace=True), conv(3, 16)).eval()
    frozen, layout = tileconv.freeze(model), torch.channels_last
    makers = images, lambda: images().to(memory_format=layout), lambda: images().transpose(2, 3)
    for make in makers * 2:
        input = make()
        twin = input.clone()
        found, expected = frozen(input), model(twin)
        torch.testing.assert_close(found, expected)
        assert torch.equal(input, twin)
    with torch.autocast("cpu"):
        assert frozen(images()).dtype == torch.bfloat16
    with pytest.raises(RuntimeError, match="no gradients"):
        frozen(images().requires_grad_())
    with pytest.raises(TypeError, match="takes dense tensors"):
        frozen(images().to_sparse())


def test_neighbouring_layers_keep_the_results_that_others_read():
    def forward(self, x):
        first = self.first(x)
        second = self.second(first)
        third = self.third(second) + first
        return first, self.second(third.sin()) + second, third

    model = Net(forward, first=conv(3, 16), second=conv(16, 16), third=conv(16, 16, 1)).eval()
    assert_same(tileconv.freeze(model, images()), model, images(2))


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
