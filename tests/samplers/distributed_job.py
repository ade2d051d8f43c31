"""Run by torchrun on two ranks. Saves this rank's indices and warnings in each kind of loop."""

import json
import os
import sys
import time
from pathlib import Path

import lightning
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from loop_cases import (
    BATCH_SIZE,
    ITEMS,
    MISTAKES,
    RECIPES,
    accelerate_recipe,
    observed,
    prepared,
    sampler_recipe,
    stateful_accelerate_recipe,
    unbroken_and_resumed,
)
from sampler_cases import class_balanced
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader


class Recorder(lightning.LightningModule):
    def __init__(self, loader):
        super().__init__()
        self.loader = loader
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.seen = []

    def train_dataloader(self):
        return self.loader

    def training_step(self, batch):
        self.seen += batch.tolist()
        return self.weight * batch.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


class EpochSettingRecorder(Recorder):
    train_dataloader = sampler_recipe("train_dataloader")


def fit(model, folder, resume_from=None):
    every_step = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
    every_epoch = ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=3,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[every_step, every_epoch],
    )
    trainer.fit(model, ckpt_path=resume_from)
    return model.seen


def make_loader(kind=DataLoader, **options):
    return kind(ITEMS, BATCH_SIZE, sampler=class_balanced(), **options)


# Each loader, and its checkpoints in mid-epoch, at an epoch's last step and at an epoch's end.
LIGHTNING_CASES = {
    "plain": ({"num_workers": 1}, ["epoch=1"]),
    "stateful": ({"kind": StatefulDataLoader}, ["step=9", "step=14", "epoch=1"]),
    "workers": ({"kind": StatefulDataLoader, "num_workers": 1}, ["step=9", "step=14", "epoch=1"]),
    "drop_last": ({"kind": StatefulDataLoader, "num_workers": 1, "drop_last": True}, ["step=12"]),
}


def three_epochs(loader):
    return [item for _ in range(3) for batch in loader for item in batch.tolist()]


def accelerate_epochs(sampler, **configuration):
    return three_epochs(prepared(DataLoader(ITEMS, BATCH_SIZE, sampler=sampler), **configuration))


class RecordingModel(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.seen = []

    def forward(self, item):
        self.seen += item.tolist()
        return {"loss": super().forward(item[:, None].float()).mean()}


def hugging_face_fit(folder, sampler, resume_from=None, sets_epoch=True):
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        ddp_backend="gloo",
        per_device_train_batch_size=BATCH_SIZE,
        num_train_epochs=3,
        save_steps=1,
        report_to=[],
        disable_tqdm=True,
    )
    model, dataset = RecordingModel(), [{"item": item} for item in ITEMS]
    trainer = sampler_recipe("SampledTrainer")(model, arguments, None, dataset, sampler=sampler)
    if not sets_epoch:
        trainer.callback_handler.callbacks.pop()
    trainer.train(resume_from and str(resume_from))
    dist.barrier()  # The other rank may still be saving.
    return model.seen


def lightning_runs(folder):
    for name, (options, points) in LIGHTNING_CASES.items():
        yield name, observed(fit, Recorder(make_loader(**options)), folder / name)
        for point in points:
            # Without workers, nothing is drawn before Lightning's own set_epoch.
            kind = EpochSettingRecorder if "num_workers" in options else Recorder
            model, saved = kind(make_loader(**options)), folder / name / f"{point}.ckpt"
            yield f"{name} from {point}", observed(fit, model, folder / "resumed", saved)
    model, saved = Recorder(make_loader(num_workers=1)), folder / "plain/epoch=1.ckpt"
    yield "lightning without set_epoch", observed(fit, model, folder / "resumed", saved)


def hand_written_runs():
    yield "loop", observed(three_epochs, make_loader())
    yield "accelerate", observed(accelerate_epochs, class_balanced(num_replicas=1))
    yield "sharded twice", observed(accelerate_epochs, class_balanced())
    yield "dispatched", observed(accelerate_epochs, class_balanced(), dispatch_batches=True)
    for loop in [*RECIPES, *MISTAKES]:
        yield loop.__name__, observed(unbroken_and_resumed, loop)
    yield "accelerate drop_last", observed(unbroken_and_resumed, accelerate_recipe, drop_last=True)
    with_workers = observed(unbroken_and_resumed, stateful_accelerate_recipe, num_workers=1)
    yield "accelerate workers", with_workers


def hugging_face_runs(folder):
    def run(name, *arguments, **options):
        sampler = class_balanced(num_replicas=1)
        return name, observed(hugging_face_fit, folder / name, sampler, *arguments, **options)

    yield run("trainer")
    for step in (9, 14):
        yield run(f"trainer from {step}", folder / f"trainer/checkpoint-{step}")
    yield run("trainer without set_epoch", folder / "trainer/checkpoint-9", sets_epoch=False)
    yield "trainer sharded twice", observed(hugging_face_fit, folder / "twice", class_balanced())


def main(folder):
    # The first sampler is made before Lightning starts the process group.
    runs = dict([*lightning_runs(folder), *hand_written_runs(), *hugging_face_runs(folder)])
    (folder / f"rank{os.environ['RANK']}.json").write_text(json.dumps(runs))
    dist.destroy_process_group()


if __name__ == "__main__":
    # Python 3.11's child hangs if it is forked while a thread of gloo's is setting out to take the
    # GIL. A pause lets those finish with the last collective before a loader starts its workers.
    os.register_at_fork(before=lambda: time.sleep(0.02))
    main(Path(sys.argv[1]))
