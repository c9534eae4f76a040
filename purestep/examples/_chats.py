"""Chats for the examples: reading them, making them, and turning them into batches."""

from __future__ import annotations

import argparse
import hashlib
import importlib
import inspect
import json
import random
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from purestep.examples._shared import needed

IGNORED = -100
_FORM = (
    '{"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]}'
)
_ROLES = ("system", "user", "assistant")
_MODULES = """
    argparse ast base64 bisect builtins calendar cmath codecs collections configparser contextlib
    copy csv dataclasses datetime decimal difflib dis filecmp fnmatch fractions functools glob gzip
    heapq inspect io ipaddress itertools json logging math operator os pathlib pickle platform
    pprint queue random re shlex shutil socket statistics string struct subprocess sys tarfile
    tempfile textwrap threading time timeit tokenize traceback types typing uuid warnings zipfile
"""

Chat = list[dict[str, str]]
T = TypeVar("T")


class Row(NamedTuple):
    """A chat's tokens. A label is the token itself in an answer, and `IGNORED` elsewhere."""

    input_ids: Tensor
    labels: Tensor


def read_chats(path: Path) -> dict[str, Chat]:
    return read_lines(path, _checked, _FORM)


def read_lines(path: Path, checked: Callable[[Any], T], form: str) -> dict[str, T]:
    """The records of a JSON Lines file, each under the words that name it in an error.

    The text of a ValueError from ``checked`` says what is wrong with a line.
    """
    try:
        lines = path.read_bytes().splitlines()  # as text, it would also split inside strings
    except OSError as error:
        raise SystemExit(f"Cannot read {path}: {error.strerror}.") from None
    records = {}
    for number, line in enumerate(lines, start=1):
        place = f"Line {number} of {path}"
        try:
            text = line.decode("utf-8-sig")
            if text.strip():
                records[place] = checked(json.loads(text))
        except UnicodeError:
            raise SystemExit(f"{place} is not UTF-8. Save the file as UTF-8.") from None
        except json.JSONDecodeError as error:
            problem = f"is not JSON ({error.msg}: column {error.colno})"
            raise SystemExit(f"{place} {problem}. Each line must be like {form}") from None
        except ValueError as problem:
            raise SystemExit(f"{place} {problem}. Each line must be like {form}") from None
    return records


def _checked(record: Any) -> Chat:
    messages = record.get("messages") if isinstance(record, dict) else record
    if not isinstance(messages, list):
        raise ValueError('has no list of "messages"')
    if any(isinstance(one, dict) and "messages" in one for one in messages):
        raise ValueError("has a list of chats, so the file is JSON and not JSON Lines")
    for number, message in enumerate(messages, start=1):
        if not isinstance(message, dict) or message.get("role") not in _ROLES:
            raise ValueError(f'has no "role" of {", ".join(_ROLES)} in message {number}')
        if not isinstance(message.get("content"), str):
            raise ValueError(f'has no text as "content" in message {number}')
        if re.search(r"[\ud800-\udfff]", message["content"]):  # JSON can spell it; no text has it
            raise ValueError(f"has half a character in message {number}")
    if not any(message["role"] == "assistant" for message in messages):
        raise ValueError("has no message of the assistant to learn from")
    if messages[0]["role"] == "assistant":
        raise ValueError("begins with an answer, and not with a prompt")
    return [{"role": message["role"], "content": message["content"]} for message in messages]


def read_pairs(path: Path) -> dict[str, tuple[Chat, Chat]]:
    """For each line, the chat with the chosen answer and the one with the rejected answer."""

    def checked(record: Any) -> tuple[Chat, Chat]:
        for key in ("prompt", "chosen", "rejected"):
            if not (isinstance(record, dict) and isinstance(record.get(key), str)):
                raise ValueError(f'has no text as "{key}"')
        question = {"role": "user", "content": record["prompt"]}
        chosen, rejected = (
            _checked([question, {"role": "assistant", "content": record[key]}])
            for key in ("chosen", "rejected")
        )
        return chosen, rejected

    return read_lines(path, checked, '{"prompt": "...", "chosen": "...", "rejected": "..."}')


def docstring_pairs() -> dict[str, tuple[Chat, Chat]]:
    """A function's own docstring is chosen over that of the function before it."""
    chats = docstring_chats()
    others = list(chats.values())
    return {
        place: (chat, [chat[0], others[at - 1][1]])
        for at, (place, chat) in enumerate(chats.items())
    }


