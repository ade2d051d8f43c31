"""What `freeze` folds and fuses, against the eager model in eval mode."""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from compiled_models import Net, Residual, conv, maps, operators_run, ours_in, randomized
from test_random_graphs import SHAPE, draw
from torch import nn

import tileconv
from operator_checks import notes_of

SEEDS = range(*map(int, os.environ.get("GRAPH_SEEDS", "0:10").split(":")))
TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-5, torch.bfloat16: 6e-2, torch.float16: 1e-2}


def assert_same(frozen, model, *inputs):
    with torch.no_grad():
        expected = model(*(input.clone() for input in inputs))
    found = frozen(*(input.clone() for input in inputs))
    tolerance = TOLERANCES[inputs[0].dtype]
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    if torch.is_tensor(found):
        for size, own, eager in zip(found.shape, found.stride(), expected.stride(), strict=True):
            assert own == eager or size == 1


def check(model, *inputs):
    """Returns the operators of ours that a call runs, with their counts."""
    inputs = inputs or [maps()]
    model = randomized(model.to(inputs[0].dtype)).eval()
    frozen = tileconv.freeze(model, *inputs)
    assert_same(frozen, model, *inputs)
    with operators_run() as counts:
        frozen(*inputs)
    return ours_in(+counts)


def bottleneck(activation, kernel=3, stride=1, channels=16):
    wide = 3 * channels
    return nn.Sequential(
        conv(channels, wide, 1, bias=False), nn.BatchNorm2d(wide), activation,
        conv(wide, wide, kernel, stride=stride, groups=wide), nn.BatchNorm2d(wide), activation,
        conv(wide, channels, 1), nn.BatchNorm2d(channels),
    )  # fmt: skip


@pytest.mark.parametrize(
    ("layer", "norm", "sizes"),
    [
        (conv(4, 6, bias=False), nn.BatchNorm2d(6), (2, 4, 6, 5)),
        (conv(4, 6, groups=2, stride=2), nn.BatchNorm2d(6, affine=False), (2, 4, 6, 5)),
        (conv(4, 4, 4, padding="same", dilation=(1, 3)), nn.BatchNorm2d(4), (2, 4, 6, 5)),
        (nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), nn.BatchNorm2d(6), (2, 4, 6, 5)),
        (nn.Conv1d(4, 6, 5, 2), nn.BatchNorm1d(6), (2, 4, 20)),
        (nn.Conv3d(4, 6, 2), nn.InstanceNorm3d(6, track_running_stats=True), (2, 4, 3, 4, 5)),
        (nn.Linear(4, 6), nn.BatchNorm1d(6), (3, 4)),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_a_norm_with_running_statistics_is_folded(layer, norm, sizes):
    [(name, count)] = check(nn.Sequential(layer, norm, nn.ReLU()), maps(*sizes)).items()
    assert name.startswith("_frozen") and count == 1


def test_a_norm_across_another_axis_than_the_features_is_not_folded():
    counts = check(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), maps(2, 4, 4))
    assert counts == {"_frozen_linear": 1, "_norm": 1}


def test_a_result_with_a_second_user_keeps_its_own_values():
    def forward(self, x):
        y = self.conv(x)
        return self.norm(y).relu() * y

    assert check(Net(forward, conv=conv(), norm=nn.BatchNorm2d(4)))["_norm"] == 1


def test_a_result_that_one_fused_node_reads_twice_keeps_its_own_values():
    def forward(self, x):
        scale = self.norm.weight[:, None, None]
        functions = [
            lambda y: y + self.norm(y),
            lambda y: (self.norm(y) + y).relu(),
            lambda y: y * scale + y,
            lambda y: (y + y).relu(),
            lambda y: y * y,
            lambda y: y + self.depthwise(y),
        ]
        return [function(self.conv(x)) for function in functions]

    layers = {"conv": conv(kernel=1), "norm": nn.BatchNorm2d(4), "depthwise": conv(groups=4)}
    for dtype in torch.float32, torch.float64:
        check(Net(forward, **layers), maps(dtype=dtype))


def test_scales_and_shifts_by_hand_are_folded_and_others_are_not():
    def forward(self, x):
        scale = (self.norm.weight * self.norm.running_var.rsqrt()).reshape(1, -1, 1, 1)
        return (self.conv(x) * scale + self.norm.bias[:, None, None]).relu()

    def along_width(self, x):
        return self.conv(x) * self.norm.weight + self.norm.bias

    layers = {"conv": conv(), "norm": nn.BatchNorm2d(4)}
    assert check(Net(forward, **layers)) == {"_frozen_convolution": 1}
    assert "_activate" in check(Net(along_width, **layers), maps(2, 4, 4, 4))


@pytest.mark.filterwarnings("ignore:`torch.nn.utils.weight_norm`")
@pytest.mark.parametrize(
    "derive",
    [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm, nn.utils.spectral_norm],
)
def test_derived_weights_are_computed_once(derive):
    assert check(nn.Sequential(derive(conv().double()), nn.ReLU())) == {"_frozen_convolution": 1}


def test_a_weight_that_follows_from_the_input_is_not_frozen():
    model = Net(lambda self, x: F.conv2d(x, self.conv.weight * x.mean()), conv=conv())
    assert "convolution" in check(model)


def test_one_layer_before_two_norms():
    def forward(self, x):
        return self.first(self.conv(x)) + self.second(self.conv(x.flip(2))) + self.conv(x)

    model = Net(forward, conv=conv(), first=nn.BatchNorm2d(4), second=nn.BatchNorm2d(4))
    assert check(model) == {"_frozen_convolution": 3}


