"""What the examples have in common."""

from __future__ import annotations

import argparse
import importlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import purestep as ps

Split = tuple[Tensor, Tensor]
History = list[dict[str, float]]
InitAndStep = tuple[Callable[..., ps.TrainState], Any]
NEW_TOKENS = 32


def needed(module: str) -> Any:
    """A module from the ``examples`` extra."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise SystemExit(
            f"This example needs {error.name}. In the checkout, run: pip install '.[examples]'"
        ) from None


def load_digits() -> tuple[Split, Split]:
    """scikit-learn's digits, as images of [n, 1, 8, 8] in [0, 1]: 1,440, and 357 held out."""
    digits = needed("sklearn.datasets").load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    labels = torch.tensor(digits.target, dtype=torch.int64)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    train = order[:1440]
    held_out = order[1440:]
    return (images[train], labels[train]), (images[held_out], labels[held_out])


def pretrained(
    name: str, device: str = "cpu", dtype: torch.dtype | None = None, bits: int | None = None
) -> tuple[Any, Any]:
    """A causal language model in training mode, and its tokenizer. ``bits`` quantizes it."""
    transformers = needed("transformers")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="right")
    except OSError as error:
        problem = f"--model {name} is neither a model's folder nor a name that the Hub gives"
        raise SystemExit(f"{problem}: {error}") from None
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    # On a GPU it would otherwise fetch kernels from the Hub, which a compiler cannot fuse.
    options: dict[str, Any] = {"dtype": dtype or "auto", "use_kernels": False}
    if bits is None:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, **options).to(device)
        return model.train(), tokenizer
    needed("bitsandbytes")
    quantization = transformers.BitsAndBytesConfig(
        load_in_4bit=bits == 4,
        load_in_8bit=bits == 8,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=dtype,
        llm_int8_threshold=0.0,  # to set outliers apart gives shapes that no graph can know
    )
    options |= {"quantization_config": quantization, "device_map": device}
    return transformers.AutoModelForCausalLM.from_pretrained(name, **options).train(), tokenizer


def with_lora(base: nn.Module, rank: int, seed: int) -> Any:
    """An adapter on every linear layer but the head."""
    peft = needed("peft")
    torch.manual_seed(seed)
    settings = {"r": rank, "lora_alpha": 2 * rank, "target_modules": "all-linear"}
    return peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **settings))


def export(model: nn.Module, state: ps.TrainState, tokenizer: Any, folder: str) -> None:
    trained: Any = ps.to_module(model, state)
    trained.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    loader = "AutoModelForCausalLM"
    if hasattr(trained, "peft_config"):
        loader = "peft.AutoPeftModelForCausalLM"
    print(f"Load it with {loader}.from_pretrained({folder!r}).")


def token_log_probabilities(model: nn.Module, input_ids: Tensor, **inputs: Tensor) -> Tensor:
    """Of each token but the first, given those before it."""
    logits = model(input_ids=input_ids, **inputs, use_cache=False).logits[:, :-1]
    return logits.float().log_softmax(-1).gather(-1, input_ids[:, 1:, None]).squeeze(-1)


class Samples(ps.hooks.Hook):
    """After each validation, logs how the model goes on from a prompt."""

    def __init__(self, model: nn.Module, tokenizer: Any, prompt: Any) -> None:
        def write(model: Any, prompt: Any) -> str:
            options = {"max_new_tokens": NEW_TOKENS, "pad_token_id": tokenizer.pad_token_id}
            tokens = model.generate(**prompt, do_sample=True, **options)
            return str(tokenizer.decode(tokens[0], skip_special_tokens=True))

        self._write = ps.make_apply(model, write)
        self._prompt = prompt

    def on_validation(self, run: ps.hooks.Run) -> None:
        # With the same noise each time, samples differ only by what the model has learned.
        run.log({"sample": self._write(run.state.replace(step=0), self._prompt)})


def loss_and_accuracy(model: nn.Module, batch: Split) -> tuple[Tensor, dict[str, Any]]:
    logits = model(batch[0])
    return F.cross_entropy(logits, batch[1]), {"accuracy": ps.metrics.accuracy(logits, batch[1])}


def fit(args: argparse.Namespace, step: Any, state: Any, data: Any, **options: Any) -> Any:
    """`ps.fit` as the flags of `argument_parser` say. With a backend, it compiles the step.

    Validation stays uncompiled: a few forward passes take less time than compiling them would.
    """
    options = {"epochs": args.epochs, "run_dir": args.run_dir} | options
    if args.backend is None:
        return ps.fit(step, state, data, compile=False, **options)
    if "val_data" in options:
        options["eval_step"] = step.evaluate
    return ps.fit(ps.jit(step, donate=True, backend=args.backend), state, data, **options)


def positive(text: str) -> int:
    """The type of a flag that counts something."""
    count = int(text)
    if count < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, but is {count}")
    return count


def argument_parser(
    name: str, description: str | None, *, epochs: int, backend: str | None = "inductor"
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"python -m purestep.examples.{name}",
        description=description,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--epochs", type=int, default=epochs, help="in total, across resumes")
    parser.add_argument("--run-dir", default=f"runs/{name}", help="for logs and checkpoints")
    parser.add_argument("--seed", type=int, default=0, help="for weights, data order and dropout")
    parser.add_argument("--device", default=device, help="where to train")
    purpose = "to compile with: 'inductor', or 'eager', which needs no C++ compiler"
    parser.add_argument("--backend", default=backend, help=purpose)
    return parser
