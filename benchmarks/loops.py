"""The time through a whole loop with TensorBoard and checkpoints, start-up and files included."""

import copy
import logging
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor, nn

import purestep as ps
from benchmarks import contenders, models, steps, timing
from benchmarks.workloads import AVAILABLE

STEPS = 2000
LOG_EVERY = 50
CHECKPOINT_EVERY = 500
LIGHTNING = "Lightning"
FIT = "`ps.fit`"


class Lit(lightning.LightningModule):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = copy.deepcopy(model)

    def training_step(self, batch: Any) -> Tensor:
        loss = models.cross_entropy(self.model, batch)
        self.log("loss", loss, on_step=True, on_epoch=True, batch_size=len(batch[0]))
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(
            self.parameters(), contenders.LR, weight_decay=contenders.WEIGHT_DECAY, fused=True
        )


class _Batches:
    """Lightning would take a list for a list of loaders."""

    def __init__(self, batches: Sequence[Any]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        return iter(self._batches)

    def __len__(self) -> int:
        return len(self._batches)


def with_lightning(model: nn.Module, device: str) -> timing.Contender:
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")

    def train(batches: Sequence[Any]) -> list[Tensor]:
        with tempfile.TemporaryDirectory() as folder:
            trainer = lightning.Trainer(
                accelerator=device,
                devices=1,
                max_epochs=1,
                gradient_clip_val=contenders.MAX_NORM,
                logger=TensorBoardLogger(folder),
                log_every_n_steps=LOG_EVERY,
                callbacks=[ModelCheckpoint(folder, every_n_train_steps=CHECKPOINT_EVERY)],
                enable_progress_bar=False,
                enable_model_summary=False,
            )
            trainer.fit(Lit(model), _Batches(batches))
        return [trainer.callback_metrics["loss_epoch"]]

    return train


def with_fit(model: nn.Module) -> timing.Contender:
    init, step = contenders.pure(model)
    fast = contenders.jitted(step)

    def train(batches: Sequence[Any]) -> list[float]:
        with tempfile.TemporaryDirectory() as folder:
            _, history = ps.fit(
                fast,
                init(),
                batches,
                run_dir=folder,
                checkpoint_every=CHECKPOINT_EVERY,
                loggers=[ps.loggers.TensorBoard(every=LOG_EVERY)],
            )
        return [history[0]["loss"]]

    return train


def _mean_loss(train: timing.Contender) -> timing.Contender:
    return lambda batches: [torch.stack(train(batches)).mean()]


def main(name: str) -> None:
    workload = AVAILABLE[name]
    model, batches = workload.build()
    torch.compiler.reset()
    peers = steps.hand_written_labels(workload)
    everyone = {
        label: _mean_loss(steps.contender(label, workload, model, batches))
        for label in [*peers, contenders.ACCELERATE]
    }
    everyone |= {LIGHTNING: with_lightning(model, workload.device), FIT: with_fit(model)}
    timing.check_losses(everyone, timing.learnable(batches))
    times = timing.interleaved(everyone, batches, STEPS, rounds=7)
    timing.report(f"{workload.title}, {STEPS:,} steps through the loop", times, peers)
