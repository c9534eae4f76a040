"""The models that the benchmarks train, each with its batches."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from benchmarks import models


@dataclasses.dataclass(frozen=True)
class Workload:
    title: str
    model: Callable[[], nn.Module]
    batches: Callable[[], list[Any]]
    steps: int
    """In a round; a multiple of the steps in a scan."""
    device: str = "cpu"
    dtype: torch.dtype = torch.float32

    def build(self, seed: int = 0) -> tuple[nn.Module, list[Any]]:
        torch.manual_seed(seed)
        model = self.model().to(self.device)
        return model, [tuple(part.to(self.device) for part in batch) for batch in self.batches()]

    @property
    def tolerance(self) -> float:
        """How far the contenders' losses may differ, relatively."""
        return 1e-3 if self.dtype is torch.float32 else 2e-2


CPU = {
    "mlp": Workload(
        "MLP 64-128-128-10, batch 32",
        lambda: models.mlp(64, 128, 128, 10),
        lambda: models.examples(32, 64, count=2048),
        steps=200,
    ),
    "wide_mlp": Workload(
        "MLP 784-512-512-10, batch 128",
        lambda: models.mlp(784, 512, 512, 10),
        lambda: models.examples(128, 784, count=512),
        steps=24,
    ),
    "cnn": Workload(
        "Residual CNN, 32×32, batch 32",
        models.ResNet,
        lambda: models.examples(32, 3, 32, 32),
        steps=3,
    ),
    "gpt": Workload("GPT, 4 layers of width 128, 12×64 tokens", models.GPT, models.texts, steps=4),
}
GPU = {
    "gpu_mlp": dataclasses.replace(CPU["mlp"], title="GPU: MLP 64-128-128-10", device="cuda"),
    "gpu_cnn": Workload(
        "GPU: residual CNN of width 128, batch 512, bfloat16",
        lambda: models.ResNet(128),
        lambda: models.examples(512, 3, 32, 32, count=16),
        steps=8,
        device="cuda",
        dtype=torch.bfloat16,
    ),
    "gpu_gpt": Workload(
        "GPU: GPT, 12 layers of width 768, 8×1024 tokens, bfloat16",
        lambda: models.GPT(12, 768, length=1024, words=50_304, heads=12),
        lambda: models.texts(8, 1024, words=50_304, count=16),
        steps=8,
        device="cuda",
        dtype=torch.bfloat16,
    ),
}
AVAILABLE = CPU | GPU if torch.cuda.is_available() else CPU
LARGE_GPT = Workload(
    "GPT of 51 million parameters, 8×256 tokens",
    lambda: models.GPT(4, 1024, length=256, heads=16),
    lambda: models.texts(8, 256, count=1),
    steps=3,
    device="cuda" if torch.cuda.is_available() else "cpu",
)
