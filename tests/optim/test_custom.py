"""A user's own transform."""

import pytest
import torch

import kit
import purestep as ps
from purestep import optim
from purestep.testing import check_transform


def noisy_adam(lr=0.1, betas=(0.8, 0.9), noise=0.0):
    def init(param):
        return dict.fromkeys("mv", torch.zeros_like(param))

    def update(grads, slots, params, h, counts):
        for name, grad in grads.items():
            m = slots[name]["m"] = slots[name]["m"] * h["beta1"] + grad * (1 - h["beta1"])
            v = slots[name]["v"] = slots[name]["v"] * h["beta2"] + grad**2 * (1 - h["beta2"])
            t = counts[name] + 1
            adam = m / (1 - h["beta1"] ** t) / ((v / (1 - h["beta2"] ** t)).sqrt() + 1e-8)
            grads[name] = -h["lr"] * (adam + h["noise"] * torch.randn_like(grad))
        return grads, slots

    return optim.custom(update, init, lr=lr, betas=betas, noise=noise)


def test_an_update_may_write_to_its_slots(wrap):
    def update(grads, slots, params, h, counts):
        return {n: -h["lr"] * slots[n]["sum"].mul_(0.5).add_(g) for n, g in grads.items()}, slots

    own = optim.custom(update, lambda param: {"sum": torch.zeros_like(param)}, lr=0.1)
    model, data = kit.mlp(), kit.batches(3)
    init, step = ps.make_step(model, kit.cross_entropy, own)
    first = init()
    expected = kit.by_hand(model, kit.cross_entropy, lambda p: torch.optim.SGD(p, 0.1, 0.5), data)
    for _ in range(2):
        kit.assert_matches(kit.run(wrap(step), first, data), expected)


def test_it_keeps_the_contract():
    check_transform(noisy_adam(optim.schedules.cosine(0.1, steps=9), noise=0.1))


@pytest.mark.parametrize(("accumulate", "wrap"), [(1, kit.traced), (2, lambda step: step)])
def test_it_equals_torch_with_a_parameter_that_is_sometimes_unused(accumulate, wrap):
    model = kit.mlp()
    model.extra = torch.nn.Parameter(torch.ones((), dtype=torch.float64))

    def loss_fn(model, batch):
        return kit.cross_entropy(model, batch) + (model.extra**2 if len(batch[0]) == 6 else 0)

    data = [kit.batch(size, seed) for seed, size in enumerate((4, 6, 4, 6, 6))]
    init, step = ps.make_step(model, loss_fn, noisy_adam(), accumulate=accumulate)
    state = kit.run(wrap(step), init(), [one for one in data for _ in range(accumulate)])
    adam = kit.by_hand(model, loss_fn, lambda p: torch.optim.Adam(p, 0.1, (0.8, 0.9)), data)
    kit.assert_matches(state, adam)


def test_hyperparameters_follow_schedules_change_and_are_reported():
    optimizer = noisy_adam(noise=optim.schedules.linear(1.0, steps=4))
    init, step = ps.make_step(kit.mlp(), kit.cross_entropy, optimizer)
    fast = kit.traced(step, donate=True)
    state, history = ps.fit(fast, init(), kit.batches(3), loggers=[])
    assert history[-1]["hyperparams/noise"] == 0.5
    state, metrics = fast(optim.with_hyperparams(state, lr=0.0, beta2=-3), kit.batch())
    names = "lr", "hyperparams/noise", "hyperparams/beta1", "hyperparams/beta2"
    assert [float(metrics[name]) for name in names] == [0, 0.25, 0.8, -3]
    assert fast.compilations == 1


def test_a_hyperparameter_may_have_the_name_of_clippings():
    def update(grads, slots, params, h, counts):
        return {name: -h["max_norm"] * g / g.norm() for name, g in grads.items()}, slots

    init, step = ps.make_step(kit.mlp(), kit.cross_entropy, optim.custom(update, max_norm=0.5))
    moved = step(init(), kit.batch())[0].params["0.bias"] - init().params["0.bias"]
    assert float(moved.norm()) == pytest.approx(0.5)


