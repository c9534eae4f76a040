"""Predict clicks with sparse embedding tables: two trainers in parallel, each stopping early."""

from __future__ import annotations

import argparse
import multiprocessing
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import purestep as ps
from purestep import optim
from purestep.examples import _criteo
from purestep.examples._shared import History, InitAndStep, argument_parser, fit
from purestep.hooks import Every

Batch = dict[str, Tensor]


class ClickModel(nn.Module):
    def __init__(self, buckets: int, width: int = 16) -> None:
        super().__init__()
        tables = [nn.Embedding(buckets, width, sparse=True) for _ in range(_criteo.CATEGORIES)]
        for table in tables:
            nn.init.normal_(table.weight, std=0.01)
        self.tables = nn.ModuleList(tables)
        features = _criteo.COUNTS + _criteo.CATEGORIES * width
        self.head = nn.Sequential(nn.Linear(features, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, counts: Tensor, categories: Tensor) -> Tensor:
        rows = [table(categories[:, column]) for column, table in enumerate(self.tables)]
        return self.head(torch.cat([counts, *rows], 1)).squeeze(1)


def loss_fn(model: nn.Module, batch: Batch) -> tuple[Tensor, dict[str, Any]]:
    logits = model(batch["counts"], batch["categories"])
    labels = batch["label"]
    weights = batch["weight"]
    losses = F.binary_cross_entropy_with_logits(logits, labels, reduction="none")
    return (weights * losses).mean(), {
        "log_loss": ps.metrics.weighted_mean(losses, weights),
        "entropy": ps.metrics.normalized_entropy(logits, labels, weights),
        "auc": ps.metrics.roc_auc(logits, labels),
    }


def build(model: nn.Module, lr: float) -> InitAndStep:
    optimizer = optim.partition({"tables.*": optim.sparse_adam(lr), "*": optim.adam(lr)})
    return ps.make_step(model, loss_fn, optimizer)


def train(number: int, args: argparse.Namespace, data: Batch, lock: Any, pipe: Any) -> None:
    """One trainer, in its own process."""
    torch.set_num_threads(max(1, torch.get_num_threads() // len(args.lr)))
    torch.manual_seed(args.seed)
    init, step = build(ClickModel(args.buckets).to(args.device), args.lr[number])
    cut = len(data["label"]) * 4 // 5  # logs are in order of time, so hold out the end
    early = {name: column[:cut] for name, column in data.items()}
    late = {name: column[cut:] for name, column in data.items()}
    whole_batches = cut >= args.batch_size
    console = ps.loggers.Console(Every(samples=20_000), trainer=number, lock=lock)
    board = ps.loggers.TensorBoard(
        every=Every(samples=5_000), histograms=Every(epochs=1), exclude="tables.*"
    )
    _, history = fit(
        args,
        step,
        init(seed=args.seed),
        ps.data.batches(early, args.batch_size, seed=args.seed, drop_last=whole_batches),
        val_data=ps.data.batches(late, 4096, shuffle=False),
        run_dir=f"{args.run_dir}/trainer-{number}",
        hooks=[ps.hooks.StopAtLocalOptimum("val/log_loss")],
        loggers=[console, board],
    )
    pipe.send(history)


def main(arguments: list[str] | None = None) -> list[History]:
    parser = argument_parser("clicks", __doc__, epochs=10)
    parser.add_argument("file", type=Path, nargs="?", help="in Criteo's layout, perhaps compressed")
    parser.add_argument("--encoding", default=_criteo.ENCODING, help="the file's, such as cp1252")
    parser.add_argument("--rows", type=int, default=51_200, help="how many rows to read or make up")
    parser.add_argument("--buckets", type=int, default=10_000, help="rows in each table")
    parser.add_argument("--batch-size", type=int, default=512, help="rows in a batch")
    parser.add_argument("--click-weight", type=float, default=2.0, help="the weight of a click")
    parser.add_argument("--lr", type=float, nargs="+", default=[1e-3, 3e-3], help="one per trainer")
    args = parser.parse_args(arguments)

    if args.file is None:
        note = f"No file was given, so this run uses {args.rows:,} rows of generated data."
        data = _criteo.generate(args.rows, args.buckets)
    else:
        data = _criteo.read(args.file, args.buckets, args.rows, args.encoding)
        note = f"Read {len(data['label']):,} rows; --rows sets the most."
    print(note, flush=True)
    if len(data["label"]) < 5:
        raise SystemExit("Training and validation need at least 5 rows between them.")
    data["weight"] = torch.where(data["label"] == 1, args.click_weight, 1.0)

    context = multiprocessing.get_context("spawn")
    lock = context.Lock()
    trainers = []
    for number in range(len(args.lr)):
        receiver, sender = context.Pipe(duplex=False)
        process = context.Process(target=train, args=(number, args, data, lock, sender))
        process.start()
        sender.close()  # or a trainer's death would leave recv() waiting
        trainers.append((process, receiver))
    try:
        histories = [receiver.recv() for _, receiver in trainers]
    except EOFError:
        raise SystemExit("A trainer failed; its error is above.") from None
    finally:
        for process, _ in trainers:
            process.join()
    for lr, history in zip(args.lr, histories, strict=True):
        best = min(history, key=lambda epoch: epoch["val/log_loss"])
        auc = best["val/auc"]
        epoch = best["epoch"]
        print(f"lr {lr:g}: AUC {auc:.4f} at epoch {epoch:.0f} of {len(history)}")
    return histories


if __name__ == "__main__":
    main()
