"""The checkpoint format: a folder with a manifest, and the safetensors files that it lists.

Tensor files have fresh names and the manifest is replaced last, in one rename. So whenever a write
stops, the folder holds the whole old checkpoint, the whole new one, or no manifest.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import re
import uuid
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from purestep._checkpoint import locks, tensor_file
from purestep._checkpoint.tensor_file import Stored

FORMAT = "purestep-checkpoint"
VERSION = 4
MANIFEST = "manifest.json"
LARGEST_MANIFEST = 64 * 2**20
DEEPEST_MANIFEST = 128
REPAIR = "Use an earlier one, or copy it again."
_OWN_FILE = re.compile(r"tensors-[0-9a-f]{12}\.safetensors|manifest-[0-9a-f]{12}\.partial|\.tmp\w+")


class CheckpointError(ValueError):
    """A checkpoint is damaged, foreign or too new, or does not fit the state it is loaded into."""


class DamagedCheckpointError(CheckpointError):
    """The one kind of failure for which an older checkpoint of the same run may do."""


def _checksum(file: io.BufferedReader) -> int:
    total = 0
    while block := file.read(tensor_file.BLOCK_BYTES):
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


def write_whole(path: Path, content: bytes) -> None:
    """A reader finds the earlier file or the new one, also after a kill."""
    partial = path.with_name(f"{uuid.uuid4().hex[:12]}.partial")
    try:
        partial.write_bytes(content)
        _sync(partial)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
    _sync(path.parent)


def _body_checksum(manifest: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps([manifest["files"], manifest["values"]]).encode())


def prepare(folder: Path) -> None:
    if folder.is_file():
        raise FileExistsError(
            f"{folder} is a file, but a checkpoint is a folder. Choose another path."
        )
    if (folder / MANIFEST).exists():
        with contextlib.suppress(DamagedCheckpointError):
            read_manifest(folder)  # never overwrite another program's, or a newer release's
    folder.mkdir(parents=True, exist_ok=True)


def partial_manifest(folder: Path) -> Path:
    return folder / f"manifest-{uuid.uuid4().hex[:12]}.partial"


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Prepares a checkpoint's folder, and afterwards removes what its manifest does not list."""
    prepare(folder)
    with locks.in_turn(folder):
        try:
            yield
        finally:
            with contextlib.suppress(OSError, CheckpointError):
                listed: Any = ()
                if (folder / MANIFEST).exists():
                    listed = read_manifest(folder)["files"]
                for path in folder.iterdir():
                    if _OWN_FILE.fullmatch(path.name) and path.name not in listed:
                        path.unlink()
                folder.rmdir()  # only if the write failed and left nothing


def remove(folder: Path) -> None:
    """Deletes a checkpoint's own files, and then its folder if that leaves it empty.

    Raises a CheckpointError, and deletes nothing, if the manifest is another program's.
    """
    if folder.is_dir():
        with writing(folder):
            (folder / MANIFEST).unlink(missing_ok=True)  # first, so no half is taken for whole


def write_file(path: Path, tensors: Mapping[str, Tensor]) -> int:
    """Returns the file's checksum, once it is on the disk."""
    try:
        checksum = tensor_file.write(path, tensors)
    except OSError as error:
        if error.errno is not None:  # or else a name would replace its message
            error.filename = error.filename or str(path)  # a full disk names none
        raise
    _sync(path)
    return checksum


def publish(partial: Path, path: Path) -> None:
    """Gives a whole file its name, for good."""
    os.replace(partial, path)
    _sync(path.parent)
    _sync(path.parent.parent)


