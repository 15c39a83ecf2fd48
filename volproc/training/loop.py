"""The one training loop. A model brings its batches, its loss and its validation."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from volproc.engine.progress import is_quiet, say
from volproc.errors import VolprocError
from volproc.training.budget import Budget
from volproc.training.checkpoint import Checkpoint, Fit
from volproc.training.optimiser import Soap
from volproc.training.step import Loss, cpu_threads, gradient_step

Batches = Callable[[np.random.Generator, int], Sequence[np.ndarray]]
"""Gives the arrays of one step, samples first, from that step's own generator and its number."""
Validate = Callable[[nn.Module], Mapping[str, float]]
"""Scores a network. The weights with the least "loss" are kept; the rest goes in the history."""

_WARM_UP = 0.04
_DECAY_FROM = 0.45
_VALIDATIONS = 16
_VALIDATION_SHARE = 0.08
_UNLIMITED = Budget()


@dataclass(frozen=True)
class Schedule:
    """Adam's settings, and when to stop. The budget ends training if `steps` has not."""

    steps: int | None = None
    """For epochs, give epochs × steps an epoch, and validate every epoch."""
    learning_rate: float = 3e-3
    constant_rate: bool = False
    """As in the papers. Otherwise the rate warms up, holds, and falls to zero at the end."""
    preconditioned: bool = False
    """Use `Soap` in place of Adam. It suits small networks."""
    betas: tuple[float, float] = (0.9, 0.99)
    eps: float = 1e-8
    weight_decay: float = 0.0
    """Decoupled from the gradient, as in Keras and AdamW."""
    max_gradient_norm: float | None = 1.0
    validate_every: int | None = None
    """In steps. By default about 16 times in all, less often if validation is slow."""
    patience: int | None = None
    """Stop after this many validations without a lower loss."""
    seed: int = 0

    def rate(self, progress: float) -> float:
        """The learning rate when the share `progress` of the schedule is done.

        >>> [round(Schedule(learning_rate=1).rate(p), 2) for p in (0, 0.02, 0.3, 0.725, 1)]
        [0.05, 0.55, 1.0, 0.5, 0.0]
        """
        if self.constant_rate:
            return self.learning_rate
        rising, falling = 0.05 + progress / _WARM_UP, (1 - progress) / (1 - _DECAY_FROM)
        return self.learning_rate * max(min(rising, 1.0, falling), 0.0)


def fit(
    network: nn.Module,
    batches: Batches,
    loss: Loss,
    validate: Validate,
    schedule: Schedule,
    *,
    budget: Budget = _UNLIMITED,
    device: torch.device | str = "cpu",
    checkpoint: Checkpoint | None = None,
    keep: Callable[[nn.Module, Fit], None] | None = None,
    title: str = "training",
) -> Fit:
    """Train `network`, and leave it on `device` in evaluation mode with its best weights.

    `loss(network, *tensors)` gives the mean over a batch's samples. `keep` is called whenever the
    validation loss reaches a new low: write the model file there, and no interruption loses it.
    With `checkpoint`, an unfinished training goes on for the rest of its schedule. A schedule of
    `steps` gives the same weights each time, resumed or not; one that follows the clock cannot.
    """
    if schedule.steps is None and not budget.limited:
        raise ValueError("Training needs a number of steps or a budget.")
    network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    kind = Soap if schedule.preconditioned else partial(torch.optim.AdamW, fused=True)
    optimiser = kind(
        weights, betas=schedule.betas, eps=schedule.eps, weight_decay=schedule.weight_decay
    )
    state, best = checkpoint.restore(network, optimiser) if checkpoint else (Fit(), {})
    clock = _Clock(schedule, budget, state)
    threads = torch.get_num_threads()
    losses: list[Tensor] = []

    def take_stock() -> None:
        began_s = time.monotonic()
        with torch.no_grad(), cpu_threads(threads):
            scores = {name: float(value) for name, value in validate(network.eval()).items()}
        row = {"step": state.steps, "training_loss": float(torch.stack(losses).mean()), **scores}
        if not all(map(math.isfinite, row.values())):
            raise VolprocError(
                f"Training diverged by step {state.steps}. Lower it with --set learning_rate="
                f"{schedule.learning_rate / 4:g}."
            )
        losses.clear()
        state.history.append(row)
        if row["loss"] < state.scores.get("loss", math.inf):
            state.best = len(state.history) - 1
            best.update({name: value.clone() for name, value in network.state_dict().items()})
            if keep:
                keep(network, state)
        stale = len(state.history) - 1 - (state.best or 0)
        state.stopped_early = schedule.patience is not None and stale >= schedule.patience
        if checkpoint:
            checkpoint.save(state, network, optimiser, best)
        clock.validated(time.monotonic() - began_s)
        display.report(row, clock.left_s())
        network.train()

    network.train()
    with _Display(title, state) as display, gradient_step(network, loss, device) as step:
        try:
            while state.progress < 1 and not state.stopped_early:
                optimiser.param_groups[0]["lr"] = schedule.rate(state.progress)
                rng = np.random.default_rng([schedule.seed, state.steps])
                losses.append(step(batches(rng, state.steps)))
                if schedule.max_gradient_norm:
                    nn.utils.clip_grad_norm_(weights, schedule.max_gradient_norm, foreach=True)
                optimiser.step()
                clock.stepped()
                display.advance()
                if clock.validation_due():
                    take_stock()
        except KeyboardInterrupt:
            if losses:
                take_stock()
            raise
    network.load_state_dict(best)
    network.eval()
    return state


