"""`upslope.check`: starts the worker, keeps it to its time, and makes the report."""

import linecache
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar

from upslope.config.algorithms import PPO
from upslope.config.env_options import as_flags
from upslope.config.run import RunConfig, Wrapper, read_wrappers, wrapper_flags
from upslope.credentials import scrubbed
from upslope.doctor.diagnosis import judge
from upslope.doctor.examination import require_seconds
from upslope.doctor.locations import Sources
from upslope.doctor.report import Report
from upslope.env_check.worker import (
    ALONE,
    ENOUGH_STEPS,
    Request,
    Scores,
    examine,
    kill_children,
)
from upslope.env_experiments.results import Result, Skip
from upslope.env_experiments.rules import ENV_RULES
from upslope.env_experiments.runner import OUT_OF_TIME
from upslope.env_experiments.subject import LONGEST_EPISODE
from upslope.env_experiments.survey import UNREPEATABLE
from upslope.envs.lookup import EnvLike, find_env, register, registrations, require_secrets
from upslope.errors import InputError, ending
from upslope.parallel.processes import DiedError, Parent, running_workers
from upslope.report.learning import describe_gain, summarized
from upslope.stats import welch_interval
from upslope.text import command_line, counted, figure

_GRACE_SECONDS = 2.0
"""Past the time limit, before the worker is killed."""


@dataclass(frozen=True, repr=False)
class EnvReport(Report):
    scores: dict[str, float | None] = field(default_factory=dict)
    """The mean return of `random` play and of the `trained` policy, or None."""
    is_of_a_script: ClassVar[bool] = False


def check(
    env: EnvLike,
    *,
    env_options: Mapping[str, Any] | None = None,
    wrappers: Sequence[Wrapper] = (),
    seconds: float = 30,
    train: bool = True,
) -> EnvReport:
    """Experiment on an env, and name what keeps an agent from learning it. Nothing is written.

    Args:
        env: As for `train`.
        env_options: Keyword arguments for the env.
        wrappers: Classes or functions that wrap the env, or their names, applied in order.
        seconds: The time limit.
        train: Whether to also train PPO briefly, and compare it with random play.

    Returns:
        A report like that of `diagnose`, with `scores` too.
    """
    require_seconds(seconds)
    if not isinstance(train, bool):
        raise InputError(f"train should be True or False, and not {train!r}.")
    options = RunConfig.model_validate(
        {"algorithm": PPO(), "env_options": env_options or {}}
    ).env_options
    require_secrets(options)
    if not isinstance(env, str):
        find_env(env, options)  # It refuses an instance.
    request = Request(env, options, read_wrappers(wrappers), float(seconds), train)
    return _report(request, _run_worker(request))


@dataclass
class _Received:
    results: dict[str, Result] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    observed: dict[str, int] = field(default_factory=lambda: {"env_steps": 0})
    scores: Scores = field(default_factory=lambda: Scores([]))
    crash: str | None = None
    is_alone: bool = False
    """Whether the env allows one instance only."""
    failure: str | None = None
    """Why the worker did not finish."""


def _run_worker(request: Request) -> _Received:
    registry = registrations() if isinstance(request.env, str) else {}
    # A notebook's cells are in no file.
    cells = {name: each for name, each in linecache.cache.items() if each[1:2] == (None,)}

    def work(_: int, parent: Parent) -> None:
        sys.dont_write_bytecode = True
        os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
        linecache.cache.update(cells)
        register(registry)
        parent.ready()
        try:
            examine(request, lambda *message: parent.send(message))
        except InputError as error:
            parent.send(error)
        except Exception as error:
            parent.send(("failure", f"The check failed, through no fault of the env's: {error!r}"))

    received = _Received()
    with running_workers(work, 1, may_fork=True) as worker:
        try:
            for kind, content in worker.messages(request.seconds + _GRACE_SECONDS):
                if kind == "result":
                    received.results[content[0]] = content[1]
                elif kind == "note":
                    received.notes.append(content)
                else:
                    setattr(received, kind, content or getattr(received, kind))
        except TimeoutError:
            kill_children(worker.processes[0].pid)
            worker.processes[0].kill()
            limit = counted(request.seconds, "second")
            received.failure = f"The env hangs, or needs more than {limit}. The check was stopped."
        except DiedError:
            received.failure = f"The env's process {ending(worker.processes[0].exitcode)}."
    return received


