"""A run for tests to kill: python training_process.py BACKEND EPOCHS RUN_DIR"""

import sys
import time

import torch

import kit
import purestep as ps
from purestep._checkpoint import storage


def build():
    torch.manual_seed(0)
    optimizer = ps.optim.sgd(ps.optim.schedules.cosine(0.1, steps=500), 0.9)
    return ps.make_step(kit.noisy_mlp(), kit.cross_entropy, optimizer)


def main(backend, epochs, run_dir):
    write_tensors, sync = storage.write_tensors, storage._sync
    storage.write_tensors = lambda *arguments: (
        print("saving", flush=True),
        write_tensors(*arguments),
    )[1]
    storage._sync = lambda path: (time.sleep(0.001), sync(path))  # a slow disk widens the target
    init, step = build()
    if backend != "none":
        step = ps.jit(step, donate=True, strict=True, backend=backend, dynamic=True)
    # Its last batch is short, so that a resumed process may meet the sizes in another order.
    dataset = torch.utils.data.TensorDataset(*kit.batch(139, dtype=torch.float32))
    loader = torch.utils.data.DataLoader(dataset, 8, shuffle=True)
    hooks = [lambda run: print("step", flush=True)]
    ps.fit(
        step,
        init(),
        loader,
        epochs=int(epochs) + 1,
        run_dir=run_dir,
        checkpoint_every=4,
        log_every=3,
        hooks=hooks,
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
