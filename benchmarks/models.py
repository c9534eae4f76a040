"""The models that the benchmarks train, with random data of the right shapes."""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def mlp(*widths: int) -> nn.Module:
    layers = [(nn.Linear(a, b), nn.ReLU()) for a, b in itertools.pairwise(widths)]
    return nn.Sequential(*list(itertools.chain(*layers))[:-1])


def _normed_conv(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = _normed_conv(width, width)
        self.second = _normed_conv(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x + self.second(F.relu(self.first(x))))


class ResNet(nn.Module):
    """Two residual blocks: one at full size, and one at half the size and twice the width."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.stem = _normed_conv(3, width)
        self.fine = Residual(width)
        self.down = _normed_conv(width, 2 * width, stride=2)
        self.coarse = Residual(2 * width)
        self.head = nn.Linear(2 * width, 10)

    def forward(self, images: Tensor) -> Tensor:
        x = self.fine(F.relu(self.stem(images)))
        return self.head(self.coarse(F.relu(self.down(x))).mean((2, 3)))


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norms = nn.ModuleList([nn.LayerNorm(width), nn.LayerNorm(width)])
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.norms[0](x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(*parts.unbind(), is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norms[1](x))


class GPT(nn.Module):
    def __init__(
        self, layers: int = 4, width: int = 128, length: int = 64, words: int = 256, heads: int = 4
    ) -> None:
        super().__init__()
        self.words = nn.Embedding(words, width)
        self.places = nn.Parameter(torch.zeros(length, width))
        self.blocks = nn.Sequential(
            *(Block(width, heads) for _ in range(layers)), nn.LayerNorm(width)
        )
        self.head = nn.Linear(width, words)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.blocks(self.words(tokens) + self.places)).flatten(0, 1)


def cross_entropy(model: Any, batch: tuple[Tensor, Tensor]) -> Tensor:
    return F.cross_entropy(model(batch[0]), batch[1].flatten())


def examples(*shape: int, count: int = 64) -> list[tuple[Tensor, Tensor]]:
    return [(torch.randn(shape), torch.randint(10, shape[:1])) for _ in range(count)]


def texts(
    size: int = 12, length: int = 64, words: int = 256, count: int = 64
) -> list[tuple[Tensor, Tensor]]:
    return [
        (torch.randint(words, (size, length)), torch.randint(words, (size, length)))
        for _ in range(count)
    ]


class LSTM(nn.Module):
    def __init__(self, words: int, width: int) -> None:
        super().__init__()
        self.table = nn.Embedding(words, width)
        self.head = nn.Linear(width, words)
        self.layers = nn.LSTM(width, width, 2, batch_first=True)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.layers(self.table(tokens))[0]).flatten(0, 1)