def _report(request: Request, received: _Received) -> EnvReport:
    unreached = Skip("the check did not get that far")
    results = {name: received.results.get(name, unreached) for name in ENV_RULES}
    here = Path.cwd().resolve()
    report = judge(results, Sources(here, here, Path()))
    scores = received.scores
    means = {"random": scores.random, "trained": scores.trained}
    explained = [each.rule for each in report.findings if not each.caused_by]
    notes = [*received.notes, *_learning_notes(request, received, explained)]
    has_errors = any(each.severity == "error" for each in report.findings)
    advice = "Unless that is meant, repair it. Then train" if explained else "Train it in full"
    advice = "After the repair, train it" if has_errors else advice
    trained_steps = 0 if explained else received.observed.get("training_steps", 0)
    command = _train_command(request, trained_steps, received.is_alone, "hidden-state" in explained)
    report = replace(
        report,
        reason=_doubt(received) or report.reason,
        observed=received.observed,
        findings=[
            replace(each, file=each.file and _cell_or_file(each.file)) for each in report.findings
        ],
        notes=list(map(scrubbed, notes)),
        next_step=None if received.crash or received.failure else f"{advice}: {command}",
        crash=received.crash and scrubbed(received.crash).replace(f"{here}{os.sep}", ""),
    )
    own = {each.name: getattr(report, each.name) for each in fields(report)}
    return EnvReport(
        **own, scores={name: fmean(each) if each else None for name, each in means.items()}
    )


def _cell_or_file(file: str) -> str:
    """IPython compiles each cell under the name of a temporary file."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return " ".join(shell.compile.format_code_name(file) or [file]) if shell else file


def _doubt(received: _Received) -> str | None:
    skips = {each.why for each in received.results.values() if isinstance(each, Skip)}
    if received.failure:
        return received.failure
    if received.crash:
        last = received.crash.rpartition("\n")[2]
        if last.startswith("The env hangs"):
            return "The env hangs. If it is only slow, raise --seconds."
        is_raised = received.crash.startswith("Traceback")
        return "The env raised an error." if is_raised else "The env could not be played."
    if UNREPEATABLE in skips:
        return (
            f"Most experiments need to replay an episode, but {UNREPEATABLE}. The env may read the "
            "clock, or keep state outside Python that `reset` does not clear."
        )
    if OUT_OF_TIME in skips:
        return "The env is too slow for every experiment to finish. Raise --seconds."
    return None


def _learning_notes(request: Request, received: _Received, explained: list[str]) -> Iterator[str]:
    scores, steps = received.scores, received.observed.get("training_steps")
    if not request.train:
        yield "No agent was trained, so whether one learns this env was not measured."
    if steps is None:
        return
    trained, random = summarized(scores.trained or []), summarized(scores.random)
    if trained is None or random is None:
        yield (
            f"PPO trained for {counted(steps, 'step')}, but too few episodes could be played to "
            "compare it with random play. Raise --seconds."
        )
    else:
        gain = welch_interval(trained, random)
        cut = f", cut at {LONGEST_EPISODE:,} steps" * scores.are_cut
        measured = (
            f"after {counted(steps, 'step')} it earns {figure(trained.mean)}, against "
            f"{figure(random.mean)} for random play on the same {len(scores.random)} seeds{cut} "
            f"({describe_gain(gain)})"
        )
        if gain.is_above_zero:
            caveat = " A higher return does not undo the findings above." * bool(explained)
            yield f"A correct PPO learns this env: {measured}.{caveat}"
        elif explained:
            yield f"A correct PPO did not learn this env: {measured}. {explained[0]} may be why."
        else:
            yield (
                f"A correct PPO did not learn this env in the time given: {measured}. That is no "
                "proof of a fault, since hard tasks take millions of steps."
            )


def _train_command(request: Request, trained_steps: int, is_alone: bool, hides_state: bool) -> str:
    settings = (ALONE if is_alone else {}) | ({"recurrent": True} if hides_state else {})
    steps = int(float(f"{5 * max(trained_steps, ENOUGH_STEPS):.0e}"))
    flags = as_flags(request.options)
    names = [each for each in request.wrappers if isinstance(each, str)]
    if isinstance(request.env, str) and flags is not None and len(names) == len(request.wrappers):
        flags += wrapper_flags(names) + ["--recurrent"] * hides_state
        flags += [
            f"--{name}={value}".replace("_", "-") for name, value in ALONE.items() if is_alone
        ]
        words = request.env.strip(), *flags, "--steps", str(steps)
        return command_line("upslope", "train", "ppo", *words)
    name = getattr(request.env, "__name__", "")
    arguments = [name if name.isidentifier() else "make_env"]
    if isinstance(request.env, str):
        arguments = [repr(request.env)]
    arguments += [f"upslope.PPO(**{settings})"] * bool(settings) + [f"steps={steps:_}"]
    arguments += ["env_options=..."] * bool(request.options)
    arguments += ["wrappers=..."] * bool(request.wrappers)
    return f"upslope.train({', '.join(arguments)})"
