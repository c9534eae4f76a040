"""The loop that a careful person writes with ``torch.optim``. It uses nothing of purestep's.

It trains a module in place, reads ``.grad``, and decides everything with ``if``.
"""

import copy
import fnmatch
import math

import torch

from recipes import OPTIMIZERS, PEAK_RATE, SCHEDULE_STEPS, TABLE_OPTIMIZERS, losses_and_hits


def rate(schedule, updates):
    progress = min(updates / SCHEDULE_STEPS, 1)
    factors = {
        "constant": 1,
        "cosine": 0.1 + 0.9 * (1 + math.cos(math.pi * progress)) / 2,
        "warmup": 0.2 + 0.8 * progress,
        "step": 0.5 ** (updates // 2),
    }
    return PEAK_RATE * factors[schedule]


def norm_of(grads):
    return math.sqrt(sum(float(grad.to_dense().double().square().sum()) for grad in grads))


class Scaler:
    """What ``torch.amp.GradScaler`` does to its scale."""

    def __init__(self, settings):
        self.settings, self.scale, self.good_steps = settings, settings.init_scale, 0

    def update(self, finite):
        self.good_steps = self.good_steps + 1 if finite else 0
        if not finite:
            self.scale = max(self.scale * self.settings.backoff_factor, 2.0**-14)
        elif self.good_steps == self.settings.growth_interval:
            self.scale, self.good_steps = self.scale * 2, 0


class Learner:
    """One objective: its optimizers, its loss scale, and the gradients that it has gathered."""

    def __init__(self, model, recipe, objective):
        self.model, self.recipe, self.objective = model, recipe, objective
        self.params = {
            name: param
            for name, param in model.named_parameters()
            if param.requires_grad and fnmatch.fnmatch(name, objective.params)
        }
        dense = [param for name, param in self.params.items() if name != "table.weight"]
        groups = [(OPTIMIZERS[objective.optimizer], dense)]
        if "table.weight" in self.params:
            groups.append((TABLE_OPTIMIZERS[objective.table_optimizer], [model.table.weight]))
        self.optimizers = [
            getattr(torch.optim, cls)(params, PEAK_RATE, **options)
            for (cls, options), params in groups
        ]
        self.scaler, self.updates = recipe.scale and Scaler(recipe.scale), 0
        self.forget()

    def forget(self):
        self.sums, self.weight, self.calls, self.spoiled = {}, 0.0, 0, False

    def is_active(self, step):
        window = self.objective
        is_inside = step >= window.start_step and not self.has_ended(step)
        return is_inside and (step + 1) % window.every == 0

    def has_ended(self, step):
        return self.objective.end_step is not None and step >= self.objective.end_step

    def learn(self, batch):
        """One call's report, which has "updated" only if an update was due."""
        before = [buffer.clone() for buffer in self.model.buffers()]
        report = self.gather(batch)
        is_kept = report["weight"] > 0
        if self.calls == self.recipe.accumulate:
            report |= self.update()
            is_kept = is_kept and report["updated"]
        if not is_kept:
            for buffer, old in zip(self.model.buffers(), before, strict=True):
                buffer.copy_(old)
        return report

    def gather(self, batch):
        autocast, scale = self.recipe.autocast, self.scaler.scale if self.scaler else 1.0
        with torch.autocast("cpu", autocast, enabled=autocast is not None):
            losses, hits = losses_and_hits(self.model, batch, self.objective.name)
        weights = batch["weights"] if self.recipe.weighted else torch.ones_like(losses)
        weight = float(weights.sum())
        self.calls += 1
        report = {"total": 0.0, "weight": 0.0, "hits": 0, "examples": 0, "scale": scale}
        if weight == 0:
            return report | {"skipped": False, "nonfinite": False}

        loss = (losses * weights).sum() / weight
        self.model.zero_grad()
        (loss * scale).backward()
        grads = {name: p.grad / scale for name, p in self.params.items() if p.grad is not None}
        norm = norm_of(grads.values())
        if not math.isfinite(loss.item() + norm):
            self.spoiled = True
            return report | {"skipped": True, "nonfinite": True}

        for name, grad in grads.items():
            self.sums[name] = (
                grad * weight + self.sums[name] if name in self.sums else grad * weight
            )
        self.weight += weight
        report |= {"total": loss.item() * weight, "weight": weight, "grad_norm": norm}
        report |= {"hits": int(hits.sum()), "examples": len(hits)}
        return report | {"skipped": False, "nonfinite": False}

    def update(self):
        sums, weight, spoiled = self.sums, self.weight, self.spoiled
        self.forget()
        report = {"scale": self.scaler.scale if self.scaler else 1.0, "nonfinite": spoiled}
        if self.scaler and (spoiled or weight):
            self.scaler.update(finite=not spoiled)
        if spoiled or not weight:
            return report | {"updated": False, "skipped": True, "grad_norm": None}

        norm, clip = norm_of(sums.values()) / weight, self.objective.clip
        factor = (1 if clip is None else min(1, clip / (norm + 1e-6))) / weight
        self.model.zero_grad()
        for name, total in sums.items():
            self.params[name].grad = total * factor
        lr = rate(self.objective.schedule, self.updates)
        for optimizer in self.optimizers:
            optimizer.param_groups[0]["lr"] = lr
            optimizer.step()
        self.updates += 1
        return report | {"updated": True, "skipped": False, "grad_norm": norm, "lr": lr}


class Trainer:
    """`step` and `flush` give a report for each objective that did something, by its name."""

    def __init__(self, model, recipe):
        self.model, self.recipe = copy.deepcopy(model), recipe
        self.learners = {one.name: Learner(self.model, recipe, one) for one in recipe.objectives}
        self.steps = self.samples = self.epochs = self.updating_calls = 0
        self.average = {} if recipe.ema_decay is None else copy.deepcopy(self.weights())

    def weights(self):
        named = [*self.model.named_parameters(), *self.model.named_buffers()]
        return {name: tensor.detach() for name, tensor in named}

    def step(self, batch):
        reports = {}
        for name, learner in self.learners.items():
            if learner.is_active(self.steps):
                reports[name] = learner.learn(batch)
            elif learner.calls and learner.has_ended(self.steps):
                reports[name] = learner.update()
        self.move_average(reports)
        self.steps, self.samples = self.steps + 1, self.samples + len(batch["labels"])
        return reports

    def flush(self):
        reports = {name: one.update() for name, one in self.learners.items() if one.calls}
        self.move_average(reports)
        return reports

    def epoch(self, batches):
        reports = [*map(self.step, batches), self.flush()]
        self.epochs += 1
        return reports

    def move_average(self, reports):
        tried = [report["updated"] for report in reports.values() if "updated" in report]
        self.updating_calls += bool(tried)
        if not self.average or not any(tried) or self.updating_calls % self.recipe.ema_every:
            return
        decay = self.recipe.ema_decay
        for name, value in self.weights().items():
            blended = decay * self.average[name] + (1 - decay) * value
            self.average[name] = blended if value.is_floating_point() else value.clone()