class _Clock:
    """Turns steps and seconds into progress, and says when to validate."""

    def __init__(self, schedule: Schedule, budget: Budget, state: Fit) -> None:
        self._schedule, self._state = schedule, state
        self._began_s = self._validated_s = time.monotonic()
        self._first_progress = self._validated_progress = state.progress
        self._whole_s = budget.left_s
        self._validation_s = 0.0

    def stepped(self) -> None:
        state = self._state
        state.steps += 1
        by_steps = state.steps / self._schedule.steps if self._schedule.steps else 0.0
        # The last validation is inside the budget too.
        spent = (time.monotonic() - self._began_s) / max(self._whole_s - self._validation_s, 1e-9)
        state.progress = min(max(by_steps, self._first_progress + spent), 1.0)

    def validation_due(self) -> bool:
        state, schedule = self._state, self._schedule
        if state.progress >= 1:
            return True
        if schedule.validate_every or schedule.steps:
            every = schedule.validate_every or math.ceil((schedule.steps or 0) / _VALIDATIONS)
            return state.steps % every == 0
        affordable = (time.monotonic() - self._validated_s) * _VALIDATION_SHARE
        advanced = state.progress - self._validated_progress
        return advanced >= 1 / _VALIDATIONS and affordable >= self._validation_s

    def validated(self, took_s: float) -> None:
        self._validation_s, self._validated_s = took_s, time.monotonic()
        self._validated_progress = self._state.progress

    def left_s(self) -> float:
        done = self._state.progress - self._first_progress
        return (time.monotonic() - self._began_s) * (1 - self._state.progress) / max(done, 1e-9)


class _Display:
    """A bar on a terminal; elsewhere, a plain line for each validation."""

    def __init__(self, title: str, state: Fit) -> None:
        self._title, self._state = title, state
        if state.steps:
            say(f"{title}: resuming from step {state.steps}")
        self._bar = tqdm(
            desc=title,
            total=1.0,
            initial=state.progress,
            disable=is_quiet() or None,
            miniters=0,
            bar_format="{l_bar}{bar}| {elapsed}<{remaining}{postfix}",
        )

    def __enter__(self) -> _Display:
        return self

    def __exit__(self, *error: object) -> None:
        self._bar.close()

    def advance(self) -> None:
        self._bar.update(self._state.progress - self._bar.n)

    def report(self, row: Mapping[str, float], left_s: float) -> None:
        scores = (f"{name.replace('_', ' ')} {row[name]:.3g}" for name in row if name != "step")
        text = f"step {self._state.steps}, {', '.join(scores)}"
        if self._bar.disable:
            done = f"{self._state.progress:.0%}, {tqdm.format_interval(left_s)} left"
            say(f"{self._title}: {done}, {text}")
        else:
            self._bar.set_postfix_str(text)
