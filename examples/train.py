"""Trains a small ResNet on long-tailed images through tileconv, with and without class balancing.

python examples/train.py                       handwritten digits
python examples/train.py --data FOLDER         your images, in a subfolder for each class
python examples/train.py --resume              go on after a crash or Ctrl-C, to the same bits
torchrun --nproc-per-node 2 examples/train.py  with DistributedDataParallel
"""

import argparse
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

# DDP would import this after the process group is made, and its default arguments would then keep
# the group alive. The group's threads could abort the process while Python exits.
import torch.distributed.nn
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from tqdm import tqdm

import tileconv
from demo_data import Images, load_digits, load_folder, split
from demo_plot import Result, save_plot

# The power of ClassBalancedSampler for each run. At 0 it is a plain shuffle.
RUNS = {"natural mix": 0.0, "balanced": 1.0}
DIGITS_IMBALANCE = 40
TIMED_STEPS = 15


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            conv_norm(inputs, outputs, 3, stride), nn.ReLU(), conv_norm(outputs, outputs, 3, 1)
        )
        self.shortcut = nn.Identity() if stride == 1 else conv_norm(inputs, outputs, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.relu(self.body(x) + self.shortcut(x))


def conv_norm(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


def make_resnet(images: Images, width: int) -> nn.Module:
    """Stock PyTorch: `tileconv.compile` is the only change that a model needs."""
    model = nn.Sequential(
        conv_norm(images.pixels.shape[1], width, 3, 1),
        nn.ReLU(),
        ResidualBlock(width, width, 1),
        ResidualBlock(width, 2 * width, 2),
        ResidualBlock(2 * width, 4 * width, 2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(4 * width, len(images.class_names)),
    )
    return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=5e-4, nesterov=True)


def as_input(pixels: torch.Tensor) -> torch.Tensor:
    return (pixels / 255).contiguous(memory_format=torch.channels_last)


def distort(pixels: torch.Tensor, seed: int) -> torch.Tensor:
    """A small random affine map for each image. With the seed, a resumed run gets the same ones."""
    noise = torch.rand(len(pixels), 2, 3, generator=torch.Generator().manual_seed(seed))
    maps = torch.eye(2, 3) + 0.4 * (noise - 0.5)
    grid = F.affine_grid(maps, list(pixels.shape), align_corners=False)
    return F.grid_sample(pixels.float(), grid, padding_mode="border", align_corners=False)


def train_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, pixels: torch.Tensor, labels: torch.Tensor
) -> float:
    optimizer.zero_grad()
    loss = F.cross_entropy(model(as_input(pixels)), labels, label_smoothing=0.1)
    loss.backward()
    optimizer.step()
    return loss.item()


def save_atomically(checkpoint: dict[str, Any], path: Path) -> None:
    """Whenever the process dies, `path` holds a whole checkpoint: the old one or the new."""
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        torch.save(checkpoint, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


class Run:
    """One training run. `checkpoint` holds an entry for each run that has begun."""

    def __init__(
        self, name: str, images: Images, checkpoint: dict[str, Any], options: argparse.Namespace
    ) -> None:
        self.name, self.images, self.checkpoint, self.options = name, images, checkpoint, options
        torch.manual_seed(options.seed)
        self.model = tileconv.compile(make_resnet(images, options.width))
        self.optimizer = make_optimizer(self.model)
        self.scheduler = tileconv.MultiplicativeLR(
            self.optimizer, lambda epoch: 1.0 if epoch < options.epochs / 2 else 0.5
        )
        self.sampler = tileconv.ClassBalancedSampler(
            images.labels, options.epoch_size, power=RUNS[name], seed=options.seed
        )
        self.consumed = 0  # Samples of this epoch, over all ranks.
        self.rates: list[float] = []  # One for each finished epoch.

    def resume(self) -> None:
        saved = self.checkpoint[self.name]
        self.sampler.load_state_dict(saved["sampler"])
        self.model.load_state_dict(saved["model"])
        self.optimizer.load_state_dict(saved["optimizer"])
        self.scheduler.load_state_dict(saved["scheduler"])
        self.consumed, self.rates = saved["consumed"], saved["rates"]
        say(f"Resuming '{self.name}' after {len(self.rates)} epochs and {self.consumed} samples")

    def save(self) -> None:
        if self.sampler.rank != 0:
            return
        self.checkpoint[self.name] = {
            # A loader may draw ahead, so the sampler is told how far training has really come.
            "sampler": self.sampler.state_dict(self.consumed),
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scheduler": self.scheduler.state_dict(),
            "consumed": self.consumed,
            "rates": self.rates,
        }
        save_atomically(self.checkpoint, self.options.output / "checkpoint.pt")

    def train(self) -> None:
        options, sampler = self.options, self.sampler
        model = self.model
        if dist.is_initialized():
            model = nn.parallel.DistributedDataParallel(model)
        dataset = TensorDataset(self.images.pixels, self.images.labels)
        loader = DataLoader(dataset, options.batch_size, sampler=sampler)
        progress = tqdm(
            desc=self.name,
            total=options.epochs * options.epoch_size,
            initial=len(self.rates) * options.epoch_size + self.consumed,
            unit=" images",
            disable=None if sampler.rank == 0 else True,
        )
        for epoch in range(len(self.rates), options.epochs):
            sampler.set_epoch(epoch)
            for step, (pixels, labels) in enumerate(loader, 1):
                position = epoch * options.epoch_size + self.consumed + sampler.rank
                loss = train_step(model, self.optimizer, distort(pixels, position), labels)
                # The last batches of several ranks may wrap round past the epoch's end.
                count = min(len(labels) * sampler.num_replicas, options.epoch_size - self.consumed)
                self.consumed += count
                progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
                progress.update(count)
                if step % options.checkpoint_every == 0:
                    self.save()
            self.rates.append(float(self.scheduler.get_last_lr()[0]))
            self.scheduler.step()
            self.consumed = 0
            self.save()
        progress.close()

    @torch.no_grad()
    def evaluate(self, test: Images) -> Result:
        self.model.eval()
        guesses = torch.cat(
            [self.model(as_input(part)).argmax(1) for part in test.pixels.split(100)]
        )
        accuracies = (
            test.labels.bincount((guesses == test.labels).double()) / test.labels.bincount()
        )
        drawn = self.images.labels[self.sampler.indices()]
        shares = drawn.bincount(minlength=len(test.class_names)) / len(drawn)
        return Result(shares.numpy(), accuracies.numpy(), self.rates)


def report_step_times(images: Images, options: argparse.Namespace) -> None:
    """The two models take turns, so that other load on the machine slows both alike."""
    models = [
        tileconv.compile(make_resnet(images, options.width)),
        make_resnet(images, options.width),
    ]
    optimizers = [make_optimizer(model) for model in models]
    batch = torch.randint(len(images.labels), (options.batch_size,))
    seconds: list[list[float]] = [[], []]
    for _ in range(TIMED_STEPS):
        for model, optimizer, times in zip(models, optimizers, seconds, strict=True):
            start = time.perf_counter()
            train_step(model, optimizer, images.pixels[batch], images.labels[batch])
            times.append(time.perf_counter() - start)
    ours, stock = map(statistics.median, seconds)
    say(
        f"Training step: tileconv {1e3 * ours:.1f} ms, stock PyTorch {1e3 * stock:.1f} ms, "
        f"{stock / ours:.2f}× the speed (threads: {torch.get_num_threads()})"
    )


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(text: str) -> None:
    if is_first_rank():
        print(text, flush=True)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, but is {text}")
    return int(text)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add(
        "--data", type=Path, help="a folder of CLASS/ subfolders, or of train/CLASS/ and val/CLASS/"
    )
    add("--image-size", type=positive, default=32, help="the side that those are scaled to (32)")
    add(
        "--imbalance",
        type=positive,
        help=f"cut the classes to this ratio of sizes ({DIGITS_IMBALANCE}; 1 with --data)",
    )
    add("--epochs", type=positive, default=10, help="of each run (10)")
    add("--epoch-size", type=positive, default=2560, help="images, over all ranks (2560)")
    add("--batch-size", type=positive, default=64, help="images on each rank (64)")
    add("--width", type=positive, default=32, help="channels of the first stage (32)")
    add("--seed", type=int, default=0)
    add(
        "--output",
        type=Path,
        default=Path("runs/demo"),
        help="for the checkpoint and the plot (runs/demo)",
    )
    add("--checkpoint-every", type=positive, default=25, help="steps (25)")
    add("--resume", action="store_true", help="go on from the checkpoint, if there is one")
    return parser.parse_args()


def load_images(options: argparse.Namespace) -> tuple[Images, Images]:
    if options.data is None:
        return split(load_digits(), options.imbalance or DIGITS_IMBALANCE)
    try:
        images = load_folder(options.data, options.image_size)
    except (ValueError, OSError) as error:
        sys.exit(f"--data: {error}")
    for note in images.notes:
        say(note)
    return split(images, options.imbalance or 1)


def load_runs(images: Images, options: argparse.Namespace) -> list[Run]:
    path = options.output / "checkpoint.pt"
    checkpoint = torch.load(path) if options.resume and path.exists() else {}
    if options.resume and not checkpoint:
        say(f"There is no {path} yet, so training starts from the beginning")
    runs = [Run(name, images, checkpoint, options) for name in RUNS]
    for run in runs:
        if run.name in checkpoint:
            try:
                run.resume()
            except (ValueError, RuntimeError) as error:
                sys.exit(f"{path} is from other data or options: {error}")
    return runs


def main() -> None:
    options = parse_options()
    train, test = load_images(options)
    options.output.mkdir(parents=True, exist_ok=True)
    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo")
    runs = load_runs(train, options)
    say(runs[-1].sampler.summary([train.class_names[label] for label in train.labels]))
    for run in runs:
        run.train()
    results = {run.name: run.evaluate(test) for run in runs if is_first_rank()}
    if dist.is_initialized():
        dist.destroy_process_group()
    if not is_first_rank():
        return
    for name, result in results.items():
        mean, worst = result.class_accuracies.mean(), result.class_accuracies.min()
        say(f"Test accuracy, {name}: {mean:.1%} over the classes, {worst:.1%} in the worst")
    report_step_times(train, options)
    save_plot(results, train.class_names, options.output / "training.png")
    say(f"Saved {options.output / 'training.png'}")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit("Stopped. Go on with --resume.")
