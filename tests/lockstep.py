"""A recipe as purestep's step, and the comparison of what that does with `reference.Trainer`."""

import functools

import pytest
import torch

import purestep as ps
from kit import assert_trees_close
from purestep import optim
from purestep.optim import schedules
from recipes import OPTIMIZERS, PEAK_RATE, SCHEDULE_STEPS, TABLE_OPTIMIZERS, losses_and_hits

SCHEDULES = {
    "constant": PEAK_RATE,
    "cosine": schedules.cosine(PEAK_RATE, 0.1 * PEAK_RATE, steps=SCHEDULE_STEPS),
    "warmup": schedules.warmup(PEAK_RATE, steps=SCHEDULE_STEPS, start=0.2 * PEAK_RATE),
    "step": schedules.step(PEAK_RATE, every=2, factor=0.5),
}
TOLERANCES = {None: 1e-8, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def _loss(weighted, name, model, batch):
    losses, hits = losses_and_hits(model, batch, name)
    weights = batch["weights"]
    loss = ps.Mean((losses * weights).sum(), weights.sum()) if weighted else losses.mean()
    return loss, {"accuracy": hits}


def _optimizer(recipe, objective):
    def transform(cls, options):
        make = optim.sparse_adam if cls == "SparseAdam" else getattr(optim, cls.lower())
        return make(SCHEDULES[objective.schedule], **options)

    optimizer = transform(*OPTIMIZERS[objective.optimizer])
    if recipe.architecture.table and objective.params == "*":
        for_table = transform(*TABLE_OPTIMIZERS[objective.table_optimizer])
        optimizer = optim.partition({"table.*": for_table, "*": optimizer})
    if objective.clip is None:
        return optimizer
    return optim.chain(optim.clip_by_global_norm(objective.clip), optimizer)


def make_step(model, recipe):
    scale = {"scaled": True, **vars(recipe.scale)} if recipe.scale else {}
    options = {
        "precision": ps.Precision(recipe.autocast or torch.float32, **scale),
        "accumulate": recipe.accumulate,
        "ema": recipe.ema_decay and ps.EMA(recipe.ema_decay, recipe.ema_every),
    }
    phases = {
        one.name: ps.Phase(
            functools.partial(_loss, recipe.weighted, one.name),
            _optimizer(recipe, one),
            one.params,
            ps.Window(start_step=one.start_step, end_step=one.end_step, every=one.every),
        )
        for one in recipe.objectives
    }
    if None in phases:
        return ps.make_step(model, phases[None].loss_fn, phases[None].optimizer, **options)
    return ps.make_step(model, phases=phases, **options)


def assert_same_state(state, trainer):
    recipe = trainer.recipe
    tolerance = dict.fromkeys(("rtol", "atol"), TOLERANCES[recipe.autocast])
    ours = {"weights": {**state.params, **state.buffers}, "average": dict(state.ema)}
    assert_trees_close(
        ours, {"weights": trainer.weights(), "average": trainer.average}, **tolerance
    )

    counts = {name: int(getattr(state, name)) for name in ("step", "samples", "epoch")}
    assert counts == {"step": trainer.steps, "samples": trainer.samples, "epoch": trainer.epochs}
    for name, learner in trainer.learners.items():
        if recipe.accumulate > 1:
            waiting = state.counters[f"accumulated/{name}" if name else "accumulated"]
            assert int(waiting) == learner.calls, "the calls that wait"
        if recipe.scale:
            ours, theirs = state.scaler[name] if name else state.scaler, learner.scaler
            found = float(ours.scale), int(ours.good_steps)
            assert found == (theirs.scale, theirs.good_steps), "the loss scale"


def assert_same_metrics(metrics, reports, recipe):
    assert {key.partition("/")[0] if None not in reports else None for key in metrics} == {*reports}
    for name, report in reports.items():
        prefix = f"{name}/" if name else ""
        own = {k.removeprefix(prefix): v for k, v in metrics.items() if k.startswith(prefix)}
        _assert_same_report(own, report, recipe)


def _assert_same_report(metrics, report, recipe):
    def near(value):
        return pytest.approx(value, 5 * TOLERANCES[recipe.autocast], TOLERANCES[recipe.autocast])

    assert bool(metrics["skipped"]) == report["skipped"], "skipped"
    assert bool(metrics["nonfinite"]) == report["nonfinite"], "nonfinite"
    if recipe.accumulate > 1:
        assert bool(metrics["updated"]) == report.get("updated", False), "updated"
    if recipe.scale:
        assert float(metrics["loss_scale"]) == report["scale"], "loss_scale"
    if report.get("grad_norm") is not None:
        assert float(metrics["grad_norm"]) == near(report["grad_norm"]), "grad_norm"
    if "lr" in report:
        rates = [float(value) for key, value in metrics.items() if key.startswith("lr")]
        assert rates and rates == pytest.approx([report["lr"]] * len(rates)), "lr"
    assert ("loss" in metrics) == ("total" in report), "only a call with a batch has a loss"
    if "total" in report:
        loss, accuracy = metrics["loss"], metrics["accuracy"]
        assert float(loss.total) == near(report["total"]), "the loss's total"
        assert float(loss.weight) == near(report["weight"]), "the loss's weight"
        assert float(accuracy.weight) == report["examples"], "the accuracy's weight"
        if recipe.autocast is None:  # in 16 bits, logits tie
            assert float(accuracy.total) == near(report["hits"]), "the accuracy's total"


def assert_in_step(state, metrics, trainer, reports):
    """After the same call on both sides."""
    assert_same_state(state, trainer)
    assert_same_metrics(metrics, reports, trainer.recipe)
    if trainer.recipe.autocast is not None:
        # Weights a rounding apart can round apart in 16 bits, and that would grow with each call.
        for name, tensor in trainer.weights().items():
            tensor.copy_((state.params | state.buffers)[name])