def only_noise():
    def update(grads, slots, params, h, counts):
        return {name: h["size"] * torch.randn_like(grad) for name, grad in grads.items()}, slots

    return ps.make_step(kit.mlp(), kit.cross_entropy, optim.custom(update, size=1.0))


def test_noise_differs_by_step_and_resumes_exactly(wrap, tmp_path):
    (init, step), data, generator = only_noise(), kit.batches(3), torch.get_rng_state()
    step, states = wrap(step), [init()]
    for one in data:
        states.append(step(states[-1], one)[0])
    a, b, c, _ = (state.params["0.bias"] for state in states)
    assert not torch.allclose(b - a, c - b)
    assert torch.equal(generator, torch.get_rng_state())
    ps.save(tmp_path / "one", states[1])
    resumed = kit.run(step, ps.load(tmp_path / "one", init()), data[1:])
    kit.assert_trees_equal(resumed, states[-1])


def test_members_have_their_own_numbers_and_noise(wrap):
    init, step = only_noise()
    members = ps.stack([init(seed) for seed in range(3)])
    members = optim.with_hyperparams(members, size=torch.tensor([0.0, 1.0, 1.0]))
    after, metrics = wrap(ps.vmap(step))(members, kit.batch())
    still, one, other = after.params["0.bias"] - members.params["0.bias"]
    assert not still.any() and one.all() and not torch.allclose(one, other)
    assert metrics["hyperparams/size"].tolist() == [0, 1, 1]


@pytest.mark.parametrize(
    "make", [noisy_adam, optim.lion, optim.adafactor, optim.schedule_free_adamw]
)
def test_a_float32_population_equals_single_runs(make):
    model, data = kit.mlp(torch.float32), kit.batches(3, dtype=torch.float32)
    init, step = ps.make_step(model, kit.cross_entropy, make(0.01))
    singles = [optim.with_hyperparams(init(), lr=lr) for lr in (0.01, 0.03)]
    members = ps.unstack(kit.run(ps.vmap(step), ps.stack(singles), data))
    kit.assert_trees_close(members, [kit.run(step, one, data) for one in singles], atol=1e-5)


def test_a_slot_may_hold_the_parameter_itself_in_a_donated_state():
    def update(grads, slots, params, h, counts):
        updates = {n: 0.5 * (params[n] - slots[n]["last"]) - 0.1 * g for n, g in grads.items()}
        return updates, {name: {"last": param} for name, param in params.items()}

    model, data = kit.mlp(), kit.batches(4)
    heavy_ball = optim.custom(update, lambda param: {"last": param})
    init, step = ps.make_step(model, kit.cross_entropy, heavy_ball)
    expected = kit.by_hand(model, kit.cross_entropy, lambda p: torch.optim.SGD(p, 0.1, 0.5), data)
    kit.assert_matches(kit.run(kit.traced(step, donate=True), init(), data), expected)


def unchanged(grads, slots, *_):
    return grads, slots


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((unchanged, 0.1), {}, "by keyword"),
        ((unchanged, torch.zeros_like), {}, "must give a dict of tensors"),
        ((unchanged,), {"lr": -1}, "lr must be"),
        ((unchanged,), {"size": float("nan")}, "size must be"),
        ((unchanged,), {"mode": "fast"}, "mode must be a number"),
        ((unchanged,), {"group": 1}, "another name"),
        ((lambda grads, *_: grads,), {}, r"must return \(updates, slots\)"),
        ((lambda grads, slots, *_: ({}, slots),), {}, r"as updates. Give a dict of \['w'\]"),
        ((lambda grads, slots, *_: ({"w": grads["w"][0]}, slots),), {}, r"as updates\['w'\]"),
        ((lambda grads, *_: (grads, {"w": grads}),), {}, r"as slots\['w'\]"),
    ],
)
def test_mistakes_are_named(arguments, options, message):
    params = {"w": torch.ones(2)}
    with pytest.raises((TypeError, ValueError), match=message):
        transform = optim.custom(*arguments, **options)
        transform.update(params, transform.init(params), params)
