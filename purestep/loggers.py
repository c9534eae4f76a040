"""Where `fit` reports. Each logger has its own window of exact means."""

from purestep._loop.console import Console
from purestep._loop.csv_logger import CSV
from purestep._loop.logger import Logger
from purestep._loop.tensorboard import TensorBoard
from purestep._loop.wandb_logger import WandB

__all__ = ["CSV", "Console", "Logger", "TensorBoard", "WandB"]
