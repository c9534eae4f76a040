"""Which releases of torch have the private calls that this folder makes."""

from __future__ import annotations

import os
import traceback

import torch

RELEASES = "torch>=2.11,<2.17"
_FOLDER = os.path.dirname(__file__) + os.sep
_ADVICE = (
    f"torch {torch.__version__} lacks a private call that purestep needs; "
    f"install a release that works, with pip install '{RELEASES}'"
)


def explain_if_missing(error: BaseException | None) -> str | None:
    """If an error means that torch has dropped or changed a call, adds the repair and gives it."""
    if not isinstance(error, AttributeError | ImportError | TypeError):
        return None
    if _ADVICE not in getattr(error, "__notes__", ()):
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        is_from_here = bool(frames) and frames[-1].f_code.co_filename.startswith(_FOLDER)
        if not is_from_here or not _is_about_torch(error):
            return None
        error.add_note(_ADVICE)
    return _ADVICE


def _is_about_torch(error: Exception) -> bool:
    """Not if this folder was given the wrong kind of value, such as None for a tensor."""
    if isinstance(error, AttributeError):
        owner = getattr(error.obj, "__name__", None) or type(error.obj).__module__
        return str(owner).startswith("torch") or type(error.obj).__module__.startswith("torch")
    return isinstance(error, ImportError) or "unexpected keyword" in str(error)
