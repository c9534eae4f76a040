"""What PEFT does to a model's names and layers."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from torch import nn

PREFIX = "base_model.model."
ADAPTER = "adapter_model.safetensors"
# The settings that change what given weights compute, and do not show in their shapes.
_DECIDING = (
    *("peft_type", "lora_alpha", "alpha", "alpha_pattern", "use_rslora", "use_dora"),
    *("fan_in_fan_out", "scaling", "projection_prng_key", "random_loc_seed"),
)
_COPY = re.compile(r"\.modules_to_save\.[^.]+\.")
_ORIGINAL = ".original_module."


def is_adapted(model: nn.Module) -> bool:
    return hasattr(model, "peft_config")


def check_adapter(file: Path, model: Any) -> None:
    """An adapter's weights mean something else under other settings, such as another alpha."""
    if file.name != ADAPTER:
        return
    if not is_adapted(model):
        raise ValueError(
            f"{file} is an adapter, but the model has none. Wrap it with peft.get_peft_model; "
            "or, for the base alone, pass weights= its own files."
        )
    settings = file.with_name("adapter_config.json")
    if not settings.is_file():
        return
    saved = json.loads(settings.read_bytes())
    own = model.peft_config[_active_adapter(model)].to_dict()
    odd = [key for key in _DECIDING if (saved.get(key) or None) != (own.get(key) or None)]
    if odd:
        differences = (f"{key}={saved.get(key)!r}, not {own.get(key)!r}" for key in odd)
        raise ValueError(
            f"{settings} has {'; '.join(differences)} as the model has. Build the model with "
            f"peft.PeftConfig.from_pretrained({str(file.parent)!r}), and inference_mode=False."
        )


def _active_adapter(model: Any) -> str:
    active = getattr(model, "active_adapter", None)
    if isinstance(active, str):
        return active
    return next(iter(model.peft_config))


def is_of_lora(name: str) -> bool:
    return ".lora_" in f".{name}"


def needs_no_weights(name: str) -> bool:
    """An adapter may be new, and a layer of which PEFT trains a copy is not used."""
    return is_of_lora(name) or _ORIGINAL in name


def original_of(name: str) -> str:
    """For a tensor in a trained copy of a layer, its name in that layer. Others keep theirs."""
    return _COPY.sub(_ORIGINAL, name)


def in_base(name: str) -> str:
    """A name as it was before the model was wrapped."""
    return name.removeprefix(PREFIX).replace(".base_layer.", ".").replace(_ORIGINAL, ".")


def in_adapter(name: str, model: nn.Module) -> list[str]:
    """The keys that an adapter's file may have for a tensor. DoRA's lack the last part."""
    if not is_adapted(model):
        return []
    adapter = re.escape(str(model.active_adapter))
    key = re.sub(rf"(\.modules_to_save)?\.{adapter}(?=\.|$)", "", name)
    return [key, key.removesuffix(".weight")]


def linear_parts(name: str, module: Any, axis: int) -> list[str]:
    """The layers to slice for one. LoRA is Wx + BAx: B goes with W's outputs, A with its inputs."""
    if not hasattr(module, "lora_A") or any(module.use_dora.values()):
        return [name]
    factor = "lora_A" if axis else "lora_B"
    return [f"{name}.base_layer", *(f"{name}.{factor}.{key}" for key in getattr(module, factor))]


def reset_lora(module: Any, model: Any) -> None:
    """Initialises the factors of a module, if it has any."""
    for adapter in getattr(module, "lora_A", ()):
        way = model.peft_config[adapter].init_lora_weights
        if way not in (True, "gaussian"):
            raise ValueError(f"init_lora_weights={way!r} needs a model that is not on meta.")
        module.reset_lora_parameters(adapter, way)
