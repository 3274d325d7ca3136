"""Receives each call of `step` and `reset` in a rerun, and hands it to the parts that the plan has.

Wrappers and vector envs make such calls nest. The *outermost* call is the script's own, so that is
where an experiment changes what the script sees. The *innermost* env pays the true reward.
"""

from __future__ import annotations

import socket
import sys
import threading
from dataclasses import dataclass
from typing import Any

from ....env_experiments.snapshot import EnvSnapshot
from ....portable.env_conventions import is_single_env, layers_of
from ....portable.import_hooks import after_import
from ..settings import SETTINGS, RerunPlan
from ..transitions import plain_step, transition
from . import seeding
from .bumping import Bumper
from .copied_imports import import_only_from_copy
from .env_call import EnvCall, give_up
from .env_outline import Outliner
from .episodes import EpisodeLogger
from .falsifying import Falsifier
from .lending import Lender
from .random_play import RandomPlayer

_NETWORK_EVENTS = ("socket.connect", "socket.sendto", "socket.sendmsg")
_HOLDERS_OF_ENVS = ("envs", "venv", "processes", "workers")
"""The attributes by which a vector env holds other envs, or the workers that have them."""


@dataclass
class _Nesting:
    """What is known of one call that is under way."""

    env: Any
    is_inside_single_env: bool
    """Whether it, or a call around it, is of an env that is no vector env."""
    inner_env: Any = None
    """The innermost env that it has called, if it has called any other."""


class RerunHook:
    """The state of one process of a rerun."""

    def __init__(self, plan: RerunPlan, is_first_process: bool) -> None:
        """Seed the process, and set up the experiment.

        `is_first_process` is False in a worker that the script has spawned. Such a worker only logs
        its episodes, and may lend its env.
        """
        self._plan = plan
        self._gradient_steps = 0
        self._has_moved_generators = False
        self._names_called: set[str] = set()
        """Which of `reset` and `step` an env has been called by."""
        self._non_env_classes: set[type] = set()
        """Classes, such as agents, whose `step` turned out to return no transition."""
        self._this_thread = threading.local()
        """Its `nesting` describes the call that began last and has not returned."""
        self._logger = EpisodeLogger(SETTINGS.traces)

        self._outliner = Outliner() if plan.outlines_env else None
        self._lender = Lender(self._start_over) if plan.lends_env else None
        self._experiment: Falsifier | Bumper | RandomPlayer | None = None
        if is_first_process and plan.logs_actions:
            self._experiment = Falsifier(plan)
        elif is_first_process and plan.is_frozen:
            self._experiment = Bumper(plan)
        elif is_first_process and plan.plays_at_random:
            self._experiment = RandomPlayer()

        import_only_from_copy()
        if is_first_process:
            seeding.fix_what_is_left_to_chance(plan.seed)
        if plan.seed:
            seeding.shift_seeds_of_frameworks(plan.seed)
        if plan.stays_inside:
            sys.addaudithook(_refuse_network)
        after_import("torch", self._count_gradient_steps)

    def run(self, call: EnvCall) -> Any:
        """Make a call of `step` or `reset`, and return what the script is to get."""
        outer: _Nesting | None = getattr(self._this_thread, "nesting", None)
        calls_itself = outer is not None and outer.env is call.env  # Such as its own `reset`.
        if calls_itself or call.lacks_action or type(call.env) in self._non_env_classes:
            return call.run()

        is_inside_single_env = outer is not None and outer.is_inside_single_env
        is_single = is_single_env(call.env)
        is_outermost_single = is_single and not is_inside_single_env
        if call.name not in self._names_called:
            self._before_first_call(call)
        if self._lender and is_outermost_single:
            self._lender.before_call(call)

        nesting = _Nesting(call.env, is_inside_single_env or is_single)
        result = self._run_nested(call, nesting, outer)
        if outer is not None:
            outer.inner_env = call.env if nesting.inner_env is None else nesting.inner_env

        if self._lender and is_outermost_single:
            self._lender.after_call(call, result)
        return result

    def action_to_play(self, action: Any) -> Any:
        """Return the action for a script whose own loop is its env."""
        if isinstance(self._experiment, RandomPlayer):
            return self._experiment.draw_instead_of(action)
        return action

    def after_script(self) -> None:
        """Do what is left of the plan once the script has run to its end."""
        self._logger.log_episodes_at_time_limit()
        if self._lender:
            self._lender.after_script()

    def _run_nested(self, call: EnvCall, nesting: _Nesting, outer: _Nesting | None) -> Any:
        """Make a call, log it if it is the innermost, and falsify it if it is the outermost."""
        experiment = self._experiment if outer is None else None
        if experiment:
            call = experiment.before_call(call)
            nesting.env = call.env
        self._this_thread.nesting = nesting
        try:
            result = call.run()
        finally:
            self._this_thread.nesting = outer

        is_step = call.name == "step"
        if is_step and outer is None and not plain_step(result) and not transition(result):
            self._non_env_classes.add(type(call.env))
            return result
        self._log(call, result, nesting.inner_env)
        if experiment:
            return experiment.after_call(call, result, self._gradient_steps)
        return result

    def _log(self, call: EnvCall, result: Any, inner_env: Any) -> None:
        """Log the call of an innermost env. Of a wrapper's, log only that it truncates."""
        if inner_env is not None:
            step = plain_step(result) if call.name == "step" else None
            if step and step.truncated:
                self._logger.note_time_limit(inner_env)
        elif _holds_other_envs(call.env):  # They are in workers, which log their own episodes.
            return
        elif call.name == "reset":
            self._logger.note_reset(call.env)
        else:
            self._logger.note_step(call.env, result, self._gradient_steps)
            if self._outliner:
                self._outliner.note_step(call.env)

    def _before_first_call(self, call: EnvCall) -> None:
        """Look at the env before its first reset and its first step, and then vary the seed."""
        env = layers_of(call.env)[-1]
        if call.name == "step" and self._plan.seed and not self._has_moved_generators:
            self._has_moved_generators = True
            seeding.move_generators_to_other_streams(self._plan.seed)
        if _holds_other_envs(env):
            return  # The envs inside it are looked at when their own calls come.
        self._names_called.add(call.name)
        if self._plan.stays_inside:
            _refuse_env_with_resource(env)

    def _count_gradient_steps(self, torch: Any) -> None:
        def count(*_: Any) -> None:
            self._gradient_steps += 1

        sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(count)

    def _start_over(self, folder: str) -> EpisodeLogger:
        """Forget the script, whose calls will never return, and log new episodes in a folder."""
        self._this_thread.nesting = None
        self._lender = None
        self._logger = EpisodeLogger(folder)
        return self._logger


def _holds_other_envs(env: Any) -> bool:
    """Tell whether this is a vector env that is made of other envs, here or in workers."""
    return not is_single_env(env) and any(hasattr(env, name) for name in _HOLDERS_OF_ENVS)


def _refuse_env_with_resource(env: Any) -> None:
    """Give up if an env holds a file, a socket or a process, through which it may act outside."""
    if resource := EnvSnapshot(env).resource:
        give_up(f"the env holds {resource}, so it is left alone")


def _refuse_network(event: str, arguments: tuple[Any, ...]) -> None:
    """End the rerun before it sends anything, since that could act twice on the outside world."""
    if event in _NETWORK_EVENTS and arguments[0].family != socket.AF_UNIX:
        give_up("the script uses the network, so it is run only once")
