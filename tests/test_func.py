"""torch.func and forward-mode AD give stock's derivatives, by every road to the operator."""

import itertools

import pytest
import torch
from torch import func
from torch.autograd import forward_ad

import tileconv
from conv_cases import Case
from conv_models import FORWARD, assert_close, images, running_only_ours, twins

CASES = [
    Case((2, 4, 5, 4), (6, 2, 2, 3), stride=(2, 1), padding=1, groups=2),
    Case((2, 4, 3), (4, 3, 3), stride=2, padding=1, groups=2, transposed=True),
]
ALL = (0, 1, 2)


def through_operator(case):
    return lambda *tensors: torch.ops.tileconv.convolution(
        *tensors, *case.operator_arguments, "tiled"
    )


ROADS = {
    "function": lambda case: case.ours,
    "ConvFunction": lambda case: (
        lambda *t: tileconv.ConvFunction.apply(*t, *case.operator_arguments)
    ),
    "operator": through_operator,
    "traced": lambda case: torch.jit.trace(through_operator(case), case.tensors()),
}


def loss(conv):
    return lambda *tensors: conv(*tensors).sin().sum()


def along_cosines(function):
    return lambda *tensors: func.jvp(function, tensors, tuple(t.cos() for t in tensors))[1]


def dual(conv, tensors, which):
    with forward_ad.dual_level():
        duals = [
            forward_ad.make_dual(t, t.cos()) if i in which else t for i, t in enumerate(tensors)
        ]
        return forward_ad.unpack_dual(conv(*duals)).tangent


def batched_backward(conv, tensors):
    leaves = [tensor.clone().requires_grad_() for tensor in tensors]
    output = conv(*leaves)
    upstream = torch.stack([output.sin(), output.cos()])
    return torch.autograd.grad(output, leaves, upstream, is_grads_batched=True)


TRANSFORMS = {
    "grad": lambda conv, t: func.grad(loss(conv), ALL)(*t),
    "jvp": lambda conv, t: along_cosines(conv)(*t),
    "jacrev": lambda conv, t: func.jacrev(conv, ALL)(*t),
    "jacfwd": lambda conv, t: func.jacfwd(conv, ALL)(*t),
    "hessian": lambda conv, t: func.hessian(loss(conv), ALL)(*t),
    "jacrev of jacrev": lambda conv, t: func.jacrev(func.jacrev(loss(conv), ALL), ALL)(*t),
    "jacfwd of jacfwd": lambda conv, t: func.jacfwd(func.jacfwd(loss(conv), ALL), ALL)(*t),
    "jacrev of jacfwd": lambda conv, t: func.jacrev(func.jacfwd(loss(conv), ALL), ALL)(*t),
    "third order": lambda conv, t: func.jacfwd(func.jacfwd(func.grad(loss(conv)), 1), 2)(*t),
    "dual input": lambda conv, t: dual(conv, t, [0]),
    "dual bias": lambda conv, t: dual(conv, t, [2]),
    "dual all": lambda conv, t: dual(conv, t, ALL),
    "batched backward": batched_backward,
    "jvp thrice": lambda conv, t: along_cosines(along_cosines(along_cosines(conv)))(*t),
}


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
@pytest.mark.parametrize("road", ROADS)
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_transforms(device, case, road, transform):
    tensors = tuple(tensor.detach() for tensor in case.tensors(torch.float64, device))
    conv = ROADS[road](case)
    with running_only_ours(FORWARD):
        ours = transform(conv, tensors)
    torch.testing.assert_close(ours, transform(case.stock, tensors))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
@pytest.mark.parametrize("dims", list(itertools.product([None, 0, -1], [None, 1], [None, 0]))[1:])
def test_vmap_over_any_operands(device, case, dims):
    tensors = [
        tensor if dim is None else torch.stack([tensor, tensor.sin(), tensor.cos()], dim)
        for tensor, dim in zip(case.tensors(torch.float64, device), dims, strict=True)
    ]

    def results(conv):
        output = func.vmap(conv, dims)(*tensors)
        inside = func.vmap(func.grad(loss(conv), ALL), dims)(*tensors)
        return output, inside, torch.autograd.grad(output.sin().sum(), tensors)

    torch.testing.assert_close(results(case.ours), results(case.stock))


def test_per_sample_gradients(device):
    def gradients(model, batch):
        def sample_loss(parameters, sample):
            return func.functional_call(model, parameters, sample).square().sum()

        return func.vmap(func.grad(sample_loss), (None, 0))(dict(model.named_parameters()), batch)

    (stock, ours), batch = twins(device=device), images(3, device=device)
    with running_only_ours():
        results = gradients(ours, batch)
    assert_close(results, gradients(stock, batch))


def test_transforms_under_autocast(device):
    case = CASES[0]
    input, weight, bias = case.tensors(device=device)
    with torch.autocast(device, torch.bfloat16):
        expected = case.ours(input, weight, bias)
        mapped = func.vmap(case.ours, (0, None, None))(input, weight, bias)
        gradient = func.grad(lambda w: case.ours(input, w, bias).sum())(weight)
        _, tangent = func.jvp(lambda x: case.ours(x, weight), (input,), (input,))
        assert torch.equal(tangent, case.ours(input, weight))
    assert mapped.dtype == torch.bfloat16
    assert torch.equal(mapped, expected)
    assert torch.equal(gradient, torch.autograd.grad(expected.sum(), weight)[0])


def test_compiled_per_sample_gradients():
    case = CASES[0]
    tensors = [tensor.detach() for tensor in case.tensors()]

    def per_sample(conv):
        return func.vmap(func.grad(lambda x, w, b: conv(x, w, b).sin().sum(), 1), (0, None, None))

    def ours(input, weight, bias):
        return tileconv.conv2d(input, weight, bias, (2, 1), 1, 1, 2)

    compiled = torch.compile(per_sample(ours), fullgraph=True, backend="aot_eager")
    assert_close(compiled(*tensors), per_sample(case.stock)(*tensors))
