"""The public functions. They join the loop to its envs and its listeners."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from upslope.envs.importing import find_network
from upslope.envs.naming import EnvLike, find_env
from upslope.errors import InputError
from upslope.policy.file import read_agent
from upslope.policy.policy import Policy, agent_of
from upslope.policy.trunks import MakeNetwork
from upslope.runs.folder import POLICY, metrics_writer, policy_file, start_folder
from upslope.settings.algorithms import A3C, PPO, Algorithm
from upslope.settings.job import UNNAMED, Job, Trial
from upslope.settings.options import can_store
from upslope.training.asynchronous import asynchronous_updates
from upslope.training.evaluation import Evaluation, play
from upslope.training.loop import Listener, Row, announce, updates
from upslope.training.setup import Materials, Setup, set_up

PathOrText = str | PathLike[str]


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
    out: PathOrText | None = None,
    env_options: Mapping[str, Any] | None = None,
    device: str = "auto",
    backend: str = "auto",
    network: MakeNetwork | str | None = None,
    init: Policy | PathOrText | None = None,
    on_update: Listener | None = None,
) -> Run:
    """Train a policy.

    Args:
        env: A Gymnasium id, `"module:name"`, `"file.py:name"`, an env class or a factory.
        algorithm: `PPO(...)`, `A2C(...)`, `A3C(...)` or `REINFORCE(...)`.
        steps: Env steps in all. The last rollout may pass it.
        seed: On the CPU, the same seed and settings give the same weights, A3C aside.
        out: The run folder to write. With None, nothing is written.
        env_options: Keyword arguments for the env.
        device: `"auto"` (the CPU), `"cpu"`, `"cuda"` or `"cuda:N"`.
        backend: `"fused"` or `"autograd"`. `"auto"` is fused wherever that applies.
        network: Takes the observation space, and builds a `torch.nn.Module` that returns
            `[batch, features]`. The actor and the critic share it.
        init: A policy to start from, or its file or run folder. It is left as it is.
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
    with prepare(job, env, network, init) as prepared:
        return execute(prepared, None if out is None else Path(out).expanduser(), on_update)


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
    return play(agent_of(policy), env, dict(env_options or {}), trial, deterministic)


def load(path: PathOrText, *, network: MakeNetwork | str | None = None) -> Policy:
    """Open a run folder's policy, or a policy file. It needs no env, and runs no stored code: a
    policy that was trained with a `network` of your own needs that again."""
    return Policy(read_agent(policy_file(Path(path).expanduser()), find_network(network)[1]))


@dataclass(frozen=True)
class Prepared(Setup):
    updates: Iterator[Row]
    """Trains as it is read."""


@contextmanager
def prepare(
    job: Job,
    env: EnvLike,
    network: MakeNetwork | str | None = None,
    init: Policy | PathOrText | None = None,
) -> Iterator[Prepared]:
    """The half of `train` that can refuse, and writes nothing."""
    job, materials = _gather(job, env, network, init)
    seeds = np.random.SeedSequence(job.seed)
    with set_up(job, materials, seeds) as setup, ExitStack() as stack:
        if isinstance(job.algorithm, A3C):
            rows = stack.enter_context(asynchronous_updates(setup, materials, seeds))
        else:
            rows = updates(setup.job, setup.state, setup.envs, setup.learner)
        yield Prepared(setup.job, setup.state, setup.envs, setup.learner, rows)


def execute(prepared: Prepared, out: Path | None, on_update: Listener | None) -> Run:
    """The half of `train` that trains. The policy is saved however the loop ends."""
    run = Run(Policy(prepared.state.agent), [], out)
    listeners: list[Listener] = [run.metrics.append]
    with ExitStack() as stack:
        if out is not None:
            start_folder(out, prepared.job)
            stack.callback(run.policy.save, out / POLICY)
            listeners.append(stack.enter_context(metrics_writer(out)))
        if on_update is not None:
            listeners.append(on_update)
        announce(prepared.state, prepared.updates, listeners)
    return run


def _gather(
    job: Job, env: EnvLike, network: MakeNetwork | str | None, init: Policy | PathOrText | None
) -> tuple[Job, Materials]:
    """Find what the job works on, and record in it the names that would find each again."""
    for role, given in [("network", network), ("init", init)]:
        if given == UNNAMED:
            raise InputError(f"The {role} of the run was a Python object. Name it with --{role}.")
    init_name = None if init is None else UNNAMED
    if isinstance(init, str | PathLike):
        init_name, init = str(Path(init).expanduser().resolve()), load(init, network=network)
    start = None if init is None else agent_of(init)
    if network is None and start is not None:
        network = start.make_network
    network_name, _ = find_network(network)
    env_name = find_env(env, job.env_options).name
    materials = Materials(
        env=env_name or env,
        env_options=job.env_options,
        network=network_name or network,
        init=start,
    )
    # Half a description would quietly repeat the run on another env.
    whole = env_name is not None and can_store(job.env_options)
    recorded = job.replace(
        env=env_name if whole else None,
        # A copy, since the env may change a list that it is given.
        env_options=deepcopy(job.env_options) if whole else {},
        network=None if network is None else network_name or UNNAMED,
        init=init_name,
    )
    return recorded, materials