ACTIVATIONS = [
    nn.ReLU(inplace=True), nn.ReLU6(), nn.LeakyReLU(0.2), nn.SiLU(), nn.GELU(), nn.GELU("tanh"),
    nn.Hardswish(), nn.Sigmoid(), nn.Hardsigmoid(),
]  # fmt: skip


def test_every_activation_in_every_kind_of_store():
    def forward(self, x):
        x = self.first(x) * 3.0
        return [
            [act(self.dense(x) + x), act(self.pointwise(x) + x), act(self.depthwise(x))]
            for act in self.activations
        ]

    layers = {"first": conv(32, 32), "dense": conv(32, 32), "pointwise": conv(32, 32, 1)}
    layers |= {"depthwise": conv(32, 32, groups=32), "activations": nn.ModuleList(ACTIVATIONS)}
    counts = check(Net(forward, **layers), maps(2, 32, 16, 16, dtype=torch.float32))
    assert counts == {"_frozen_convolution": 1 + 3 * len(ACTIVATIONS)}


@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), (5, 2), (4, 3)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_an_expansion_runs_with_its_depthwise_layer(kernel, stride, layout):
    input = maps(2, 16, 9, 11, dtype=torch.float32).contiguous(memory_format=layout)
    counts = check(bottleneck(nn.SiLU(), kernel, stride), input)
    assert counts == {"_frozen_expansion": 1, "_frozen_convolution": 1}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_types(dtype):
    model = nn.Sequential(bottleneck(nn.ReLU6()), Residual(conv(16, 16), nn.BatchNorm2d(16)))
    assert check(model, maps(2, 16, 6, 5, dtype=dtype)) == {"_frozen_convolution": 4}


def test_autocast_gets_a_graph_of_its_own():
    model = randomized(nn.Sequential(bottleneck(nn.ReLU()), nn.Flatten(2), nn.Linear(30, 3))).eval()
    input = maps(2, 16, 6, 5, dtype=torch.float32)
    frozen = tileconv.freeze(model, input)
    with torch.autocast("cpu"), torch.no_grad():
        torch.testing.assert_close(frozen(input), model(input), rtol=0.05, atol=0.05)
    assert_same(frozen, model, input)


def test_what_is_added_may_broadcast_at_other_sizes_than_the_example():
    def forward(self, x):
        pooled = F.adaptive_avg_pool2d(x, 1)
        return (self.conv(pooled) + x[:1]).relu() + (self.norm(x) + self.conv(x[:1])).relu()

    model = randomized(Net(forward, conv=conv(), norm=nn.GroupNorm(2, 4)).double()).eval()
    frozen = tileconv.freeze(model, maps(1, 4, 1, 1))
    for sizes in (1, 4, 1, 1), (3, 4, 1, 1), (3, 4, 5, 2):
        assert_same(frozen, model, maps(*sizes))


def test_flat_and_non_finite_inputs_pass_the_store_as_in_eager_code():
    model = randomized(Residual(conv(32, 32), nn.BatchNorm2d(32))).eval()
    input = maps(1, 32, 24, 24, dtype=torch.float32)
    frozen = tileconv.freeze(model, input)
    input[:, :, :12] = input[:, :, :1, :1]
    assert_same(frozen, model, input)
    assert frozen(input)[0, :, 1:11, 1:-1].std((1, 2)).eq(0).all()
    input[0, 0, 20, 20] = float("nan")
    assert_same(frozen, model, input)


def run_random_program(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    while True:
        program = randomized(draw(rng).double()).eval()
        program.hooked = []
        input = maps(*SHAPE)
        if any(word in program.source for word in ("graph_break", "dropout", "randn")):
            continue
        try:
            with torch.no_grad():
                program(input.clone())
        except RuntimeError:
            continue
        try:
            frozen = tileconv.freeze(program, input)
            for _ in range(2):
                assert_same(frozen, program, maps(*SHAPE))
        except Exception as error:
            raise AssertionError(f"seed {seed}:\n{program.source}\n{program}") from error
        return tileconv.report(frozen, input)


@pytest.mark.filterwarnings("ignore:.*stores a tensor")
def test_random_programs():
    assert "convolution + " in "".join(map(run_random_program, SEEDS))


@pytest.mark.parametrize(
    ("function", "is_spare"),
    [
        (lambda m, x, y: m.b(m.b(y)) + y, True),
        (lambda m, x, y: m.b(y) + y, False),
        (lambda m, x, y: m.b(m.b(y)) + x, False),
        (lambda m, x, y: (m.b(m.b(y)) + y, y), False),
        (lambda m, x, y: (m.b(m.b(y)) + y, y[:, :3] * 2), False),
        (lambda m, x, y: (m.b(y) + m.b(m.b(y)).relu(), m.b(m.b(y)) + y, m.b(y)), True),
    ],
)
def test_a_result_takes_the_place_of_a_residual_that_nobody_needs(function, is_spare):
    model = Net(lambda m, x: function(m, x, m.a(x)), a=conv(16, 16, 1), b=conv(16, 16, 1))
    model = model.eval().to(memory_format=torch.channels_last)
    input = maps(1, 16, 6, 5, dtype=torch.float32).contiguous(memory_format=torch.channels_last)
    frozen = tileconv.freeze(model, input)
    for form in frozen, torch.jit.trace(frozen, input):
        for _ in range(3):
            assert_same(form, model, input)
    before = input.clone()
    assert ("residual overwritten" in notes_of(lambda: frozen(input))) == is_spare
    assert torch.equal(input, before)
