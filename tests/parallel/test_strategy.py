"""The stages leave where tensors live, and what all processes agree on, to the strategy."""

import torch

import kit
import purestep as ps
from purestep import optim
from purestep.parallel._strategy import Strategy
from purestep.testing import assert_trees_close, assert_trees_equal


class Flat(Strategy):
    """Keeps each parameter in another form than the module's, as sharding does."""

    def applied_to(self, layout, accumulates):
        self.shapes = {name: param.shape for name, param in layout.model.named_parameters()}
        return self

    def place(self, state):
        return state.replace(params=self.scatter(state.params))

    def gather(self, params):
        return {name: param.view(self.shapes[name]) for name, param in params.items()}

    def scatter(self, grads):
        return {name: grad.flatten() for name, grad in grads.items()}


def build(model, parallel):
    optimizer = optim.chain(optim.clip_by_global_norm(0.1), optim.adamw(0.1))
    options = {"accumulate": 2, "ema": 0.5, "parallel": parallel}
    return ps.make_step(model, kit.cross_entropy, optimizer, **options)


def test_a_strategy_may_keep_parameters_in_a_form_of_its_own(wrap):
    model, data, flat = kit.mlp(), kit.batches(4), Flat()
    init, step = build(model, flat)
    state = kit.run(wrap(step), init(), data)
    whole = [kit.joined(data[:2]), kit.joined(data[2:])]
    trained = kit.by_hand(model, kit.cross_entropy, lambda p: torch.optim.AdamW(p, 0.1), whole, 0.1)
    assert state.ema["0.weight"].shape == state.pending.sums["0.weight"].shape == (24,)
    assert_trees_close(flat.gather(state.params), dict(trained.named_parameters()))
    loss = step.evaluate(state, data[0])["loss"].compute()
    assert_trees_close(loss, kit.cross_entropy(trained, data[0]))


def test_an_update_is_skipped_if_the_norm_that_all_agree_on_is_not_finite(wrap):
    class AnotherOverflows(Strategy):
        def agree(self, norm):
            return norm + torch.inf

    init, step = build(kit.mlp(), AnotherOverflows())
    state, metrics = wrap(step)(wrap(step)(init(), kit.batch())[0], kit.batch())
    assert_trees_equal(kit.learned(state), kit.learned(init()))
    assert metrics["nonfinite"]
