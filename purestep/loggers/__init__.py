"""Where `fit` reports. Each logger has its own interval of exact means."""

from purestep.loggers._console import Console
from purestep.loggers._csv import CSV
from purestep.loggers._logger import Logger
from purestep.loggers._tensorboard import TensorBoard
from purestep.loggers._wandb import WandB

__all__ = ["CSV", "Console", "Logger", "TensorBoard", "WandB"]
