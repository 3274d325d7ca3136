"""One stretch of training, in two halves: what can refuse, and what trains and writes."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from torch.cuda import OutOfMemoryError

from upslope.config.algorithms import A3C
from upslope.config.run import UNNAMED, RunConfig, absolute_name, unnamed_options, with_names
from upslope.envs.imports import find_network
from upslope.envs.lookup import EnvLike, check_options
from upslope.errors import InputError, RunError, describe
from upslope.policy.agent import Agent
from upslope.policy.file import open_agent, read_stored
from upslope.policy.policy import Policy, agent_of
from upslope.policy.trunks import MakeNetwork
from upslope.ranks import ALONE, Ranks
from upslope.report.progress import cell_html, notebook_progress
from upslope.report.reporter import reporting
from upslope.storage.folder import RunFolder, policy_file
from upslope.storage.logs import Row
from upslope.text import counted
from upslope.training.asynchronous import asynchronous_updates
from upslope.training.best import ByEvaluation, ByRecentReturn
from upslope.training.edits import fingerprints_so_far, say_what_is_imported
from upslope.training.journal import Journal
from upslope.training.keeper import keeping
from upslope.training.loop import Listener, Update, announce, updates
from upslope.training.resuming import Past, make_way, read_past, restore_envs, restore_state
from upslope.training.setup import Materials, Setup, set_up
from upslope.training.symptoms import Symptoms

PathOrText = str | PathLike[str]
OnUpdate = Callable[[Row], object]


@dataclass(frozen=True)
class Run:
    """The trained policy, one row of metrics for each update, and the run folder, if any."""

    policy: Policy
    metrics: list[Row] = field(repr=False)
    path: Path | None

    def _repr_html_(self) -> str:
        """A notebook shows the learning curve."""
        return cell_html(self.metrics)


@dataclass(frozen=True)
class Prepared(Setup):
    updates: Iterator[Update]
    """Trains as it is read."""
    materials: Materials
    past: Past | None


@contextmanager
def prepare(
    config: RunConfig,
    env: EnvLike,
    network: MakeNetwork | str | None = None,
    init: Policy | PathOrText | None = None,
    ranks: Ranks = ALONE,
    past: Past | None = None,
) -> Iterator[Prepared]:
    """Whatever can be refused is refused on entry. Nothing is written."""
    _require_named(config, network)
    if past is None:
        check_options(env, config.env_options)
    start: Agent | None
    if past is None:
        start = _initial_agent(init, network)
    else:
        start = open_agent(past.agent, past.file, find_network(network))
    if network is None and start is not None:
        network = start.make_network
    materials = Materials(
        env=absolute_name(env) if isinstance(env, str) else env,
        env_options=config.env_options,
        network=absolute_name(network) if isinstance(network, str) else network,
        init=start,
    )
    with (
        set_up(with_names(config, env, network, init), materials, ranks=ranks) as setup,
        ExitStack() as stack,
    ):
        if past is not None:
            restore_state(setup, past)
        if isinstance(config.algorithm, A3C) and setup.state.step < config.steps:
            stream = stack.enter_context(asynchronous_updates(setup, materials))
        else:
            stream = updates(setup.config, setup.state, setup.envs, setup.learner, ranks)
        yield Prepared(**vars(setup), updates=stream, materials=materials, past=past)


@contextmanager
def prepare_again(
    folder: RunFolder | None,
    ranks: Ranks,
    steps: int | float | str | None,
    env: EnvLike | None,
    env_options: Callable[[dict[str, Any]], Mapping[str, Any] | None],
    network: MakeNetwork | str | None,
) -> Iterator[Prepared]:
    """`prepare`, for the run in the first rank's folder. What is None is as the folder has it.
    `env_options` makes the new ones from the folder's."""
    found: Any = folder and (folder.name, folder.config, read_past(folder))
    path, recorded, past = ranks.gather(found)[0]
    changes = {"steps": steps, "env_options": env_options(recorded.env_options)}
    config = recorded.replace(**{name: new for name, new in changes.items() if new is not None})
    env, network = (
        config.env if env is None else env,
        config.network if network is None else network,
    )
    if env is None:
        raise InputError(
            f"The env of {path} was a Python object, or had one as an option. Give it "
            "again: env=MyEnv in Python, or --env file.py:MyEnv."
        )
    if past is not None and config.steps < min(past.step, recorded.steps):
        raise InputError(
            f"{path} has taken {counted(past.step, 'step')} already. steps is the new total, "
            f"and not what to add: for {config.steps:,} more, give {past.step + config.steps}."
        )
    check_options(env, config.env_options, recorded.env_options)
    with prepare(config, env, network, config.init, ranks, past) as prepared:
        if folder is not None and past is not None:
            say_what_is_imported(prepared, past, folder)
        yield prepared


