"""What each of three ranks does for test_outputs_on_ranks.py."""

import os
import sys
import warnings
from pathlib import Path

import outputs_kit
import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import kit
import purestep as ps

EXAMPLES = kit.batch(25)  # in batches of 8, the last has one example for three ranks


def made():
    torch.manual_seed(0)
    return kit.mlp()


def outputs(model, batch):
    return {"scores": model(batch[0]), "names": [f"{value:.6f}" for value in batch[0][:, 0]]}


def loader(count=25, shuffle=False, **options):
    dataset = TensorDataset(*(tensor[:count] for tensor in EXAMPLES))
    return DataLoader(dataset, 4, sampler=DistributedSampler(dataset, shuffle=shuffle), **options)


def main(folder):
    parallel, model, found = ps.parallel.data_parallel(timeout=120), made(), {}
    split = ps.data.batches(EXAMPLES, 8, shuffle=False, parallel=parallel)
    for accumulate in (1, 2):
        init, step = ps.make_step(
            model, outputs_kit.loss_fn, ps.optim.sgd(0.0), parallel=parallel, accumulate=accumulate
        )
        options = {"run_dir": folder / f"run-{accumulate}", "val_data": loader(), "loggers": []}
        ps.fit(step, init(), split, steps=1, **options)
        found["history", accumulate] = ps.fit(step, init(), split, epochs=1, **options)[1]
    found["evaluated"] = ps.evaluate(step.evaluate, init(), split)

    def predicted(data):
        try:
            return ps.predict(ps.make_apply(model, outputs), init(), data)
        except ValueError as error:
            return str(error)

    whole = list(ps.data.batches(EXAMPLES, 8, shuffle=False))
    sources = {
        "batches": split,
        "sampler": loader(),
        "whole": whole,
        "two examples": loader(2),
        "by hand": whole[parallel.rank :: 3],
        "dropped": loader(drop_last=True),
        "filtered": ps.data.map_batches(split, lambda batch: [part[:2] for part in batch]),
        "unequal": loader(25 - parallel.rank),
    }
    found |= {name: predicted(data) for name, data in sources.items()}
    with warnings.catch_warnings(action="ignore"):
        found["shuffled"] = predicted(loader(shuffle=True))
    return found


if __name__ == "__main__":
    warnings.simplefilter("error", ps.PurestepWarning)
    torch.save(main(Path(sys.argv[1])), f"{sys.argv[1]}/rank-{os.environ['RANK']}.pt")
