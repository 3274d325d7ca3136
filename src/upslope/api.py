"""The public functions. They join the loop to its envs and its listeners."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from upslope.envs.naming import EnvLike, find_env
from upslope.errors import InputError
from upslope.policy.file import read_agent
from upslope.policy.policy import Policy, agent_of
from upslope.runs.folder import POLICY, metrics_writer, policy_file, start_folder
from upslope.settings.algorithms import PPO, Algorithm
from upslope.settings.job import Job, Trial
from upslope.settings.options import can_store
from upslope.training.evaluation import Evaluation, play
from upslope.training.loop import Listener, Row, run_loop
from upslope.training.setup import Setup, set_up


@dataclass(frozen=True)
class Run:
    """The trained policy, one row of metrics for each update, and the run folder, if any."""

    policy: Policy
    metrics: list[Row] = field(repr=False)
    path: Path | None


def train(
    env: EnvLike,
    algorithm: Algorithm = PPO(),  # noqa: B008  It is frozen.
    *,
    steps: int | float = 100_000,
    seed: int = 0,
    out: str | PathLike[str] | None = None,
    env_options: Mapping[str, Any] | None = None,
    device: str = "auto",
    backend: str = "auto",
    on_update: Listener | None = None,
) -> Run:
    """Train a policy.

    Args:
        env: A Gymnasium id, `"module:name"`, `"file.py:name"`, an env class or a factory.
        algorithm: `PPO(...)`, `A2C(...)` or `REINFORCE(...)`.
        steps: Env steps in all. The last rollout may pass it.
        seed: On the CPU, the same seed and settings give the same weights, bit for bit.
        out: The run folder to write. With None, nothing is written.
        env_options: Keyword arguments for the env.
        device: `"auto"` (the CPU), `"cpu"`, `"cuda"` or `"cuda:N"`.
        backend: `"fused"` or `"autograd"`. `"auto"` is fused on the CPU.
        on_update: Gets each row of metrics. If it returns False, the run stops and is saved.

    Raises:
        upslope.Error: With the cause and the repair.
    """
    job = Job.model_validate(
        {
            "algorithm": algorithm,
            "env_options": env_options or {},
            "steps": steps,
            "seed": seed,
            "device": device,
            "backend": backend,
        }
    )
    if on_update is not None and not callable(on_update):
        raise InputError("on_update should be a function that takes one row of metrics.")
    with prepare(job, env) as setup:
        return execute(setup, None if out is None else Path(out).expanduser(), on_update)


def evaluate(
    policy: Policy,
    env: EnvLike,
    *,
    episodes: int,
    seed: int = 0,
    deterministic: bool = True,
    env_options: Mapping[str, Any] | None = None,
) -> Evaluation:
    """Play whole episodes, the `i`th from `reset(seed=seed + i)`, and score them in the env's own
    reward. `env` and `env_options` are as for `train`."""
    trial = Trial(episodes=episodes, seed=seed)
    return play(agent_of(policy), find_env(env, dict(env_options or {})), trial, deterministic)


def load(path: str | PathLike[str]) -> Policy:
    """Open a run folder's policy, or a policy file. It needs no env, and runs no stored code."""
    return Policy(read_agent(policy_file(Path(path).expanduser())))


@contextmanager
def prepare(job: Job, env: EnvLike) -> Iterator[Setup]:
    """The half of `train` that can refuse, and writes nothing."""
    source = find_env(env, job.env_options)
    if source.name is not None and can_store(job.env_options):
        # A copy, since the env may change a list that it is given.
        job = job.replace(env=source.name, env_options=deepcopy(job.env_options))
    else:
        # Half a description would quietly repeat the run on another env.
        job = job.replace(env=None, env_options={})
    with set_up(job, source) as setup:
        yield setup


def execute(setup: Setup, out: Path | None, on_update: Listener | None) -> Run:
    """The half of `train` that trains. The policy is saved however the loop ends."""
    run = Run(Policy(setup.state.agent), [], out)
    listeners: list[Listener] = [run.metrics.append]
    with ExitStack() as stack:
        if out is not None:
            start_folder(out, setup.job)
            stack.callback(run.policy.save, out / POLICY)
            listeners.append(stack.enter_context(metrics_writer(out)))
        if on_update is not None:
            listeners.append(on_update)
        run_loop(setup.job, setup.state, setup.envs, setup.learner, listeners)
    return run
