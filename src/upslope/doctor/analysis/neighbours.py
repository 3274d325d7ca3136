"""Which models of the returns are worth trying on some evidence, and which of them are faulty?

There are far too many models to try them all. So the audit starts from a few plain ones, and goes
on to the *neighbours* of whichever looks best: the models that differ from it by one choice, or by
a pair of choices that one mistake causes. `return_models.py` explains the choices. A *series* is
the numbers that one line of the script stored, one for each env step. A choice is *sound* if a
correct script may make it, and *faulty* if it is a mistake.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis.return_models import (
    CHOICES,
    REPLAY_CHOICES,
    REPLAY_MODEL,
    ReturnModel,
    rewards_of,
)
from upslope.doctor.analysis.rollouts import Rollouts, SeriesKey
from upslope.doctor.analysis.trace import Array

BOOTSTRAP_FIELDS = ("inside", "terminal", "limit", "cut", "bootstrap")
"""The fields of a model that say which value stands for all that follows a step."""
_CRITIC_FIELDS = ("traces", "baseline", "limit", "cut")
"""Without a critic, the sound choices for each of these fields all give the same advantages."""
_WINDOWS = (*range(2, 21), 25, 30, 32, 40, 50, 64)
"""The n of the n-step returns that are tried."""
_PROPORTIONAL = 1 - 1e-9
"""The cosine between two series, above which one is a multiple of the other."""


class ModelSpace:
    """The models that might explain one set of rollouts."""

    def __init__(self, rollouts: Rollouts) -> None:
        self._rollouts = rollouts
        self._choices = REPLAY_CHOICES if rollouts.is_replayed else CHOICES
        self.has_critic = any(values.left.any() for values in rollouts.values.values())
        self._series_faults: dict[SeriesKey, str | None] = {}
        """The series to try as rewards, each with the name of the mistake that gives its numbers.
        It has None if no known mistake does, and may then be the script's own shaped rewards."""
        for key, series in rollouts.stored.items():
            name = self._name_series(series)
            if name != "env":  # The env's own rewards are tried anyway.
                self._series_faults[key] = name

    def _name_series(self, series: Array) -> str | None:
        """Tell which kind of rewards a series of stored numbers is proportional to, if any.

        The answer is "env" for the env's own rewards at any positive scale, as from
        `rewards.append(reward / 10)`, and "negated" for a negative scale. Otherwise it is the name
        of the mistake that gives these numbers, such as "total so far" for
        `rewards.append(episode_return)`, or None if no known mistake does.
        """
        for name in ("env", *self._choices["rewards"].faulty):
            rewards = rewards_of(self._rollouts, name)
            both_known = np.isfinite(series + rewards)
            stored = series[both_known]
            rewards = rewards[both_known]
            cosine = stored @ rewards / (np.linalg.norm(stored) * np.linalg.norm(rewards))
            if name == "step number" and len(stored) > 2:
                # Steps may be counted from 0 or from 1, and a correlation ignores such an offset.
                cosine = np.corrcoef(stored, rewards)[0, 1]
            if name == "env" and cosine < -_PROPORTIONAL:
                return "negated"
            if abs(cosine) > _PROPORTIONAL:
                return name
        return None

    def faults(self, model: ReturnModel) -> dict[str, str]:
        """Return a model's faulty choices by field, such as `{"limit": "zero"}`.

        The result is empty for a model that a correct script may follow.
        """
        faults = {}
        for field, options in self._choices.items():
            choice = getattr(model, field)
            # A choice that is no string is a stored series as the rewards, which is judged below.
            if isinstance(choice, str) and choice not in options.sound:
                faults[field] = choice
        if model.values in self._rollouts.mistaken_values:
            faults["values"] = model.values
        series_fault = self._series_faults.get(model.rewards)
        if series_fault:
            faults["rewards"] = series_fault
        return faults

    def openers(self, hint: ReturnModel | None) -> list[ReturnModel]:
        """List the plain, correct models from which the search starts.

        There is one for each set of the critic's values, with and without GAE, and with each likely
        way to normalize the advantages. `hint` is a likely model, such as the one that fitted the
        policy's loss when the critic's loss is being audited. It is put second in the list.
        """
        rollouts = self._rollouts
        poolings = ["batch"]
        batch_sizes = np.bincount(rollouts.batches)
        if np.median(batch_sizes) < thresholds.SMALL_BATCH:
            # A scale and an offset for each small batch fit nearly anything, so that comes last.
            poolings = ["mean", "sum", "update", "batch"]
        traces = ["none", "λ"] if self.has_critic else ["none"]

        models = []
        for values in rollouts.values:
            if rollouts.is_replayed:
                models.append(replace(REPLAY_MODEL, values=values))
                continue
            for pooling, trace in product(poolings, traces):
                models.append(ReturnModel(values=values, pooling=pooling, traces=trace))
        if hint is not None and self._contains(hint):
            # Keep how the hint computes returns, but not how its own loss scaled them.
            adapted = replace(hint, pooling=poolings[0], baseline="current", columns="split")
            models.insert(1, adapted)
        return models

    def _contains(self, model: ReturnModel) -> bool:
        """Tell whether this evidence has the values and the rewards that a model asks for."""
        if model.has_stored_rewards and model.rewards not in self._series_faults:
            return False
        return model.values in self._rollouts.values

    def windows(self, model: ReturnModel) -> Iterator[ReturnModel]:
        """Yield the model with n-step returns, for each n that the evidence can test.

        A window of n steps changes nothing unless some unbroken run of steps is longer than n.
        Nothing is yielded without a critic, whose value would close the window, or for a
        value-based script, whose n is found beforehand.
        """
        if not self.has_critic or self._rollouts.is_replayed:
            return
        longest_run = np.bincount(self._rollouts.runs).max()
        for length in _WINDOWS:
            if length < longest_run:
                yield replace(model, traces="none", window=length)

    def endings(self, model: ReturnModel) -> Iterator[ReturnModel]:
        """Yield the neighbours of a model that differ only in how they bootstrap.

        Only these need be tried once a sound model fits. A mistaken bootstrap could still hide in
        the rows that the model cannot predict, or in the scale that was fitted to the rewards.
        """
        for field in BOOTSTRAP_FIELDS:
            if field in self._choices:
                for choice in self._choices[field].faulty:
                    yield model.with_choice(field, choice)
        yield replace(model, masks="longest are limits")
        for choice in ("zero", "own"):  # One mistake, at both time limits and the rollout's end.
            if choice in self._choices["cut"].faulty:
                yield replace(model, limit=choice, cut=choice)

    def neighbours(self, model: ReturnModel) -> Iterator[ReturnModel]:
        """Yield all the models that differ from this one by one choice, or by one mistake.

        The changes that a correct script may make come first, and the faulty ones follow.
        """
        yield from self._sound_changes(model)
        if self._rollouts.is_replayed:
            yield from self._single_faults(model)
            # The target values the state that was left, as in `reward + gamma * target(state)`.
            # That shows in the middle of an episode, and also at a time limit unless that is
            # masked.
            yield replace(model, limit="own", cut="own")
            yield replace(model, limit="zero", cut="own")
            return
        if not self.has_critic:
            yield from self._faulty_changes(replace(model, traces="none"))
            return

        # If the script ignores its rewards, no model that uses them comes close enough to lead
        # the search there. So the model without rewards is always tried.
        for values in self._rollouts.values:
            yield ReturnModel(rewards="none", traces="λ", pooling=model.pooling, values=values)
        # Shaped rewards may fit with GAE, and not at all without it.
        for key in self._series_faults:
            yield replace(model, traces="λ", rewards=key)
        # A model that lacks the fault may be wrong about having a λ, so try each fault both ways.
        yield from self._faulty_changes(replace(model, traces="λ"))
        yield from self._faulty_changes(replace(model, traces="none"))

    def _sound_changes(self, model: ReturnModel) -> Iterator[ReturnModel]:
        """Yield a model with each set of values, each sound choice, and each series as rewards."""
        for values in self._rollouts.values:
            yield replace(model, values=values)
        for field, options in self._choices.items():
            if field in _CRITIC_FIELDS and not self.has_critic:
                continue
            for choice in options.sound:
                yield model.with_choice(field, choice)
            if field == "rewards":
                for key in self._series_faults:
                    yield replace(model, rewards=key)

    def _single_faults(self, model: ReturnModel) -> Iterator[ReturnModel]:
        """Yield a model with each faulty choice that the evidence allows."""
        for field, options in self._choices.items():
            if field == "factor" and not self._rollouts.weights_probabilities:
                continue  # Its fault is a loss that weights π itself, and no loss here holds π.
            for choice in options.faulty:
                yield model.with_choice(field, choice)

    def _faulty_changes(self, model: ReturnModel) -> Iterator[ReturnModel]:
        """Yield a policy gradient's model with each mistake that a script may make.

        Most mistakes change one field of the model. Others change several at once, so that no
        change of a single field would fit. For example, a script that leaves out `* (1 - done)`
        sums on past terminal states and past time limits alike.
        """
        yield from self._single_faults(model)
        # Time limits get the same mistaken bootstrap as the rollout's end, or as terminal states.
        for choice in ("zero", "own"):
            yield replace(model, limit=choice, cut=choice)
        for choice in CHOICES["terminal"].faulty:
            yield replace(model, terminal=choice, limit=choice)
        # The sum runs on from one episode into the next, however the episode ended.
        yield replace(model, terminal="zero, runs on", limit="reached, runs on")
        yield replace(model, terminal="runs on", limit="runs on", cut="zero")
        for limit in ("reached, runs on", "zero, runs on"):
            yield replace(model, terminal="zero, runs on", limit=limit, cut="dropped")
        # The flags are wrong, and each step bootstraps from the next value in the script's list.
        for masks in CHOICES["masks"].faulty:
            yield replace(model, masks=masks, inside="next")
        yield replace(model, masks="longest are limits")
        # Every step gets its episode's total return, and the loss does not normalize it.
        for pooling in ("mean", "sum"):
            yield replace(model, sums="whole episode", pooling=pooling)
        # The advantages are misplaced after V was subtracted, so each takes its V along.
        for order in CHOICES["order"].faulty:
            yield replace(model, order=order, baseline="moved")


def shared_bootstrap_models(model: ReturnModel) -> Iterator[ReturnModel]:
    """Yield the plain models in which all of a rollout's steps share one mistaken bootstrap.

    They keep a model's values and its choice at time limits, and have one offset for all batches.
    """
    for pooling, traces in product(("mean", "sum"), ("none", "λ")):
        plain = ReturnModel(values=model.values, limit=model.limit, pooling=pooling, traces=traces)
        yield replace(plain, cut="zero")
        yield replace(plain, inside="last")
        yield replace(plain, inside="last or zero")
        for choice in CHOICES["bootstrap"].faulty:
            yield replace(plain, bootstrap=choice)