def execute(prepared: Prepared, folder: RunFolder | None, on_update: OnUpdate | None) -> Run:
    """Train. However the loop ends, its last finished update is saved."""
    config, state, past = prepared.config, prepared.state, prepared.past
    rows, checkpoint = (list(past.rows), past.checkpoint) if past else ([], None)
    listeners: list[Listener] = [Symptoms(prepared)] if prepared.ranks.first else []
    if config.eval_every and prepared.ranks.first:
        listeners.append(ByEvaluation(prepared, prepared.materials))
    elif folder is not None:
        listeners.append(ByRecentReturn(prepared))
    listeners.append(_of_rows(rows.append))
    can_replay = folder is not None and not config.ranks and not isinstance(config.algorithm, A3C)
    journal = Journal(prepared.envs, state) if can_replay else None
    if past is not None and state.step < config.steps:
        restore_envs(prepared, past, journal)
    with ExitStack() as stack:
        if folder is not None:
            make_way(folder, past)
            folder.fingerprints = fingerprints_so_far(prepared, past, folder)
            keeper = keeping(prepared, journal, folder, rows, saved=checkpoint is not None)
            listeners += (
                stack.enter_context(reporting(prepared, folder)),
                stack.enter_context(keeper),
            )
        hearers = stack.enter_context(notebook_progress(config.steps)), on_update
        listeners += [_of_rows(hear) for hear in hearers if hear is not None]
        try:
            announce(state, prepared.envs.label, prepared.updates, listeners, prepared.ranks)
        except (MemoryError, OutOfMemoryError) as error:
            raise RunError(
                f"The memory ran out on {config.device} after {counted(state.step, 'step')}. Lower "
                "horizon, or free some."
            ) from error
        except RuntimeError as error:
            if config.device == "cpu" or not re.search("CUDA|cuDNN|CUBLAS", str(error)):
                raise
            raise RunError(
                f"The GPU failed after {counted(state.step, 'step')}: {describe(error):.300}. It "
                "is of no more use to this process, so go on in a new one."
            ) from error
    return Run(Policy(state.agent), rows, folder.name if folder else None)


def load_agent(path: PathOrText, network: MakeNetwork | str | None) -> Agent:
    file = policy_file(Path(path).expanduser())
    return open_agent(read_stored(file), file, find_network(network))


def _of_rows(hear: OnUpdate) -> Listener:
    return lambda update: update.row and hear(dict(update.row))


def _initial_agent(
    init: Policy | PathOrText | None, network: MakeNetwork | str | None
) -> Agent | None:
    if init == UNNAMED:
        raise InputError("The init of the run was a Python object. Name it with --init.")
    if isinstance(init, str | PathLike):
        return load_agent(init, network)
    return None if init is None else agent_of(init)


def _require_named(config: RunConfig, network: MakeNetwork | str | None) -> None:
    if network == UNNAMED:
        raise InputError(
            "The network of the run was a Python object. Name it with --network, or in Python, "
            "give it again as network."
        )
    for name in unnamed_options(config):
        raise InputError(
            f"The env option {name!r} of the run was a Python object. Give it again, in "
            "env_options or with --env-option."
        )
