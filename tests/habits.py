"""What real models and batches do that a pure step must follow. Each habit is a layer."""

import collections
import dataclasses
import random
import types
import weakref

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

HABITS = {}
UNCOMPILED = set()


def habit(cls=None, *, compiles=True):
    def register(cls):
        HABITS[cls.__name__] = cls
        UNCOMPILED.update([] if compiles else [cls.__name__])
        return cls

    return register if cls is None else register(cls)


class Layer(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.build()

    def build(self):
        pass

    def forward(self, x):
        return self.after(x, super().forward(x)).tanh()


# Parameters as the model's own objects


@habit
class SlicedList(Layer):
    def build(self):
        self.terms = nn.ParameterList(torch.randn(4) for _ in range(3))

    def after(self, x, y):
        return y * self.terms[0] + sum(self.terms[1:])


@habit
class SavedList(Layer):
    def build(self):
        self.penalized = [self.weight, self.bias]

    def after(self, x, y):
        return y + sum(param.square().mean() for param in self.penalized)


@habit
class KeyedByParameter(Layer):
    def build(self):
        self.gains = {self.weight: 0.5, self.bias: 2.0}

    def after(self, x, y):
        return y + sum(self.gains[param] * param.mean() for param in (self.weight, self.bias))


class Scaled(nn.Parameter):
    def scaled(self):
        return self * self.factor


@habit
class ParameterClass(Layer):
    def build(self):
        self.gain = Scaled(torch.randn(4))
        self.gain.factor = 0.25

    def after(self, x, y):
        return y * (self.gain.scaled() if isinstance(self.gain, Scaled) else 0)


@habit
class CountsOnItsWeight(Layer):
    def after(self, x, y):
        self.weight.uses = getattr(self.weight, "uses", 0) + 1
        return y / self.weight.uses


@habit
class GradientHooks(Layer):
    def build(self):
        self.weight.register_hook(lambda grad: grad * 3)

    def after(self, x, y):
        return y


@habit
class PowerIteration(Layer):
    def build(self):
        self.u = nn.Parameter(F.normalize(torch.randn(4), dim=0), requires_grad=False)

    def after(self, x, y):
        self.u.data = F.normalize(self.weight.data @ self.u.data, dim=0)
        return y / (1 + (self.u @ self.weight).norm())


# What a model changes in itself


@habit
class HiddenState(Layer):
    def build(self):
        self.hidden = None

    def after(self, x, y):
        self.hidden = y.mean(0) + (0 if self.hidden is None else self.hidden.detach() / 2)
        return y + self.hidden


@habit
class Counter(Layer):
    calls = 0

    def after(self, x, y):
        self.calls += 1
        return y * min(1, self.calls / 3)


@habit
class Annealing(Layer):
    def build(self):
        self.config = types.SimpleNamespace(temperature=2.0, stage="warm")

    def after(self, x, y):
        self.config.temperature *= 0.75
        self.config.stage = "warm" if self.config.temperature > 1 else "cold"
        return y / self.config.temperature + (self.config.stage == "cold")


@habit
class FirstBatch(Layer):
    def build(self):
        self.shift, self.ready = nn.Parameter(torch.zeros(4)), False

    def after(self, x, y):
        if not self.ready:
            self.shift.data.copy_(-y.detach().mean(0))
            self.ready = True
        return y + self.shift


@habit
class FlagInABuffer(Layer):
    def build(self):
        self.shift = nn.Parameter(torch.zeros(4))
        self.register_buffer("ready", torch.tensor(0, dtype=torch.uint8))

    def after(self, x, y):
        if self.ready.item() == 0:
            self.shift.data.copy_(-y.detach().mean(0))
            self.ready.fill_(1)
        return y + self.shift


@habit
class WarmUpInABuffer(Layer):
    def build(self):
        self.register_buffer("calls", torch.zeros(1))

    def after(self, x, y):
        self.calls += 1
        return y if self.calls > 2 else y / 2


@habit
class Bank(Layer):
    def build(self):
        self.register_buffer("bank", torch.zeros(4, 6))
        self.register_buffer("pointer", torch.zeros(1, dtype=torch.long))

    def after(self, x, y):
        negatives = self.bank.clone()
        pointer = int(self.pointer)
        self.bank[:, pointer : pointer + 2] = y[:2].detach().T
        self.pointer[0] = (pointer + 2) % 6
        return y + negatives.mean(1) + negatives[:, 0]


@habit
class RunningMeanInPlace(Layer):
    def build(self):
        self.mean = torch.zeros(4)
        self.statistics = [self.mean]

    def after(self, x, y):
        self.mean.lerp_(y.detach().mean(0).to(self.mean), 0.5)
        return y - self.statistics[0].clone()


@habit
class Window(Layer):
    def build(self):
        self.recent = collections.deque(maxlen=2)

    def after(self, x, y):
        self.recent.append(y.detach().mean(0))
        return y + sum(self.recent)


@habit
class LateBuffer(Layer):
    def build(self):
        self.register_buffer("first", None)

    def after(self, x, y):
        if self.first is None:
            self.first = y.detach().std(0)
        return y * self.first


@habit
class KeptActivations(Layer):
    def after(self, x, y):
        self.latest, self.rows = y, y.shape[0]
        self.posterior = torch.distributions.Normal(y, 1.0)
        self.activation = nn.Softplus()
        return self.activation(self.posterior.mean)


@dataclasses.dataclass
class Memory:
    total: torch.Tensor
    count: int = 0


@habit
class OwnObject(Layer):
    memory = None

    def after(self, x, y):
        self.memory = self.memory or Memory(torch.zeros_like(y[0]))
        self.memory.total = self.memory.total + y.detach().mean(0)
        self.memory.count += 1
        return y - self.memory.total / self.memory.count


@habit
class TakesTurns(Layer):
    def build(self):
        self.active, self.resting = nn.Linear(4, 4), nn.Linear(4, 4)

    def after(self, x, y):
        self.turn = not getattr(self, "turn", False)
        return (self.active if self.turn else self.resting)(y)


@habit
class OneShotHook(Layer):
    def build(self):
        def set_bias(module, inputs):
            module.bias.data.copy_(inputs[0].detach().mean(0))
            module._forward_pre_hooks.clear()

        self.register_forward_pre_hook(set_bias)

    def after(self, x, y):
        return y


@habit
class ExtraState(Layer):
    def build(self):
        self.scales = {"input": 1.0}

    def get_extra_state(self):
        return dict(self.scales)

    def set_extra_state(self, saved):
        self.scales = dict(saved)

    def after(self, x, y):
        self.scales["input"] *= 0.5
        return y * self.scales["input"]


@habit(compiles=False)
class OwnGenerators(Layer):
    def build(self):
        self.torchs = torch.Generator().manual_seed(1)
        self.others = {"numpy": np.random.default_rng(2), "python": random.Random(3)}
        self.array = np.zeros(2)

    def after(self, x, y):
        self.array += self.others["numpy"].random() + self.others["python"].random()
        return y + torch.randn(y.shape, generator=self.torchs) / (1 + self.array.sum())


# Batches. Each is made from an input and a gain, and has both as attributes.


class Plain:
    def __init__(self, x, gain):
        self.x, self.gain, self.name = x, gain, f"gain {gain}"


class Slotted:
    __slots__ = ("gain", "x")

    def __init__(self, x, gain):
        self.x, self.gain = x, gain


@dataclasses.dataclass
class WithLateField:
    x: torch.Tensor
    given: dataclasses.InitVar[float]

    def __post_init__(self, given):
        self.gain = given


class AttributeDict(dict):
    def __init__(self, x, gain):
        super().__init__(x=x, gain=gain)
        self.__dict__ = self


class Store:
    def __init__(self, owner, x):
        self.owner, self.values = weakref.ref(owner), x

    def scaled(self):
        return self.values * self.owner().factor


class WithBackReference:
    """As PyG's."""

    def __init__(self, x, gain):
        self.store, self.factor, self.gain = Store(self, x / gain), gain, gain

    x = property(lambda self: self.store.scaled())


class Marked:
    def __init__(self, x, gain):
        self.x = x.clone()
        self.x.gain = gain

    gain = property(lambda self: self.x.gain)


class Aliased:
    def __init__(self, x, gain):
        self.first = self.second = x
        self.factor = gain

    x = property(lambda self: self.first)
    gain = property(lambda self: self.factor * (self.first is self.second))


class Ordered:
    """Its items come in another order for another gain."""

    def __init__(self, x, gain):
        items = [("a", x), ("b", -2 * x)]
        self.parts, self.gain = dict(items if gain > 1 else items[::-1]), gain

    x = property(lambda self: next(iter(self.parts.values())))


Pair = collections.namedtuple("Pair", ["x", "gain"])
BATCHES = {
    cls.__name__: cls
    for cls in (Pair, Plain, Slotted, WithLateField, AttributeDict, WithBackReference)
} | {cls.__name__: cls for cls in (Marked, Aliased, Ordered)}


def loss_fn(model, batch):
    return (model(batch.x) - 0.5).square().mean() * batch.gain


def model_with(names):
    torch.manual_seed(0)
    return nn.Sequential(*(HABITS[name]() for name in names)).double()


def batches_of(kind, sizes=(5, 5, 7, 5, 6)):
    generator = torch.Generator().manual_seed(1)
    inputs = (torch.randn(size, 4, generator=generator, dtype=torch.float64) for size in sizes)
    return [BATCHES[kind](x, 0.5 + number % 3 / 2) for number, x in enumerate(inputs)]
