"""Checks of a fused operator, given as a function of its tensors."""

import torch

from conv_cases import output_and_gradients
from tileconv import _C


def notes_of(call):
    """What our kernels say that they ran."""
    return set(_C.observe(call).notes)


def saved_bytes(call):
    sizes = []

    def pack(tensor):
        sizes.append(tensor.nbytes)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        call()
    return sum(sizes)


def assert_derivatives_hold(function, *tensors, batched=True):
    leaves = [tensor.double().requires_grad_() for tensor in tensors]
    options = {"fast_mode": True, "check_batched_grad": batched}
    assert torch.autograd.gradcheck(function, leaves, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(lambda *x: function(*x).sin(), leaves, **options)
    # gradgradcheck holds the gradient under create_graph to nothing but itself.
    plain, differentiable = (
        torch.autograd.grad(function(*leaves).sin().sum(), leaves, create_graph=create_graph)
        for create_graph in (False, True)
    )
    torch.testing.assert_close(differentiable, plain)


def assert_same_bits_on_any_threads(function, *tensors):
    upstream = torch.randn_like(function(*tensors))
    results, before = [], torch.get_num_threads()
    try:
        for threads in 1, 2, 3, 16:
            torch.set_num_threads(threads)
            notes = notes_of(
                lambda: results.append(output_and_gradients(function, tensors, upstream))
            )
            assert ("second thread" in notes) == (threads > 1)
    finally:
        torch.set_num_threads(before)
    for others in results[1:]:
        assert all(map(torch.equal, others, results[0]))
