"""Lets `on_update(row, training)` read the policy, call the envs and change settings.

Under `torchrun`, each process, or *rank*, runs its own `on_update`, and they may ask for different
things. So the ranks go through their *requests* together, until all their functions have returned.
Each request is carried out on every rank, and once only, however many ranks have made it.
"""

import inspect
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np

from upslope.algorithm.loop import Update
from upslope.checkpoint.stored_calls import store_call
from upslope.config.algorithms import Algorithm
from upslope.envs.calls import CallEnvs, MethodCall
from upslope.errors import InputError, RunError, describe
from upslope.parallel.plumbing import Parcel
from upslope.policy.file import rebuild, store
from upslope.policy.policy import Policy
from upslope.portable.wording import listed
from upslope.run.setup import Setup

CHANGEABLE = (
    "lr",
    "lr_final",
    "entropy",
    "std_floor",
    "exploration",
    "gamma",
    "gae_lambda",
    "clip",
    "target_kl",
    "epochs",
    "minibatches",
    "value_weight",
    "max_grad_norm",
)

_Request = MethodCall | dict[str, Any]
"""A call of the envs, or some settings to change."""


def is_steered(on_update: Callable[..., object] | None) -> bool:
    """Say whether the user's function has a parameter named `training`."""
    try:
        return on_update is not None and "training" in inspect.signature(on_update).parameters
    except (TypeError, ValueError):  # It has no signature.
        return False


class Training:
    """A run between two updates. It can be used only while `on_update` runs."""

    def __init__(self, steering: "Steering") -> None:
        self._steering = steering

    @property
    def policy(self) -> Policy:
        """A copy of the current policy, which further training leaves as it is."""
        return self._steering.copy_policy()

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of every training env, in any process, and return the results.

        Each env gets its own copy of the arguments. Its episode goes on, and is not reset.
        """
        if not isinstance(name, str) or name in ("step", "reset", "close"):
            raise InputError(
                "training.call takes the name of a method of your env, other than step, reset and "
                f"close, and was given {name!r:.80}. Have the env act on it at its next reset."
            )
        return self._steering.request(MethodCall(name, args, kwargs))

    def set(self, **settings: Any) -> None:
        """Change some of the algorithm's settings, from the next update on."""
        self._steering.request(self._steering.checked(settings))


class Steering:
    """The callback that runs the user's function, and carries out what it asks for."""

    def __init__(
        self, setup: Setup, on_update: Callable[..., object] | None, call_envs: CallEnvs
    ) -> None:
        """`on_update` is None on a rank that only follows the others."""
        self._setup = setup
        self._state = setup.state
        self._on_update = on_update
        self._call_envs = call_envs
        self._training = Training(self)
        self._is_between_updates = False

    def __call__(self, update: Update) -> object:
        self._state.new_calls = []
        if update.metrics is None:
            return None
        row = self._gather(update.metrics)[0]  # Only the first rank's has the evaluations.
        answer = None
        self._is_between_updates = True
        try:
            if self._on_update is not None:
                answer = self._on_update(dict(row), training=self._training)
            self.request(None)
        finally:
            self._is_between_updates = False
        return answer

    def copy_policy(self) -> Policy:
        """Return a copy of the policy, whose samples follow from the run's seed and step."""
        self._require_pause()
        agent = self._state.agent
        trunk = deepcopy(agent.network.trunk)
        copy = rebuild(store(agent), agent.make_network, lambda *_: trunk)
        return Policy(copy, np.random.SeedSequence([self._setup.config.seed, self._state.step]))

    def checked(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Return new values of settings, validated. Raises `InputError` for any that is fixed."""
        algorithm = self._setup.config.algorithm
        changeable = _changeable_settings(algorithm)
        for name, value in settings.items():
            if name not in changeable:
                raise InputError(f"Within a run, only {listed(changeable)} can be set, not {name}.")
            if isinstance(value, str) and value.strip().casefold() == "auto":
                raise InputError(f"Within a run, {name} has to be set to a number.")
        changed = algorithm.replace(**self._state.changed_settings | settings)
        return {name: getattr(changed, name) for name in settings}

    def request(self, own_request: _Request | None) -> list[Any]:
        """Carry out the ranks' requests up to this rank's own, and return the results of that.

        With None, this rank asks for nothing more, and serves the others until none does.
        """
        self._require_pause()
        while True:
            requests = [request for request in self._gather(own_request) if request is not None]
            if not requests:
                return []
            first = requests[0]
            results = []
            if isinstance(first, MethodCall):
                results = self._call(first)
            else:
                self._state.changed_settings = self._state.changed_settings | first
            if own_request is not None and _subject_of(own_request) == _subject_of(first):
                return results

    def _call(self, call: MethodCall) -> list[Any]:
        """Make a call on every rank's envs, and keep it for a resume."""
        state = self._state
        stored = store_call(call)
        try:
            own_results = self._call_envs(call)
        except Exception as error:
            # It may have changed some envs, in a way that no resume could repeat.
            state.new_calls.append(stored._replace(written=None))
            raise RunError(f"training.call({call.name!r}) failed: {describe(error)}") from error
        state.new_calls.append(stored)
        state.last_calls.pop(call.name, None)
        if stored.written is not None:
            state.last_calls[call.name] = stored.written

        results = []
        for rank_results in self._gather(own_results):
            results += rank_results
        return results

    def _gather(self, value: Any) -> list[Any]:
        ranks = self._setup.ranks
        if ranks.count == 1:
            return [value]
        return ranks.gather(Parcel(value))

    def _require_pause(self) -> None:
        if not self._is_between_updates:
            raise InputError("training can be used only while on_update runs. Keep its policy.")


def _changeable_settings(algorithm: Algorithm) -> list[str]:
    return [name for name in CHANGEABLE if name in type(algorithm).model_fields]


def _subject_of(request: _Request) -> object:
    """Return what two ranks' requests have in common if they count as one."""
    if isinstance(request, MethodCall):
        return request.name
    return set(request)
