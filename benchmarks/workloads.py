"""The models that the benchmarks train, each with its batches."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from benchmarks import models, real_models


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
        with torch.device(self.device):
            model = self.model()
        return model, [tuple(part.to(self.device) for part in batch) for batch in self.batches()]

    @property
    def tolerance(self) -> float:
        """How far the contenders' losses may differ, relatively."""
        return 1e-3 if self.dtype is torch.float32 else 2e-2


def _on_gpu(
    title: str, model: Callable[[], nn.Module], batches: Callable[[], list[Any]], steps: int = 8
) -> Workload:
    return Workload(f"GPU: {title}, bfloat16", model, batches, steps, "cuda", torch.bfloat16)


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
OTHER_MODELS = {
    "bert": Workload(
        "BERT, 4 layers of width 256, 15% of 8×128 tokens masked",
        real_models.small_bert,
        lambda: real_models.masked_texts(8, 128, count=16),
        steps=1,
    ),
    "vit": Workload(
        "ViT, 6 layers of width 192, 16×65 patches",
        real_models.SmallViT,
        lambda: models.examples(16, 3, 32, 32),
        steps=2,
    ),
    "lstm": Workload(
        "LSTM, 2 layers of width 256, 32×32 tokens",
        lambda: models.LSTM(2000, 256),
        lambda: models.texts(32, 32, 2000),
        steps=3,
    ),
}
GPU = {
    "gpu_mlp": dataclasses.replace(CPU["mlp"], title="GPU: MLP 64-128-128-10", device="cuda"),
    "gpu_resnet18": _on_gpu(
        "ResNet-18, 32×32, batch 256",
        lambda: real_models.resnet("resnet18", classes=10),
        lambda: real_models.images(256, 32, classes=10, count=16),
        steps=32,
    ),
    "gpu_resnet50": _on_gpu(
        "ResNet-50, 224×224, batch 128",
        lambda: real_models.resnet("resnet50", classes=1000),
        lambda: real_models.images(128, 224, classes=1000, count=4),
    ),
    "gpu_gpt2": _on_gpu(
        "GPT-2 124M, 8×1,024 tokens",
        real_models.gpt2,
        lambda: models.texts(8, 1024, real_models.GPT2_WORDS, count=16),
    ),
    "gpu_bert": _on_gpu(
        "BERT-base, masked words, 16×512 tokens",
        real_models.bert,
        lambda: real_models.masked_texts(16, 512, count=16),
    ),
    "gpu_lora": _on_gpu(
        "LoRA of rank 16 on a Llama of 1.2B, 4×1,024 tokens",
        real_models.llama_with_lora,
        lambda: models.texts(4, 1024, real_models.LLAMA_WORDS, count=16),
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
