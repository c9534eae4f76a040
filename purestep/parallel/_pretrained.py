"""Folders of safetensors files in Hugging Face's layout, read and written a tensor at a time."""

from __future__ import annotations

import contextlib
import copy
import importlib.util
import json
import math
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from purestep._hosts import hosts_of
from purestep._module.export import weights
from purestep._module.gathering import full_tensors, in_turn, placement_of
from purestep._module.layout import ModuleLayout, held
from purestep._module.lock import LOCK
from purestep._module.snapshot import joined
from purestep._values import checks
from purestep._values.placement import Box, as_index
from purestep._values.state import TrainState, require_state
from purestep.parallel import _peft

PathLike = str | os.PathLike[str]
Weights = PathLike | Sequence[PathLike]
_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_LEAST_FILE_BYTES = 2**26
_MOST_FILE_BYTES = 2**31
_MOST_MAPPED_BYTES = 2**24


class Files:
    """The tensors in some files or folders, under the names that a module's state has."""

    def __init__(self, weights: Weights, layout: ModuleLayout) -> None:
        paths = [weights] if isinstance(weights, str | os.PathLike) else weights
        self.title = " with ".join(map(str, paths))
        self.keys: dict[str, tuple[Path, str]] = {}
        """The file that has each key, and its spelling there."""
        self.samples: dict[str, str] = {}
        """A few values of each tensor, to compare. No rank has the time to read them all."""
        for path in map(checks.as_path, paths):
            self._add(path, layout.model)

        prefixes = {id(module): prefix for prefix, module in layout.modules.items()}
        places = layout.params + layout.buffers
        names = {joined(prefixes[id(x.module)], x.key): x.name for x in places}
        self.found: dict[str, str] = {}
        used = set()
        for own, name in names.items():
            keys = [key for key in _spellings(own, layout.model) if key in self.keys]
            used |= set(keys)
            if not keys:
                continue
            first = self.found.setdefault(name, keys[0])
            if self.samples[first] != self.samples[keys[0]]:
                raise ValueError(
                    f"The model ties {self.found[name]} to {keys[0]}, but {self.title} has other "
                    "values for each. Untie them, as with tie_word_embeddings=False."
                )

        for own, name in names.items():  # PEFT's copy of a layer, which may be a tied one
            original = names.get(_peft.original_of(own))
            if original in self.found:
                self.found.setdefault(name, self.found[original])
        self.unused = [key for key in self.keys if key not in used]

    def _add(self, path: Path, model: nn.Module) -> None:
        """What a later path has takes the place of what an earlier one has."""
        own: dict[str, tuple[Path, str]] = {}
        renamed = _renaming(model)
        for file in _files(path):
            _peft.check_adapter(file, model)
            with _opened(file) as opened:
                for stored in opened.keys():  # noqa: SIM118
                    key = renamed(stored)
                    if own.setdefault(key, (file, stored))[0] != file:
                        raise ValueError(
                            f"Both {own[key][0]} and {file} have {stored}. Pass weights= the one "
                            "file that you mean."
                        )
                    self.samples[key] = _sample(opened, stored)
        self.keys |= own

    def read(
        self, wanted: Mapping[str, tuple[tuple[int, ...], Box | None]]
    ) -> Iterator[tuple[str, Tensor]]:
        """For each name with its full shape, the part that lies in a box."""
        by_file = sorted(wanted, key=lambda name: self.keys[self.found[name]][0])
        with contextlib.ExitStack() as stack:
            current = None
            mapped = 0
            for name in by_file:
                file, key = self.keys[self.found[name]]
                # The pages that were read count as memory until the file is closed.
                if file != current or mapped > _MOST_MAPPED_BYTES:
                    stack.close()
                    opened = stack.enter_context(_opened(file))
                    current = file
                    mapped = 0
                part = _part(opened, file, key, *wanted[name])
                mapped += math.prod(wanted[name][0]) * part.itemsize
                yield name, part


def _part(opened: Any, file: Path, key: str, shape: tuple[int, ...], box: Box | None) -> Tensor:
    stored = opened.get_slice(key)
    if tuple(stored.get_shape()) != shape:
        raise ValueError(
            f"{key} is {stored.get_shape()} in {file}, but {list(shape)} in the model. Build the "
            "model from the configuration of those weights."
        )
    if box is not None and not all(box):  # only padding
        return stored[:0].new_empty(list(map(len, box)))
    if box is None:
        return opened.get_tensor(key)
    return stored[as_index(box)]


