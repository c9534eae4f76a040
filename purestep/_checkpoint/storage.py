"""The checkpoint format: a folder with a manifest, and the safetensors files that it lists.

Tensor files have fresh names and the manifest is replaced last, in one rename. So whenever a write
stops, the folder holds the whole old checkpoint, the whole new one, or no manifest.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import uuid
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

FORMAT = "purestep-checkpoint"
VERSION = 2
MANIFEST = "manifest.json"
LARGEST_MANIFEST = 64 * 2**20
DEEPEST_MANIFEST = 128
_OWN_FILE = re.compile(r"tensors-[0-9a-f]{12}\.safetensors|manifest-[0-9a-f]{12}\.partial|\.tmp\w+")


class CheckpointError(ValueError):
    """A checkpoint is damaged, foreign or too new, or does not fit the state it is loaded into."""


class DamagedCheckpointError(CheckpointError):
    """The one kind of failure for which an older checkpoint of the same run may do."""


def _checksum(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            total = zlib.crc32(block, total)
    return total


def _sync(path: Path) -> None:
    if path.is_dir() and os.name == "nt":
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _body_checksum(manifest: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps([manifest["files"], manifest["values"]]).encode())


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Prepares a checkpoint's folder, and afterwards removes what its manifest does not list."""
    if folder.is_file():
        raise FileExistsError(
            f"{folder} is a file, but a checkpoint is a folder. Choose another path."
        )
    if (folder / MANIFEST).exists():
        with contextlib.suppress(DamagedCheckpointError):
            read_manifest(folder)  # never overwrite another program's, or a newer release's
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        with contextlib.suppress(OSError, CheckpointError):
            listed = read_manifest(folder)["files"] if (folder / MANIFEST).exists() else ()
            for path in folder.iterdir():
                if _OWN_FILE.fullmatch(path.name) and path.name not in listed:
                    path.unlink()
            folder.rmdir()  # only if the write failed and left nothing


def write_tensors(folder: Path, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Write one file, and return its entry for the manifest."""
    path = folder / f"tensors-{uuid.uuid4().hex[:12]}.safetensors"
    plain, complex_keys = {}, []
    for key, tensor in tensors.items():
        # A copy, as safetensors refuses tensors that share memory.
        plain[key] = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        if tensor.is_complex():
            plain[key] = torch.view_as_real(plain[key].resolve_conj())
            complex_keys.append(key)
    try:
        safetensors.torch.save_file(plain, path)
    except safetensors.SafetensorError as error:
        raise OSError(f"Could not write {path}: {error}") from error
    path.chmod(folder.stat().st_mode & 0o666)  # safetensors leaves it to its owner alone
    _sync(path)
    entry = {"bytes": path.stat().st_size, "crc32": _checksum(path), "complex": complex_keys}
    return {path.name: entry}


def write_manifest(folder: Path, files: Mapping[str, Any], values: Mapping[str, Any]) -> None:
    manifest = {"format": FORMAT, "version": VERSION, "files": files, "values": values}
    text = json.dumps(manifest | {"crc32": _body_checksum(manifest)}, allow_nan=False)
    if problem := _too_big(text):
        raise CheckpointError(f"The manifest of {folder} would be {problem}. Keep bulk in tensors.")
    partial = folder / f"manifest-{uuid.uuid4().hex[:12]}.partial"
    partial.write_text(text, encoding="ascii")
    _sync(partial)
    os.replace(partial, folder / MANIFEST)
    _sync(folder)
    _sync(folder.parent)


def _too_big(text: str) -> str | None:
    if len(text) > LARGEST_MANIFEST:
        return f"larger than {LARGEST_MANIFEST // 2**20} MiB"
    outside_strings = "".join(text.replace("\\\\", "").replace('\\"', "").split('"')[::2])
    codes = torch.frombuffer(bytearray(outside_strings.encode() + b" "), dtype=torch.uint8) | 32
    depth = ((codes == ord("{")).int() - (codes == ord("}")).int()).cumsum(0, dtype=torch.int32)
    return f"nested deeper than {DEEPEST_MANIFEST}" if depth.max() > DEEPEST_MANIFEST else None


def _damaged(folder: Path, problem: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(
        f"The checkpoint {folder} is damaged: {problem}. Use an earlier one, or copy it again."
    )


def _foreign(path: Path, reason: str) -> CheckpointError:
    return CheckpointError(
        f"{path} is not a purestep checkpoint: {reason}. Pass a folder from ps.save or a run_dir. "
        "To start from other weights, load them into the model before init()."
    )


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    if not folder.exists():
        raise FileNotFoundError(f"There is no checkpoint at {folder}.")
    if not path.is_file():
        raise _foreign(folder, "it is a file" if folder.is_file() else f"it has no {MANIFEST}")
    with path.open("rb") as file:
        text = file.read(LARGEST_MANIFEST + 1).decode("utf-8-sig", errors="replace")
    if problem := _too_big(text):
        raise _damaged(folder, f"its manifest is {problem}")
    try:
        manifest = json.loads(text)
    except ValueError as error:
        raise _damaged(folder, f"its manifest is not whole JSON ({error})") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise _foreign(folder, f"its {MANIFEST} is another program's")
    version = manifest.get("version")
    if isinstance(version, int) and version > VERSION:
        raise CheckpointError(
            f"The checkpoint {folder} has format version {version}, which is newer than the "
            f"{VERSION} that this purestep reads. Upgrade purestep."
        )
    if version not in range(1, VERSION + 1) or not all(
        isinstance(manifest.get(k), dict) for k in ("files", "values")
    ):
        raise _damaged(folder, "its manifest lacks a part")
    for name in manifest["files"]:
        if not _OWN_FILE.fullmatch(name):
            raise _damaged(folder, f"its manifest points at {name!r:.80}, outside its own files")
    if manifest.get("crc32") != _body_checksum(manifest):
        raise _damaged(folder, "its manifest does not match its checksum")
    return manifest


def read(folder: Path) -> tuple[dict[str, Tensor], dict[str, Any], int]:
    """A checkpoint's tensors, values and format version, checked."""
    manifest = read_manifest(folder)
    tensors: dict[str, Tensor] = {}
    for name, entry in manifest["files"].items():
        path = folder / name
        if path.is_symlink() and path.resolve().parent != (folder / MANIFEST).resolve().parent:
            raise _damaged(folder, f"{name} is a link that leads outside its folder")
        if not path.is_file():
            raise _damaged(folder, f"{name} is missing")
        if not isinstance(entry, dict) or path.stat().st_size != entry.get("bytes"):
            raise _damaged(folder, f"{name} is truncated or padded, at {path.stat().st_size} bytes")
        if _checksum(path) != entry.get("crc32"):
            raise _damaged(folder, f"{name} does not match its checksum")
        try:
            loaded = safetensors.torch.load_file(path)
            loaded |= {key: torch.view_as_complex(loaded[key]) for key in entry["complex"]}
        except (safetensors.SafetensorError, KeyError) as error:
            raise _damaged(folder, f"{name} cannot be read ({error})") from None
        tensors |= loaded
    return tensors, manifest["values"], manifest["version"]
