"""The benchmarks' models in JAX, trained with optax from the same first weights."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from torch import nn

from benchmarks import contenders, models, timing

Arrays = dict[str, jax.Array]


def _first_values(model: nn.Module) -> tuple[Arrays, Arrays]:
    """Parameters and running statistics, in the layouts that XLA likes best."""
    params = {}
    for name, param in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        if isinstance(owner, nn.Linear | nn.Conv2d) and param.ndim > 1:
            param = param.permute(*range(2, param.ndim), 1, 0)
        params[name] = jnp.array(param.detach().cpu().numpy())
    buffers = {
        n: jnp.array(b.cpu().numpy()) for n, b in model.named_buffers() if b.is_floating_point()
    }
    return params, buffers


class _Forward:
    """Runs a torch module's structure on JAX's arrays. Images have their channels last."""

    def __init__(self, model: nn.Module, params: Arrays, buffers: Arrays) -> None:
        self._names = {module: f"{name}.".lstrip(".") for name, module in model.named_modules()}
        self._params = params
        self.buffers = dict(buffers)

    def __call__(self, module: Any, x: jax.Array) -> jax.Array:
        prefix = self._names[module]
        weight, bias = (self._params.get(prefix + key) for key in ("weight", "bias"))
        match module:
            case nn.Sequential():
                for layer in module:
                    x = self(layer, x)
                return x
            case nn.Linear():
                return x @ weight + bias
            case nn.ReLU():
                return jax.nn.relu(x)
            case nn.GELU():
                return jax.nn.gelu(x, approximate=False)
            case nn.Embedding():
                return weight[x]
            case nn.LayerNorm():
                return jax.nn.standardize(x, epsilon=module.eps) * weight + bias
            case nn.Conv2d():
                padding = [(p, p) for p in module.padding]
                axes = ("NHWC", "HWIO", "NHWC")
                return jax.lax.conv_general_dilated(
                    x, weight, module.stride, padding, dimension_numbers=axes
                )
            case nn.BatchNorm2d():
                mean = x.mean((0, 1, 2))
                variance = x.var((0, 1, 2))
                count = x.size // x.shape[-1]
                for key, new in (("mean", mean), ("var", variance * count / (count - 1))):
                    name = f"{prefix}running_{key}"
                    self.buffers[name] += module.momentum * (new - self.buffers[name])
                return (x - mean) * (jax.lax.rsqrt(variance + module.eps) * weight) + bias
            case models.Residual():
                return jax.nn.relu(x + self(module.second, jax.nn.relu(self(module.first, x))))
            case models.ResNet():
                x = self(module.fine, jax.nn.relu(self(module.stem, x.transpose(0, 2, 3, 1))))
                x = self(module.coarse, jax.nn.relu(self(module.down, x)))
                return self(module.head, x.mean((1, 2)))
            case models.Block():
                parts = self(module.qkv, self(module.norms[0], x))
                parts = jnp.unstack(parts.reshape(*x.shape[:2], 3, module.heads, -1), axis=2)
                attended = jax.nn.dot_product_attention(*parts, is_causal=True)
                x = x + self(module.out, attended.reshape(x.shape))
                return x + self(module.mlp, self(module.norms[1], x))
            case models.GPT():
                x = self(module.blocks, self(module.words, x) + self._params["places"])
                return self(module.head, x.reshape(-1, x.shape[-1]))
        raise TypeError(f"There is no JAX version of {type(module).__name__}.")


def with_jax(model: nn.Module, batches: Sequence[Any], device: str = "cpu") -> timing.Contender:
    """One jitted step with donation. ``batches`` become JAX's arrays beforehand."""
    jax.config.update("jax_platforms", device)
    optimizer = optax.chain(
        optax.clip_by_global_norm(contenders.MAX_NORM),
        optax.adamw(contenders.LR, weight_decay=contenders.WEIGHT_DECAY),
    )

    def loss_fn(params: Arrays, buffers: Arrays, batch: Any) -> tuple[jax.Array, Arrays]:
        forward = _Forward(model, params, buffers)
        logits = forward(model, batch[0])
        labels = batch[1].flatten()
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return losses.mean(), forward.buffers

    @jax.jit(donate_argnums=0)
    def step(state: Any, batch: Any) -> tuple[Any, jax.Array]:
        params, buffers, opt_state = state
        (loss, buffers), grads = jax.value_and_grad(loss_fn, has_aux=True)(params, buffers, batch)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), buffers, opt_state), loss

    params, buffers = _first_values(model)
    state = params, buffers, optimizer.init(params)
    arrays = {
        id(batch): tuple(jnp.array(part.cpu().numpy()) for part in batch) for batch in batches
    }

    def train(batch: Any) -> jax.Array:
        nonlocal state
        state, loss = step(state, arrays[id(batch)])
        return loss

    return timing.in_turn(train)


def peak_bytes() -> int:
    """On a GPU."""
    return jax.devices()[0].memory_stats()["peak_bytes_in_use"]