def _renaming(model: nn.Module) -> Callable[[str], str]:
    """From a key in a file to the name that ``from_pretrained`` gives it, as its rules say."""
    base: Any = model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]
    is_pretrained = any(cls.__name__ == "PreTrainedModel" for cls in type(base).__mro__)
    if not (is_pretrained and importlib.util.find_spec("transformers.conversion_mapping")):
        return str
    from transformers import conversion_mapping, core_model_loading

    rules = conversion_mapping.get_model_conversion_mapping(base)
    renamings = [rule for rule in rules if isinstance(rule, core_model_loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, core_model_loading.WeightConverter)]
    with LOCK:  # under which a model that has donated its weights still gives their names
        own = {_peft.in_base(name) for name in model.state_dict()}

    def renamed(key: str) -> str:
        if key in own:
            return key
        name, converted = core_model_loading.rename_source_key(key, renamings, converters)
        if converted is not None and not _peft.is_of_lora(key):
            raise ValueError(
                f"from_pretrained joins or splits {key} to make {name}, which weights= cannot. "
                "Load the model with from_pretrained once, and write it with ps.parallel.export."
            )
        return str(name)

    return renamed


def _spellings(name: str, model: nn.Module) -> list[str]:
    """The keys that files may have for a tensor, the closest first."""
    plain = _peft.in_base(name)
    # A Hugging Face model's file may be that of its base, or of one with a head.
    base = f"{getattr(model, 'base_model_prefix', '')}."
    return [name, *_peft.in_adapter(name, model), plain, plain.removeprefix(base), base + plain]


def _sample(opened: Any, key: str) -> str:
    stored = opened.get_slice(key)
    shape = stored.get_shape()
    if len(shape) > 1 and all(shape):
        some = stored[shape[0] // 2 : shape[0] // 2 + 1]  # a table's first row may be all zeros
    else:
        some = opened.get_tensor(key)
    return f"{shape}: {some.flatten()[:8].tolist()}"


def _opened(file: Path) -> Any:
    try:
        return safetensors.safe_open(file, "pt")
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{file} is not a whole safetensors file ({error}). Download or copy it again."
        ) from None


def _files(path: Path) -> list[Path]:
    """The safetensors files that a path stands for."""
    if path.is_file():
        return [path]
    if (path / _peft.ADAPTER).is_file():
        adapter = [path / _peft.ADAPTER]
    else:
        adapter = []
    if (path / _SINGLE).is_file():
        return [path / _SINGLE, *adapter]
    if (path / _INDEX).is_file():
        listed = json.loads((path / _INDEX).read_bytes())["weight_map"].values()
        return [*(path / name for name in dict.fromkeys(listed)), *adapter]
    if not adapter and ((path / "manifest.json").is_file() or (path / "checkpoints").is_dir()):
        raise ValueError(
            f"{path} is from ps.save or fit. Read it with ps.load(path, like=init()), to which you "
            "can pass weights_only=True."
        )
    files = sorted(path.glob("*.safetensors"))
    if not files:
        raise FileNotFoundError(
            f"There is no safetensors file at {path}. Pass weights= a file or a local folder, such "
            "as huggingface_hub.snapshot_download gives."
        )
    return files


def export(folder: PathLike, model: nn.Module, state: TrainState, *, ema: bool = False) -> None:
    """Write a state's weights, or their EMA, to a folder that ``from_pretrained`` reads.

    The files are safetensors, in the model's dtypes, with tied weights once. They replace those of
    an earlier export. A Hugging Face model's configuration goes with them, and of a PEFT model only
    the adapter is written. All ranks must call it, and rank 0 holds one file's weights at a time.
    ``init(weights=folder)`` reads them on any mesh, and ``weights=[base, folder]`` an adapter.

    >>> model = nn.Linear(2, 1)
    >>> init, step = ps.make_step(model, lambda m, x: m(x).sum(), optim.sgd(0.1))
    >>> state, _ = step(init(), torch.ones(1, 2))
    >>> ps.parallel.export(folder / "trained", model, state)
    >>> torch.equal(init(weights=folder / "trained").params["bias"], state.params["bias"])
    True
    """
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"export takes (folder, model, state), but got {folder!r:.60} first.")
    require_state(state, "export(folder, model, state)")
    folder = checks.as_path(folder)
    hosts = hosts_of(state)
    partial = folder / ".partial-export"
    names: list[list[str]] = []
    with LOCK:
        layout = ModuleLayout(model)
        own = held(layout.params) | held(layout.buffers)
    if layout.own_train.effects(False).rewritten or layout.own_train.effects(True).rewritten:
        raise ValueError(
            "This model's train() or eval() rewrites its weights, which export cannot follow. Save "
            "ps.to_module(model, state) instead."
        )
    hosts.sync_for("ps.parallel.export")
    if _peft.is_adapted(model):
        return _export_adapter(folder, layout, state, ema)
    hosts.on_first(lambda: partial.mkdir(parents=True, exist_ok=True))
    for number, tensors in enumerate(_by_file(layout, own, state, ema)):
        names.append(list(tensors))
        path = partial / str(number)
        hosts.on_first(lambda: safetensors.torch.save_file(tensors, path, {"format": "pt"}))  # noqa: B023
    hosts.on_first(lambda: _publish(partial, layout.model, names, own))


