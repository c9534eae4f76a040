"""scikit-learn's 1,797 handwritten digits of 8×8 pixels, for the examples."""

from __future__ import annotations

import importlib
from typing import Any

import torch
from torch import Tensor

Split = tuple[Tensor, Tensor]


def needed(module: str) -> Any:
    """A module from the ``examples`` extra."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise SystemExit(
            f"This example needs {error.name}. In the checkout, run: pip install '.[examples]'"
        ) from None


def load_digits() -> tuple[Split, Split]:
    """Images of [n, 1, 8, 8] in [0, 1] with their labels: 1,440 to train on, and 357 held out."""
    digits = needed("sklearn.datasets").load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    labels = torch.tensor(digits.target, dtype=torch.int64)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    train, held_out = order[:1440], order[1440:]
    return (images[train], labels[train]), (images[held_out], labels[held_out])


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"
