"""What each rank runs in test_pieces_on_ranks.py: python pieces_process.py FOLDER"""

import os
import sys

import torch
from test_custom import noisy_adam

import kit
import purestep as ps
from purestep import optim

OPTIMIZERS = {
    "custom": noisy_adam(noise=0.5),
    "lion": optim.lion(0.1, weight_decay=0.1),
    "adafactor": optim.unfreeze(optim.adafactor(0.1), {"0.*": 1}),
    "schedule-free": optim.schedule_free_adamw(0.1),
    "lamb": optim.chain(
        optim.scale_by_adam(), optim.scale_by_trust_ratio(), optim.scale_by_learning_rate(0.1)
    ),
}


def trained(name, data, parallel=None, wrap=lambda step: step):
    """The weights to export, and whether any moment is sharded."""
    torch.manual_seed(0)
    model = kit.mlp()
    init, step = ps.make_step(model, kit.cross_entropy, OPTIMIZERS[name], parallel=parallel)
    state = kit.run(wrap(step), init(0), data)
    return ps.to_module(model, state).state_dict(), "Shard(" in repr(state.opt_state)


def handed_over(data, parallel=None):
    """torch's moments after one update of its own, then a state's, by import and export."""
    torch.manual_seed(0)
    model = kit.mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    kit.cross_entropy(model, kit.batch(seed=9)).backward()
    optimizer.step()
    init, step = ps.make_step(model, kit.cross_entropy, optim.adamw(), parallel=parallel)
    state = kit.run(step, optim.import_state(init(), model, optimizer), data)
    moments = optim.export_state(state, model, optimizer).state_dict()["state"]
    return moments, "Shard(" in repr(state.opt_state)


if __name__ == "__main__":
    parallel = ps.parallel.data_parallel(shard_optimizer=True, timeout=120)
    data = kit.batches(6)[parallel.rank :: 2]
    found = {name: trained(name, data, parallel) for name in OPTIMIZERS}
    found["traced"] = trained("custom", data, parallel, kit.traced)
    found["handed over"] = handed_over(data, parallel)
    torch.save(found, f"{sys.argv[1]}/rank-{os.environ['RANK']}.pt")
