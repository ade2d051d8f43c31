"""What `freeze` and a frozen model refuse, and how they say so."""

import dataclasses

import pytest
import torch
from compiled_models import Net, conv, images, maps
from torch import nn

import tileconv

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit", "error::torch.jit.TracerWarning")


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
        (
            lambda self, x: x if x.sum() > 0 else -x,
            r"refusals.py:\d+, `.*x.sum\(\) > 0",
        ),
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
