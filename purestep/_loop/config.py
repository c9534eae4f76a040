"""The run's config in its folder."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from purestep._checkpoint.storage import write_whole
from purestep._loop.progress import Progress
from purestep._values.plain import flattened

_CURRENT = "config.json"
_EARLIER = "earlier-configs"


def share_config(
    progress: Progress, config: dict[str, Any] | None, say: Callable[[str], None]
) -> None:
    """Rank 0 writes its config to the run's folder, and all ranks' hooks see that one."""
    run = progress.run
    hosts = progress.hosts

    def own() -> dict[str, Any]:
        if config is None or run.run_dir is None or not hosts.is_first:
            return config or {}
        return _recorded(run.run_dir, config, run.step, progress.is_finished(), say)

    run.config = hosts.attempt(own)[0]


def _recorded(
    folder: Path, config: dict[str, Any], step: int, is_finished: bool, say: Callable[[str], None]
) -> dict[str, Any]:
    """Writes the config, and keeps any other that was there. Returns the one that holds."""
    path = folder / _CURRENT
    if path.exists():
        content = path.read_bytes()
        before = _parsed(content)
        changes = "it held no config" if before is None else _changes(before, config)
        if not changes:
            return config
        if is_finished and before is not None:  # it must describe the steps that were taken
            say(f"The config differs from {path}, which stays, as no step is left: {changes}.")
            return before

        # The earlier file gets the first number that is free.
        numbers = itertools.count(len(list((folder / _EARLIER).glob("*.json"))) + 1)
        paths = (folder / _EARLIER / f"{number}-until-step-{step}.json" for number in numbers)
        kept = next(candidate for candidate in paths if not candidate.exists())
        kept.parent.mkdir(exist_ok=True)
        write_whole(kept, content)
        say(f"{_CURRENT} changes at step {step}: {changes}. The earlier file is {kept}.")

    write_whole(path, f"{json.dumps(config, indent=2, ensure_ascii=False)}\n".encode())
    return config


def _parsed(content: bytes) -> dict[str, Any] | None:
    try:
        config = json.loads(content)
        flattened(config, _CURRENT)
    except (ValueError, AttributeError):
        return None
    return dict(config)


def _changes(before: dict[str, Any], after: dict[str, Any]) -> str:
    old = _shown(before)
    new = _shown(after)
    return "; ".join(
        f"{name} from {old.get(name, 'unset')} to {new.get(name, 'unset')}"
        for name in old | new
        if old.get(name) != new.get(name)
    )


def _shown(config: dict[str, Any]) -> dict[str, str]:
    entries = flattened(config, "config").items()
    return {name: json.dumps(value, ensure_ascii=False, sort_keys=True) for name, value in entries}