def docstring_chats() -> dict[str, Chat]:
    """A question about each public function and class of some standard modules, and its answer."""
    chats = {}
    answers = set()
    for module in map(importlib.import_module, _MODULES.split()):
        for name, value in sorted(vars(module).items()):
            is_public = callable(value) and not name.startswith("_")
            answer = inspect.getdoc(value) if is_public else None
            # Many share a docstring, which would put held-out answers among the training data.
            if not answer or answer in answers:
                continue
            answers.add(answer)
            full_name = f"{module.__name__}.{name}"
            chats[f"The docstring of {full_name}"] = [
                {"role": "user", "content": f"What does {full_name} do in Python?"},
                {"role": "assistant", "content": answer},
            ]
    return chats


def tokenized(tokenizer: Any, chat: Chat, max_length: int) -> Row:
    """A chat in the model's own template, cut to ``max_length``. Only its answers have labels."""
    text = tokenizer.apply_chat_template(chat, tokenize=False)
    tokens = tokenizer(
        text,
        add_special_tokens=False,  # the template has them
        truncation=True,
        max_length=max_length,
        return_offsets_mapping=True,
    )
    input_ids = torch.tensor(tokens.input_ids)
    ends = torch.tensor([end for _, end in tokens.offset_mapping])
    labels = torch.full_like(input_ids, IGNORED)
    for at, message in enumerate(chat):
        if message["role"] != "assistant":
            continue
        before = tokenizer.apply_chat_template(
            chat[:at], tokenize=False, add_generation_prompt=True
        )
        through = tokenizer.apply_chat_template(chat[: at + 1], tokenize=False)
        if not (through.startswith(before) and text.startswith(through)):
            raise ValueError("the template rewrites earlier turns, so the answers cannot be found")
        is_answer = (ends > len(before)) & (ends <= len(through))
        labels = torch.where(is_answer, input_ids, labels)
    return Row(input_ids, labels)


def row_of(place: str, chat: Chat, tokenizer: Any, max_length: int) -> Row:
    """`tokenized`, which stops the example if the model's template does not take the chat."""
    if tokenizer.chat_template is None:
        raise SystemExit(f"{tokenizer.name_or_path} has no chat template. Give another --model.")
    try:
        return tokenized(tokenizer, chat, max_length)
    except (ValueError, needed("jinja2").TemplateError) as error:
        raise SystemExit(f"{place} does not fit the model's chat template: {error}") from None


def digest_of(records: dict[str, Any], run_dir: str) -> str:
    """For the run's config. With other chats, a resumed run might validate on learned ones."""
    digest = hashlib.sha256(json.dumps(list(records.values())).encode()).hexdigest()[:16]
    config = Path(run_dir, "config.json")
    if config.is_file() and json.loads(config.read_bytes()).get("chats_digest", digest) != digest:
        raise SystemExit(f"The run in {run_dir} began with other chats. Give a new --run-dir.")
    return digest


def loaders(
    args: argparse.Namespace, rows: Any, collate: Callable[[Any], Any]
) -> tuple[DataLoader[Any], list[Any]]:
    """The batches to train on, and those that are held out: the same on every run."""
    size = args.batch_size
    # Whole batches only. A last batch of one row would need graphs of its own.
    held_out = size * min(args.val_batches, max(len(rows) // (10 * size), 1))
    if len(rows) < held_out + size:
        raise SystemExit(
            f"There are {len(rows)} chats to learn from, too few for a batch and a held-out batch. "
            "Give more chats, or a lower --batch-size."
        )
    random.Random(0).shuffle(rows)
    train = DataLoader(rows[held_out:], size, shuffle=True, drop_last=True, collate_fn=collate)
    return train, [collate(rows[at : at + size]) for at in range(0, held_out, size)]


def packed(rows: list[Row]) -> dict[str, Tensor]:
    """All rows as one. The model tells them apart by their positions, which start again."""
    features = [{name: x.tolist() for name, x in row._asdict().items()} for row in rows]
    return dict(needed("transformers").DataCollatorWithFlattening()(features))


def padded(pad_token_id: int, rows: list[Row]) -> dict[str, Tensor]:
    """A batch that is as long as its longest row."""
    input_ids = [row.input_ids for row in rows]
    return {
        "input_ids": pad_sequence(input_ids, True, pad_token_id),
        "attention_mask": pad_sequence([torch.ones_like(ids) for ids in input_ids], True, 0),
        "labels": pad_sequence([row.labels for row in rows], True, IGNORED),
    }
