"""Every optimizer class that pytorch_optimizer exports is followed exactly, or refused."""

import inspect

import pytest
import pytorch_optimizer
import torch
from own_loop import SHAPES, compare

from purestep import optim

pytestmark = pytest.mark.slow

CLASSES = {
    cls.__name__: cls
    for cls in vars(pytorch_optimizer).values()
    if isinstance(cls, type) and issubclass(cls, torch.optim.Optimizer)
}
NEED_A_CLOSURE = {"AliG", "BSAM", "FriendlySAM", "GSAM", "LBFGS", "LookSAM", "SAM", "WSAM"}
NEED_A_CLOSURE |= {"SSAM"} & {*dir(pytorch_optimizer)}  # new in 4.1.2
REFUSED = {
    "AdaHessian": "differentiates the gradient again",
    "SophiaH": "differentiates the gradient again",
    "AdaLOMO": "needs the model",
    "AdamMini": "needs the model",
    "LOMO": "needs the model",
    "DeMo": "einops|process group",
    "DistributedMuon": "process group",
    "SafeFP16Optimizer": "no param_groups",
}
IN_GROUPS = ("AdaGO", "AdaMuon", "DistributedMuon", "Muon", "MuonClip", "NorMuon")
WRAPPERS = ("Lookahead", "OrthoGrad", "PCGrad", "SafeFP16Optimizer", "ScheduleFreeWrapper", "TRAC")
OWN_SHAPES = {
    "LoRARite": {"down": (2, 5), "up": (6, 2)},
    "SpectralSphere": {"matrix": (6, 5), "square": (5, 5)},
}
# So that a short run crosses each warm-up and each refresh, before and after its checkpoint.
PERIODS = {
    "grad_accu_steps": 2,
    "inverse_steps": 7,
    "memory_length": 7,
    "num_iterations": 24,
    "precondition_frequency": 7,
    "preconditioning_compute_steps": 7,
    "start_preconditioning_step": 8,
    "update_interval": 7,
    "update_proj_gap": 9,
    "warmup_epoch": 4,
    "warmup_steps": 8,
}
LOW_RANK = {"rank": 2, "update_proj_gap": 9, "scale": 1.0, "projection_type": "std"}
OPTIONS = {"APOLLO": LOW_RANK, "Fira": LOW_RANK, "GaLore": LOW_RANK}


def as_users_make_it(name):
    cls, declared = CLASSES[name], inspect.signature(CLASSES[name]).parameters
    options = {key: PERIODS[key] for key in PERIODS if key in declared} | OPTIONS.get(name, {})

    def in_groups(params, **options):
        groups = [[p for p in params if (p.ndim > 1) == flag] for flag in (False, True)]
        return cls([{"params": g, "use_muon": bool(at)} for at, g in enumerate(groups)], **options)

    def around_adamw(params, **options):
        return cls(torch.optim.AdamW(params), **options)

    return in_groups if name in IN_GROUPS else around_adamw if name in WRAPPERS else cls, options


@pytest.mark.filterwarnings("ignore::UserWarning:pytorch_optimizer")
@pytest.mark.parametrize("name", sorted(CLASSES.keys() - NEED_A_CLOSURE - REFUSED.keys()))
def test_it_equals_its_own_loop_and_resumes_exactly(name, tmp_path):
    unused = {0: ["square"], 3: ["square"]}
    shapes = OWN_SHAPES.get(name, SHAPES)
    compare(*as_users_make_it(name), tmp_path, shapes=shapes, steps=20, unused=unused)


@pytest.mark.parametrize("name", [*REFUSED, *sorted(NEED_A_CLOSURE)])
def test_it_is_refused(name):
    make, options = as_users_make_it(name)
    declared = inspect.signature(make).parameters
    needs = {"base_optimizer": torch.optim.SGD, "num_data": 10}
    options |= {key: value for key, value in needs.items() if key in declared}
    with pytest.raises(
        ValueError, match=f"from_torch cannot.*({REFUSED.get(name, 'closure|model')})"
    ):
        optim.from_torch(make, **options).init({"matrix": torch.ones(4, 4), "bias": torch.ones(4)})
