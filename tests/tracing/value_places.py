"""The many places in which a user's code may keep a Python value."""

import collections
import contextvars
import dataclasses
import functools
import threading
import types
import weakref

import torch
from torch import nn


def module_with(source):
    """A module of a user's, with globals of its own."""
    module = types.ModuleType("settings_of_a_test")
    vars(module).update(torch=torch, nn=nn, functools=functools)
    exec(source, vars(module))
    return module


# Each of these keeps a value somewhere, and returns a way to read it and a way to replace it.
PLACES = {}


def place(make):
    PLACES[make.__name__] = make


def in_source(name, source, read, write):
    """``source`` keeps VALUE, ``read`` is an expression, and ``write`` a statement about NEW."""

    def make(value):
        module = module_with("")
        module.VALUE = value
        exec(f"{source}\ndef read(): return {read}\ndef write(NEW): {write}", vars(module))
        return module.read, module.write

    PLACES[name] = make


in_source("global", "", "VALUE", "global VALUE; VALUE = NEW")
in_source("globals_by_name", "", "globals()['VALUE']", "globals()['VALUE'] = NEW")
for name, method, read in [
    ("method", "def get(self)", "a.get()"),
    ("property", "@property\n def get(self)", "a.get"),
    ("static_method", "@staticmethod\n def get()", "A.get()"),
    ("operator", "def __getitem__(self, at)", "a[0]"),
    ("decorated_method", "@torch.no_grad()\n def get(self)", "a.get()"),
]:
    source = f"class A:\n {method}: return VALUE\na = A()"
    in_source(f"global_of_a_{name}", source, read, "global VALUE; VALUE = NEW")
FAMILY = "class A: v = VALUE\nclass B(A): pass\nb = B()"
in_source("class_attribute", FAMILY, "b.v", "A.v = NEW")
in_source("hidden_by_a_subclass", FAMILY, "b.v", "B.v = NEW")
in_source("hidden_by_an_instance", FAMILY, "b.v", "b.v = NEW")
in_source("class_of_a_new_object", FAMILY, "B().v", "A.v = NEW")
in_source("changed_class", FAMILY, "b.v", "b.__class__ = type('C', (), {'v': NEW})")
in_source("default_of_getattr", FAMILY, "getattr(b, 'w', VALUE)", "b.w = NEW")
in_source("computed_name", f"{FAMILY}\nb.w1 = VALUE", "getattr(b, f'w{1}')", "b.w1 = NEW")
in_source(
    "replaced_method",
    "class A:\n def get(self): return VALUE\na = A()",
    "a.get()",
    "A.get = lambda self: NEW",
)
in_source("slot", "class A: __slots__ = ('v',)\na = A(); a.v = VALUE", "a.v", "a.v = NEW")
in_source("default_argument", "def f(v=VALUE): return v", "f()", "f.__defaults__ = (NEW,)")
in_source("keyword_default", "def f(*, v=VALUE): return v", "f()", "f.__kwdefaults__['v'] = NEW")
in_source("function_attribute", "def f(): return f.v\nf.v = VALUE", "f()", "f.v = NEW")
in_source(
    "reloaded_code",
    "def f(): return VALUE\ndef g(): return OTHER",
    "f()",
    "global OTHER; OTHER = NEW; f.__code__ = g.__code__",
)
in_source(
    "aliased_name",
    "class A:\n def __getattr__(self, key): return self.__dict__[key + '_']\na = A(); a.v_ = VALUE",
    "a.v",
    "a.v_ = NEW",
)


@place
def enclosed(value):
    def write(new):
        nonlocal value
        value = new

    return lambda: value, write


@place
def python_module(value):
    config = module_with("")
    config.alpha = value
    return lambda: config.alpha, functools.partial(setattr, config, "alpha")


@place
def dataclass(value):
    held = dataclasses.make_dataclass("Held", ["beta"])(value)
    return lambda: held.beta, functools.partial(setattr, held, "beta")


@place
def attribute_of_a_layer(value):
    layer = nn.Identity()
    layer.gain = value
    return lambda: layer.gain, functools.partial(setattr, layer, "gain")


@place
def list_of_dicts(value):
    held = [{"w": 0}, {"w": value}]
    return lambda: held[1]["w"], functools.partial(held[1].__setitem__, "w")


@place
def deep_in_tuples(value):
    inner = [value]
    held = ({"a": ({"b": collections.deque([inner])},)},)
    return lambda: held[0]["a"][0]["b"][0][0], functools.partial(inner.__setitem__, 0)


@place
def long_list(value):
    held = [value] * 1500
    return lambda: held[1234], functools.partial(held.__setitem__, 1234)


@place
def key_of_a_dict(value):
    held = {0: None}
    values = [value]

    def write(new):
        values.append(new)
        held.clear()
        held[len(values) - 1] = None

    return lambda: values[next(iter(held))], write


@place
def argument_of_a_partial(value):
    held = [value]
    return functools.partial(lambda some: some[0], held), functools.partial(held.__setitem__, 0)


@place
def method_of_a_dict(value):
    held = {"k": value}
    get = held.get
    return lambda: get("k"), functools.partial(held.__setitem__, "k")


@place
def read_only_view(value):
    held = {"k": value}
    view = types.MappingProxyType(held)
    return lambda: view["k"], functools.partial(held.__setitem__, "k")


@place
def user_dict(value):
    held = collections.UserDict(k=value)
    return lambda: held["k"], functools.partial(held.__setitem__, "k")


@place
def weak_reference(value):
    held = type("Held", (), {})()
    held.v, reference = value, weakref.ref(held)
    return lambda: reference().v, functools.partial(setattr, held, "v")


@place
def thread_local(value):
    held = threading.local()
    held.v = value
    return lambda: held.v, functools.partial(setattr, held, "v")


@place
def context_variable(value):
    held = contextvars.ContextVar("held", default=value)
    return lambda: held.get(), held.set