def _export_adapter(folder: PathLike, layout: ModuleLayout, state: TrainState, ema: bool) -> None:
    params, buffers = weights(state, ema)
    own = held(layout.params)
    model = layout.model
    trained = {name: params[name].detach().to(own[name].dtype) for name in layout.trainable()}
    full = full_tensors(placement_of(state), trained) | dict(buffers)
    tensors = {name: tensor.cpu() for name, tensor in full.items()}
    hosts_of(state).on_first(lambda: model.save_pretrained(str(folder), state_dict=tensors))  # type: ignore[operator]


def _by_file(
    layout: ModuleLayout, own: Mapping[str, Tensor], state: TrainState, ema: bool
) -> Iterator[dict[str, Tensor]]:
    """Each file's tensors. Only rank 0 keeps them, and only until it is asked for the next."""
    params, buffers = weights(state, ema)
    placement = placement_of(state)
    hosts = hosts_of(state)
    specs = placement.specs if placement else {}
    shaped = {name: torch.empty(spec.shape, device="meta") for name, spec in specs.items()}
    layout.check_state({**params, **shaped}, buffers)
    non_persistent = layout.non_persistent()
    shards = {**params, **{name: x for name, x in buffers.items() if name not in non_persistent}}
    share = sum(own[name].nbytes for name in shards) // hosts.size
    limit = min(max(share, _LEAST_FILE_BYTES), _MOST_FILE_BYTES)

    size = 0
    tensors: dict[str, Tensor] = {}
    for names in in_turn(placement, shards):
        bucket = {name: shards[name].detach().to(own[name].dtype) for name in names}
        for name, full in full_tensors(placement, bucket).items():
            if tensors and size + full.nbytes > limit:
                yield tensors
                tensors.clear()
                size = 0
            size += full.nbytes
            if hosts.is_first:
                tensors[name] = full.to("cpu", copy=True).contiguous()
            else:  # the others need only the names
                tensors[name] = own[name]
    yield tensors


def _publish(
    partial: Path, model: nn.Module, names: list[list[str]], own: Mapping[str, Tensor]
) -> None:
    """Moves the finished files into place, and writes the index and the configuration."""
    folder = partial.parent
    count = len(names)
    files = [f"model-{number + 1:05d}-of-{count:05d}.safetensors" for number in range(count)]
    written = {str(number): file if count > 1 else _SINGLE for number, file in enumerate(files)}
    if count > 1:
        where = {name: file for file, some in zip(files, names, strict=True) for name in some}
        size = sum(own[name].nbytes for name in where)
        index = {"metadata": {"total_size": size}, "weight_map": where}
        (partial / _INDEX).write_text(json.dumps(index, indent=2), encoding="ascii")
        written[_INDEX] = _INDEX

    for name, file in written.items():
        (partial / name).replace(folder / file)
    shutil.rmtree(partial)
    for old in folder.iterdir():  # from_pretrained would prefer a single file to the index
        if _WEIGHTS.fullmatch(old.name) and old.name not in written.values():
            old.unlink()

    config = getattr(model, "config", None)
    if hasattr(config, "save_pretrained"):
        described: Any = copy.deepcopy(config)
        described.architectures = [type(model).__name__]
        described.dtype = next(iter(own.values())).dtype
        described.save_pretrained(folder)
    generation = getattr(model, "generation_config", None)
    if hasattr(generation, "save_pretrained"):
        generation.save_pretrained(folder)  # type: ignore[union-attr]
