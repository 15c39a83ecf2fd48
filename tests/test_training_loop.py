import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from volproc import VolprocError
from volproc.training import budget as budget_module
from volproc.training.budget import Budget
from volproc.training.checkpoint import Checkpoint
from volproc.training.loop import Schedule, fit
from volproc.training.optimiser import Soap
from volproc.training.step import gradient_step


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, 1, 1))


def batches(rng, step):
    images = rng.standard_normal((5, 2, 8, 8), np.float32)
    images[:, 1] = images[:, 0] + 0.1 * images[:, 1]  # correlated inputs slow Adam down
    return [images, 3 * (images[:, :1] - images[:, 1:])]


def loss(model, images, targets):
    return functional.mse_loss(model(images), targets)


def validate(model):
    return {"loss": loss(model, *map(torch.from_numpy, batches(np.random.default_rng(99), 0)))}


def interrupted_at(last):
    def draw(rng, step):
        if step == last:
            raise KeyboardInterrupt
        return batches(rng, step)

    return draw


def same_weights(first, second):
    return all(map(torch.equal, first.parameters(), second.parameters()))


@pytest.mark.parametrize("preconditioned", [False, True])
def test_a_resumed_training_equals_an_uninterrupted_one(tmp_path, preconditioned):
    schedule = Schedule(40, preconditioned=preconditioned)
    straight, resumed, kept = network(), network(), []
    fit(straight, batches, loss, validate, schedule)
    options = {"checkpoint": Checkpoint(tmp_path / "c", "a"), "keep": lambda *a: kept.append(a)}
    with pytest.raises(KeyboardInterrupt):
        fit(network(), interrupted_at(17), loss, validate, schedule, **options)
    assert kept
    state = fit(resumed, batches, loss, validate, schedule, **options)
    assert (state.resumed_at_step, state.steps) == (17, 40)
    assert same_weights(straight, resumed)


def test_a_checkpoint_of_other_data_is_not_resumed_and_a_damaged_one_is_named(tmp_path):
    def train(fingerprint):
        checkpoint = Checkpoint(tmp_path / "c", fingerprint)
        return fit(network(), batches, loss, validate, Schedule(3), checkpoint=checkpoint)

    train("a")
    assert train("b").resumed_at_step == 0
    (tmp_path / "c").write_bytes(b"broken")
    with pytest.raises(VolprocError, match="damaged"):
        train("b")


def test_the_constant_rate_is_torchs_adam():
    ours, theirs = network(), network()
    schedule = Schedule(10, 1e-2, constant_rate=True, betas=(0.9, 0.999), max_gradient_norm=None)
    falling = iter(range(0, -99, -1))
    fit(ours, batches, loss, lambda _: {"loss": next(falling)}, schedule)
    optimiser = torch.optim.Adam(theirs.parameters(), 1e-2)
    for step in range(10):
        optimiser.zero_grad()
        loss(
            theirs, *map(torch.from_numpy, batches(np.random.default_rng([0, step]), 0))
        ).backward()
        optimiser.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_preconditioning_learns_in_fewer_steps():
    adam, soap = (
        fit(network(), batches, loss, validate, Schedule(150, 2e-2, preconditioned=choice))
        for choice in (False, True)
    )
    assert soap.scores["loss"] < adam.scores["loss"] / 3


def test_no_preconditioned_step_is_far_larger_than_the_rate():
    torch.manual_seed(0)
    weight = torch.zeros(6, 12, requires_grad=True)
    optimiser = Soap([weight], betas=(0.95, 0.99), eps=1e-8, weight_decay=0)
    optimiser.param_groups[0]["lr"] = 1.0
    for _ in range(12):
        before, weight.grad = weight.detach().clone(), torch.randn(6, 1) @ torch.randn(1, 12)
        optimiser.step()
        assert (weight - before).square().mean().sqrt() <= 2.001


def test_early_stopping_keeps_the_best_weights():
    model, losses, kept = network(), iter([3, 1, 2, 2, 0]), []
    state = fit(
        model,
        batches,
        loss,
        lambda _: {"loss": next(losses)},
        Schedule(50, validate_every=2, patience=2),
        keep=lambda best, _: kept.append(copy.deepcopy(best)),
    )
    assert (state.stopped_early, state.steps, state.scores["step"]) == (True, 8, 4)
    assert same_weights(model, kept[-1])


def test_the_schedule_fits_the_budget(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(budget_module.time, "monotonic", lambda: now[0])

    def taking(seconds, function):
        def slow(*arguments):
            now[0] += seconds
            return function(*arguments)

        return slow

    fit(network(), taking(0.5, batches), loss, taking(3, validate), Schedule(), budget=Budget.of(1))
    assert 59 <= now[0] <= 60.5


def test_divergence_is_a_message():
    with pytest.raises(VolprocError, match="learning_rate"):
        fit(network(), batches, lambda *a: loss(*a) * torch.nan, validate, Schedule(2))


def test_a_batch_shared_between_cores_has_the_whole_batchs_gradient():
    shared, whole, batch = network(), network(), batches(np.random.default_rng(0), 0)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with gradient_step(shared, loss, "cpu") as step:
            step(batch)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(threads)
    loss(whole, *map(torch.from_numpy, batch)).backward()
    for ours, theirs in zip(shared.parameters(), whole.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)
