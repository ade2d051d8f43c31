"""Pretrained models from Hugging Face, converted or compiled. Run `make test-pretrained`."""

import copy

import numpy as np
import pytest
import torch

import tileconv
from conv_models import running_only_ours

pytestmark = pytest.mark.download


def warble(seconds):
    time = np.arange(16000 * seconds) / 16000
    tone = np.sin(2 * np.pi * 200 * time + 40 * np.sin(2 * np.pi * 3 * time))
    return (0.3 * tone + 0.01 * np.random.default_rng(0).normal(size=time.size)).astype("float32")


def resnet(transformers):
    import matplotlib.cbook
    import PIL.Image

    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    photo = PIL.Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg")).resize((224, 224))
    pixels = (torch.tensor(np.array(photo)).permute(2, 0, 1) / 255 - 0.45) / 0.225
    batch = torch.stack([pixels, pixels.flip(2)])
    return model, {"pixel_values": batch, "labels": torch.tensor([1, 2])}


def whisper(transformers):
    name = "openai/whisper-tiny"
    processor = transformers.WhisperProcessor.from_pretrained(name)
    batch = processor(warble(3), sampling_rate=16000, text="A warble.", return_tensors="pt")
    return transformers.WhisperForConditionalGeneration.from_pretrained(name), batch


def wav2vec2(transformers):
    name = "facebook/wav2vec2-base-960h"
    processor = transformers.Wav2Vec2Processor.from_pretrained(name)
    batch = processor(warble(2), sampling_rate=16000, text="A WARBLE", return_tensors="pt")
    return transformers.Wav2Vec2ForCTC.from_pretrained(name), batch


def gradients(model, batch):
    model.zero_grad()
    output = model(**batch)
    output.loss.backward()
    return output, torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def fine_tuning_losses(model, batch):
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-5), []
    for _ in range(4):
        losses.append(gradients(model, batch)[0].loss.item())
        optimizer.step()
    return losses


def relative_error(ours, exact):
    return ((ours - exact).norm() / exact.norm()).item()


@pytest.mark.filterwarnings("error:tileconv")
@pytest.mark.parametrize("load", [resnet, whisper, wav2vec2])
def test_predictions_gradients_and_fine_tuning(load):
    import transformers

    stock, batch = load(transformers)
    ours = tileconv.convert(copy.deepcopy(stock))
    with running_only_ours():
        output, gradient = gradients(ours, batch)
    stock_output, stock_gradient = gradients(stock, batch)
    assert torch.equal(output.logits.argmax(-1), stock_output.logits.argmax(-1))
    assert relative_error(output.logits, stock_output.logits) < 1e-4
    # A unit that rounding moves across a ReLU's corner changes the gradient by far more.
    assert relative_error(gradient, stock_gradient) < 1e-2

    losses = fine_tuning_losses(ours, batch)
    assert losses[-1] < losses[0]
    assert losses == pytest.approx(fine_tuning_losses(stock, batch), rel=1e-2)
    stock.load_state_dict(ours.state_dict())


@pytest.mark.filterwarnings("error:tileconv")
@pytest.mark.parametrize("training", [True, False], ids=["training", "frozen norms"])
def test_a_compiled_resnet_fine_tunes_as_stock_does(training):
    import transformers

    stock, batch = resnet(transformers)
    # Left to the first call, this would have the second captured anew.
    stock.config.problem_type = "single_label_classification"
    ours = tileconv.compile(copy.deepcopy(stock.train(training)))
    gradients(ours, batch)  # Capturing runs torch's operators, on fakes.
    norm = "tileconv::_linked_norm" if training else "tileconv::_norm"
    with running_only_ours(norm, "tileconv::_max_pool", "tileconv::_linear"):
        output, gradient = gradients(ours, batch)
    wide_batch = {**batch, "pixel_values": batch["pixel_values"].double()}
    wide = tileconv.compile(copy.deepcopy(stock).double())
    gradients(stock.double(), wide_batch)  # Its buffers must move as often as ours.
    stock_output, stock_gradient = gradients(stock, wide_batch)
    assert torch.equal(output.logits.argmax(-1), stock_output.logits.argmax(-1))
    assert relative_error(output.logits, stock_output.logits) < 1e-4
    # With the batch's statistics, the pixels' last bits move any float32 gradient by up to 4%,
    # stock's too. Only float64 can tell a small fault from that.
    assert relative_error(gradient, stock_gradient) < (1e-1 if training else 1e-2)
    assert relative_error(gradients(wide, wide_batch)[1], stock_gradient) < 1e-10

    losses = fine_tuning_losses(ours, batch)
    assert losses[-1] < losses[0]
    assert losses == pytest.approx(fine_tuning_losses(stock, wide_batch), rel=1e-2)
    for (name, buffer), expected in zip(ours.named_buffers(), stock.buffers(), strict=True):
        assert relative_error(buffer.double() + 1, expected.double() + 1) < 1e-2, name


@pytest.mark.filterwarnings("error:.*frozen", "ignore:`torch.jit")
@pytest.mark.parametrize("load", [resnet, whisper, wav2vec2])
def test_frozen_predictions(load):
    import transformers

    stock, batch = load(transformers)
    input = batch[stock.main_input_name]
    part = stock.model.encoder if load is whisper else stock
    frozen = tileconv.freeze(part, input[:1])
    # Whisper takes one length alone.
    for other in input, torch.cat([input, input.flip(-1)])[..., : None if load is whisper else -20]:
        with running_only_ours("tileconv::_frozen_convolution", "tileconv::_frozen_linear"):
            output = frozen(other)
        with torch.no_grad():
            expected = part(other)
            assert type(output) is type(expected)
            if load is whisper:
                start = torch.full((len(other), 1), stock.config.decoder_start_token_id)
                assert relative_error(output[0], expected[0]) < 1e-4
                output, expected = (
                    stock(encoder_outputs=states, decoder_input_ids=start)
                    for states in (output, expected)
                )
        assert torch.equal(output.logits.argmax(-1), expected.logits.argmax(-1))
        assert relative_error(output.logits, expected.logits) < 1e-4