def write_tensors(folder: Path, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Write one file, and return its entry for the manifest."""
    path = folder / f"tensors-{uuid.uuid4().hex[:12]}.safetensors"
    checksum = write_file(path, tensors)
    complex_keys = [key for key, tensor in tensors.items() if tensor.is_complex()]
    return {path.name: {"bytes": path.stat().st_size, "crc32": checksum, "complex": complex_keys}}


def write_manifest(folder: Path, files: Mapping[str, Any], values: Mapping[str, Any]) -> None:
    manifest = {"format": FORMAT, "version": VERSION, "files": files, "values": values}
    text = json.dumps(manifest | {"crc32": _body_checksum(manifest)}, allow_nan=False)
    problem = _too_big(text)
    if problem:
        raise CheckpointError(f"The manifest of {folder} would be {problem}. Keep bulk in tensors.")
    partial = partial_manifest(folder)
    partial.write_text(text, encoding="ascii")
    _sync(partial)
    publish(partial, folder / MANIFEST)


def _too_big(text: str) -> str | None:
    """Python's JSON parser would run out of memory or of stack on such a text."""
    if len(text) > LARGEST_MANIFEST:
        return f"larger than {LARGEST_MANIFEST // 2**20} MiB"
    outside_strings = "".join(text.replace("\\\\", "").replace('\\"', "").split('"')[::2])
    # Setting bit 32 turns square brackets into curly ones.
    codes = torch.frombuffer(bytearray(outside_strings.encode() + b" "), dtype=torch.uint8) | 32
    depth = ((codes == ord("{")).int() - (codes == ord("}")).int()).cumsum(0, dtype=torch.int32)
    if depth.max() > DEEPEST_MANIFEST:
        return f"nested deeper than {DEEPEST_MANIFEST}"
    return None


def _damaged(folder: Path, problem: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"The checkpoint {folder} is damaged: {problem}. {REPAIR}")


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
    problem = _too_big(text)
    if problem:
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
    has_parts = all(isinstance(manifest.get(key), dict) for key in ("files", "values"))
    if version not in range(1, VERSION + 1) or not has_parts:
        raise _damaged(folder, "its manifest lacks a part")
    for name in manifest["files"]:
        if not _OWN_FILE.fullmatch(name):
            raise _damaged(folder, f"its manifest points at {name!r:.80}, outside its own files")
    if manifest.get("crc32") != _body_checksum(manifest):
        raise _damaged(folder, "its manifest does not match its checksum")
    return manifest


def read(folder: Path, share: slice = slice(None)) -> tuple[dict[str, Stored], dict[str, Any], int]:
    """A checkpoint's tensors, values and format version. ``share`` picks the files to check."""
    while True:
        manifest = read_manifest(folder)
        try:
            tensors = _tensors(folder, manifest["files"], list(manifest["files"])[share])
            return tensors, manifest["values"], manifest["version"]
        except DamagedCheckpointError:
            if read_manifest(folder) == manifest:  # or else it has just been saved over
                raise


def _opened(folder: Path, name: str) -> io.BufferedReader:
    path = folder / name
    if path.is_symlink() and path.resolve().parent != (folder / MANIFEST).resolve().parent:
        raise _damaged(folder, f"{name} is a link that leads outside its folder")
    if path.is_file():
        with contextlib.suppress(FileNotFoundError):
            return tensor_file.opened(path)
    raise _damaged(folder, f"{name} is missing")


def _tensors(folder: Path, entries: Mapping[str, Any], checked: list[str]) -> dict[str, Stored]:
    # All are opened before any is read, as a run that is alive may remove them at any moment.
    files = {name: _opened(folder, name) for name in entries}
    tensors: dict[str, Stored] = {}
    for name, file in files.items():
        entry = entries[name]
        size = os.fstat(file.fileno()).st_size
        if not isinstance(entry, dict) or size != entry.get("bytes"):
            raise _damaged(folder, f"{name} is truncated or padded, at {size} bytes")
        if name in checked and _checksum(file) != entry.get("crc32"):
            raise _damaged(folder, f"{name} does not match its checksum")
        try:
            tensors |= tensor_file.stored_in(file, set(entry["complex"]))
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise _damaged(folder, f"{name} cannot be read ({error!r})") from None
    return tensors
