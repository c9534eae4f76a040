"""An autoencoder on digits, with a critic that starts late. TensorBoard shows its samples."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import purestep as ps
from purestep import optim
from purestep.examples._shared import History, InitAndStep, argument_parser, fit, load_digits

PEAK_LR = 3e-3
WARMUP = 20
PATIENCE = 100
CRITIC_LR = 1e-3
CRITIC_WEIGHT = 0.01
EMA_DECAY = 0.99


def make_model() -> nn.ModuleDict:
    def mlp(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(nn.Linear(inputs, 128), nn.LeakyReLU(0.2), nn.Linear(128, outputs))

    autoencoder = nn.Sequential(mlp(64, 12), mlp(12, 64), nn.Sigmoid())
    return nn.ModuleDict({"autoencoder": autoencoder, "critic": mlp(64, 1)})


def build(model: nn.ModuleDict, critic_start: int) -> InitAndStep:
    def autoencoder_loss(model: Any, images: Tensor, context: ps.Context) -> tuple[Tensor, dict]:
        copies = model.autoencoder(images)
        error = F.mse_loss(copies, images)
        loss = error
        if context.step >= critic_start:  # decided on the host: a compiled step has both graphs
            loss = error + CRITIC_WEIGHT * F.softplus(-model.critic(copies)).mean()
        return loss, {"error": error}

    def critic_loss(model: Any, images: Tensor) -> Tensor:
        copies = model.autoencoder(images)
        return (F.softplus(-model.critic(images)) + F.softplus(model.critic(copies))).mean()

    lr = optim.schedules.plateau(PEAK_LR, warmup=WARMUP, patience=PATIENCE, factor=0.5, floor=3e-4)
    steady = optim.chain(optim.clip_by_global_norm(1.0), optim.adam(CRITIC_LR, betas=(0.5, 0.9)))
    late = ps.Window(start_step=critic_start)
    phases = {
        "autoencoder": ps.Phase(autoencoder_loss, optim.adam(lr), params="autoencoder.*"),
        "critic": ps.Phase(critic_loss, steady, params="critic.*", window=late),
    }
    return ps.make_step(model, phases=phases, ema=EMA_DECAY)


def main(arguments: list[str] | None = None) -> History:
    parser = argument_parser("gan", __doc__, epochs=30)
    parser.add_argument("--critic-start", type=int, default=450, help="the critic's first step")
    args = parser.parse_args(arguments)

    train, held_out = (images.flatten(1) for images, _ in load_digits())
    torch.manual_seed(args.seed)
    model = make_model().to(args.device)
    init, step = build(model, args.critic_start)
    shown = held_out[:16].to(args.device)

    def reconstruct(averaged: Any) -> dict[str, Tensor]:
        pairs = torch.stack([shown, averaged.autoencoder(shown)], 1)
        return {"digits and their copies": pairs.view(-1, 1, 8, 8)}

    state = init(seed=args.seed)
    data = ps.data.batches(train, 32, seed=args.seed)
    hooks = [ps.hooks.Sample(model, reconstruct, every=ps.hooks.Every(epochs=1))]
    _, history = fit(args, step, state, data, val_data=[held_out], hooks=hooks, log_every=225)
    print(f"Held-out squared error: {history[-1]['val/autoencoder/error']:.4f}")
    print(f"See the samples with: tensorboard --logdir {args.run_dir}")
    return history


if __name__ == "__main__":
    main()
