"""Times float32 inference of whole networks: `tileconv.freeze` beside ONNX Runtime and OpenVINO.

Each side has a process of its own, on the same number of threads, where glibc keeps freed memory
in huge pages. The sides take turns. A turn warms the caches and then times some calls, and a
figure is the median of all turns' calls. The two runtimes read the model from an ONNX file with
fixed sizes, and OpenVINO's precision hint is f32. Each side's result is checked against eager's.

OpenVINO needs `pip install --no-deps openvino==2026.5.1`, which leaves out its telemetry.

"faults" are the pages that a warm call of ours takes afresh, with glibc's own settings.
"""

import argparse
import functools
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

import tileconv
from networks import NETWORKS, denoising
from processes import STEADY_HEAP, fresh_process, wait_until_idle
from selection import positive
from timing import aim, describe_machine

RIVALS = ("onnxruntime", "openvino")
SIDES = (*RIVALS, "freeze", "traced", "eager")
# The faster rival's time over ours: of each model at batch 1, and their mean at batch 16.
LEAST_SPEEDS = {
    "resnet18": 1.3,
    "resnet50": 1.15,
    "mobilenet_v2": 1.0,
    "efficientnet_b0": 1.0,
    "unet": 1.6,
}
LARGE_BATCH, LEAST_MEAN_SPEED = 16, 1.3
TURN_SECONDS = 0.25


@dataclass(frozen=True)
class Side:
    model: str
    name: str
    batch: int
    onnx_file: Path


class Denoiser(Module):
    def __init__(self, unet: Module) -> None:
        super().__init__()
        self.unet = unet

    def forward(self, images: Tensor, timesteps: Tensor) -> Tensor:
        return self.unet(images, timesteps).sample


def model_and_inputs(name: str, batch: int) -> tuple[Module, tuple[Tensor, ...]]:
    """Norms get the statistics of real activations, or deep layers would see only tiny numbers."""
    torch.manual_seed(0)
    network = NETWORKS[name]
    model = network.make(name)
    images = torch.randn(max(batch, 2), 3, network.side, network.side)
    if network.task is denoising:
        return Denoiser(model).eval(), (images[:batch], torch.arange(batch))
    with torch.no_grad():
        torch.optim.swa_utils.update_bn([images[:2]], model)
    return model.eval(), (images[:batch],)


def save_for_rivals(side: Side) -> np.ndarray:
    model, inputs = model_and_inputs(side.model, side.batch)
    if not side.onnx_file.exists():
        torch.onnx.export(model, inputs, side.onnx_file, verbose=False)
    with torch.no_grad():
        return model(*inputs).numpy()


@functools.cache
def call_of(side: Side) -> Callable[[], object]:
    torch.set_grad_enabled(False)
    model, inputs = model_and_inputs(side.model, side.batch)
    arrays, threads = [tensor.numpy() for tensor in inputs], torch.get_num_threads()
    if side.name == "onnxruntime":
        import onnxruntime

        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = threads
        settings.add_session_config_entry("session.force_spinning_stop", "1")  # After a call.
        session = onnxruntime.InferenceSession(side.onnx_file, settings)
        feed = {given.name: a for given, a in zip(session.get_inputs(), arrays, strict=True)}
        return lambda: session.run(None, feed)[0]
    if side.name == "openvino":
        import openvino

        hints = {
            "INFERENCE_PRECISION_HINT": "f32",
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": threads,
        }
        request = openvino.Core().compile_model(side.onnx_file, "CPU", hints).create_infer_request()
        return lambda: request.infer(arrays, share_inputs=True, share_outputs=True)[0]
    if side.name != "eager":
        model = tileconv.freeze(model, *inputs)
    if side.name == "traced":
        model = torch.jit.trace(model, inputs)
    return lambda: model(*inputs)


def result_of(side: Side) -> np.ndarray:
    result = np.array(call_of(side)())
    wait_until_idle()
    return result


def take_turn(side: Side) -> list[float]:
    call, times = call_of(side), []
    while sum(times) < TURN_SECONDS or len(times) < 2:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    wait_until_idle()
    return times[1:]


def faults_of_warm_call(side: Side) -> float:
    call, counts = call_of(side), []
    for _ in range(8):
        call()
        counts.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
    return (counts[-1] - counts[3]) / 4


def measure(sides: list[Side], rounds: int) -> dict[str, float]:
    with fresh_process() as process:
        expected = process.submit(save_for_rivals, sides[0]).result()
    with ExitStack() as running:
        processes = {side: running.enter_context(fresh_process(STEADY_HEAP)) for side in sides}
        results = {side: process.submit(result_of, side) for side, process in processes.items()}
        for side, result in results.items():
            error = np.abs(result.result() - expected).max() / np.abs(expected).max()
            if not error < 1e-3:
                raise ArithmeticError(f"{side.name} differs from eager code by {error:.2g}")
        times: dict[str, list[float]] = {side.name: [] for side in sides}
        for _ in range(rounds):
            for side, process in processes.items():
                times[side.name] += process.submit(take_turn, side).result()
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def describe_speed(speed: float, target: float | None) -> str:
    return f"{speed:.2f}×" + aim(target, lambda least: speed >= least)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", nargs="+", choices=NETWORKS, default=list(LEAST_SPEEDS))
    add("--batch", type=positive, default=1)
    add("--sides", nargs="+", choices=SIDES, default=[*RIVALS, "freeze"])
    add("--rounds", type=positive, default=9, help="turns of each side")
    add("--faults", action="store_true", help="also count the page faults of a warm call")
    add("--onnx-folder", type=Path, help="keep the ONNX files here for the next run")
    return parser.parse_args()


def main(options: argparse.Namespace, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    print(describe_machine())
    speeds = {}
    for model in options.model:
        onnx_file = folder / f"{model}_{options.batch}.onnx"
        sides = [Side(model, name, options.batch, onnx_file) for name in options.sides]
        seconds = measure(sides, options.rounds)
        parts = [f"{name} {time * 1e3:.2f} ms" for name, time in seconds.items()]
        rivals = [seconds[name] for name in RIVALS if name in seconds]
        if rivals and "freeze" in seconds:
            speeds[model] = min(rivals) / seconds["freeze"]
            target = LEAST_SPEEDS.get(model) if options.batch == 1 else None
            parts.append(describe_speed(speeds[model], target))
        if options.faults:
            with fresh_process() as process:
                ours = Side(model, "freeze", options.batch, onnx_file)
                parts.append(f"{process.submit(faults_of_warm_call, ours).result():g} faults")
        print(f"{model}, batch {options.batch}: " + ", ".join(parts), flush=True)
    if len(speeds) > 1:
        has_target = options.batch == LARGE_BATCH and speeds.keys() == LEAST_SPEEDS.keys()
        mean = statistics.geometric_mean(speeds.values())
        print("geometric mean: " + describe_speed(mean, LEAST_MEAN_SPEED if has_target else None))


if __name__ == "__main__":
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory() as temporary:
        main(arguments, arguments.onnx_folder or Path(temporary))
