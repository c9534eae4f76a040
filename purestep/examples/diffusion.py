"""A diffusion model that draws digits with its EMA's weights. TensorBoard shows its samples."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import purestep as ps
from purestep import optim
from purestep.examples._shared import InitAndStep, Split, argument_parser, fit, load_digits

LR = 2e-3
WARMUP = 50
TOP_DECAY = 0.999
BATCH_SIZE = 120
SAMPLING_STEPS = 32
PIXELS = 64
FREQUENCIES = 16
REPEATS = 25  # of each image in an epoch, with other noise each time
ALL_NOISE = math.pi / 2  # a noisy image is cos(angle)·image + sin(angle)·noise


class Denoiser(nn.Module):
    """Predicts the velocity: the derivative of a noisy image in its angle."""

    def __init__(self, width: int = 128, depth: int = 3) -> None:
        super().__init__()
        self.pixels = nn.Linear(PIXELS, width)
        self.angle = nn.Linear(FREQUENCIES, width)
        self.digit = nn.Embedding(10, width)
        self.head = nn.Linear(width, PIXELS)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width)
            )
            for _ in range(depth)
        )

    def forward(self, noisy: Tensor, angle: Tensor, labels: Tensor) -> Tensor:
        waves = (angle * torch.arange(1, FREQUENCIES + 1, device=angle.device)).cos()
        hidden = self.pixels(noisy)
        condition = self.angle(waves) + self.digit(labels)
        for block in self.blocks:
            hidden = hidden + block(hidden + condition)
        return self.head(hidden)


def loss_fn(model: nn.Module, batch: Split) -> Tensor:
    clean = batch[0].flatten(1) * 2 - 1
    # The step draws these from the state's seed, so a resumed run gets the same noise.
    noise = torch.randn_like(clean)
    angle = torch.rand_like(clean[:, :1]) * ALL_NOISE
    noisy = angle.cos() * clean + angle.sin() * noise
    return F.mse_loss(model(noisy, angle, batch[1]), angle.cos() * noise - angle.sin() * clean)


def sample(model: nn.Module, labels: Tensor) -> Tensor:
    """An image for each label, by DDIM: noise is turned back to the angle 0 in equal steps."""
    noisy = torch.randn(len(labels), PIXELS, device=labels.device)
    turn = ALL_NOISE / SAMPLING_STEPS
    for left in range(SAMPLING_STEPS, 0, -1):
        velocity = model(noisy, torch.full_like(noisy[:, :1], left * turn), labels)
        noisy = math.cos(turn) * noisy - math.sin(turn) * velocity
    return ((noisy + 1) / 2).clamp(0, 1).view(-1, 1, 8, 8)


def decay(count: Any) -> Tensor:
    """Low at first, so that the EMA soon forgets the random weights that it starts from."""
    return torch.clamp((1 + count) / (10 + count), max=TOP_DECAY)


def build(model: nn.Module) -> InitAndStep:
    optimizer = optim.adamw(optim.schedules.warmup(LR, steps=WARMUP))
    return ps.make_step(model, loss_fn, optimizer, ema=ps.EMA(decay))


def agreement(asked: Split, known: Split) -> float:
    """The share of the images in ``asked`` whose nearest one in ``known`` has the same label."""
    nearest = torch.cdist(asked[0].flatten(1), known[0].flatten(1)).argmin(1)
    return float((known[1][nearest] == asked[1]).float().mean())


def main(arguments: list[str] | None = None) -> dict[str, tuple[float, float]]:
    args = argument_parser("diffusion", __doc__, epochs=10, backend=None).parse_args(arguments)

    train, held_out = load_digits()
    torch.manual_seed(args.seed)
    model = Denoiser().to(args.device)
    init, step = build(model)
    draw = ps.make_apply(model, sample, ema=True)
    shown = torch.arange(10, device=args.device).repeat(4)

    def show(run: ps.hooks.Run) -> None:
        run.log({"samples": draw(run.state, shown)})

    repeated = tuple(torch.cat([part] * REPEATS) for part in train)
    state = init(seed=args.seed)
    data = ps.data.batches(repeated, BATCH_SIZE, seed=args.seed)
    hooks = [ps.hooks.Call(show, every=ps.hooks.Every(epochs=1))]
    state, _ = fit(args, step, state, data, val_data=[held_out], hooks=hooks, log_every=150)

    labels = train[1]
    images = {
        "averaged weights": ps.predict(draw, state, [labels]),
        "last weights": ps.predict(ps.make_apply(model, sample), state, [labels]),
        "training images": train[0],
    }
    scores = {
        name: (agreement((own, labels), held_out), agreement(held_out, (own, labels)))
        for name, own in images.items()
    }
    print("Legible: the share of images whose nearest held-out digit has their label.")
    print("Covered: the share of held-out digits whose nearest image has their label.")
    for name, (legible, covered) in scores.items():
        print(f"{name:>16}: {legible:.1%} legible, {covered:.1%} covered")
    print(f"See the samples with: tensorboard --logdir {args.run_dir}")
    return scores


if __name__ == "__main__":
    main()
