"""Run by torchrun on two ranks. Saves the indices that this rank gets in each kind of loop."""

import json
import os
import sys
from pathlib import Path

import lightning
import torch
import torch.distributed as dist
from accelerate import Accelerator
from lightning.pytorch.callbacks import ModelCheckpoint
from sampler_cases import class_balanced
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

BATCH_SIZE = 4
ITEMS = range(100)


class Recorder(lightning.LightningModule):
    def __init__(self, loader, sets_epoch=False):
        super().__init__()
        self.loader, self.sets_epoch = loader, sets_epoch
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.seen = []

    def train_dataloader(self):
        if self.sets_epoch:
            loop = self.trainer.fit_loop
            epochs = loop.epoch_progress.current
            finished = loop.epoch_loop.batch_progress.is_last_batch
            self.loader.sampler.set_epoch(epochs.started if finished else epochs.processed)
        return self.loader

    def training_step(self, batch):
        self.seen += batch.tolist()
        return self.weight * batch.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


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


def accelerate_loader(state=None):
    sampler = class_balanced(num_replicas=1)
    loader = Accelerator(cpu=True).prepare(DataLoader(ITEMS, BATCH_SIZE, sampler=sampler))
    if state is not None:
        sampler.load_state_dict(state)
        loader.set_epoch(sampler.epoch)
    return loader


def main(folder):
    seen = {}
    # The first sampler is made before Lightning starts the process group.
    for name, (options, points) in LIGHTNING_CASES.items():
        seen[name] = fit(Recorder(make_loader(**options)), folder / name)
        for point in points:
            # Without workers, nothing is drawn before Lightning's own set_epoch.
            model = Recorder(make_loader(**options), sets_epoch="num_workers" in options)
            saved = folder / name / f"{point}.ckpt"
            seen[f"{name} from {point}"] = fit(model, folder / "resumed", saved)
    seen["loop"] = three_epochs(make_loader())
    seen["accelerate"] = three_epochs(accelerate_loader())
    sampler = class_balanced(num_replicas=1)
    sampler.set_epoch(1)
    seen["accelerate resumed"] = three_epochs(accelerate_loader(sampler.state_dict(consumed=16)))
    (folder / f"rank{os.environ['RANK']}.json").write_text(json.dumps(seen))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
