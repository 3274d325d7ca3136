"""Makes the report of `upslope check` from what its worker has sent."""

import os
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar

from upslope.config.env_options import as_flags
from upslope.config.run import wrapper_flags
from upslope.credentials import scrubbed
from upslope.doctor.diagnosis import judge
from upslope.doctor.findings import Finding
from upslope.doctor.locations import Sources
from upslope.doctor.report import Report
from upslope.env_check.messages import CheckScores, Received, Request, StepCounts
from upslope.env_check.training import ENOUGH_STEPS, ONE_COPY_SETTINGS
from upslope.env_experiments.results import Skip
from upslope.env_experiments.rules import ENV_RULES
from upslope.env_experiments.runner import OUT_OF_TIME
from upslope.env_experiments.subject import LONGEST_EPISODE
from upslope.env_experiments.survey import UNREPEATABLE
from upslope.portable.wording import counted
from upslope.report.learning import describe_gain, summarized
from upslope.stats import welch_interval
from upslope.text import command_line, figure

_FULL_TRAINING_FACTOR = 5
"""The suggested training is about this many times longer than the short one."""


@dataclass(frozen=True, repr=False)
class EnvReport(Report):
    """The outcome of `check`: a report like the doctor's, with `scores` too."""

    scores: dict[str, float | None] = field(default_factory=dict)
    """The mean return of `random` play and of the `trained` policy, or None."""
    is_of_a_script: ClassVar[bool] = False


def make_report(request: Request, received: Received) -> EnvReport:
    """Rank the rules' results as the doctor does, and add the scores, the notes and the advice."""
    results = {}
    for rule in ENV_RULES:
        results[rule] = received.results.get(rule, Skip("the check did not get that far"))
    folder = Path.cwd().resolve()
    # The doctor runs a script in a copy of its folder, but `check` runs the env where it is.
    judged = judge(results, Sources(copy=folder, folder=folder, shown_as=Path()))
    # These are the names of the rules whose findings no other finding explains.
    root_causes = [finding.rule for finding in judged.findings if not finding.caused_by]

    notes = list(received.notes)
    if not request.train:
        notes.append("No agent was trained, so whether one learns this env was not measured.")
    if received.steps.trained is not None:
        notes.append(_describe_training(received, received.steps.trained, root_causes))

    crash = None
    if received.crash:  # Paths in the traceback are made relative.
        crash = scrubbed(received.crash).replace(f"{folder}{os.sep}", "")
    next_step = None
    if not received.crash and not received.failure:
        advice = _advise(judged.findings, root_causes)
        next_step = f"{advice}: {_train_command(request, received, root_causes)}"

    return replace(
        EnvReport(**vars(judged)),
        reason=_reason_for_doubt(received) or judged.reason,
        observed=_observed(received.steps),
        findings=[_with_cell_name(finding) for finding in judged.findings],
        notes=[scrubbed(note) for note in notes],
        next_step=next_step,
        crash=crash,
        scores={"random": _mean(received.scores.random), "trained": _mean(received.scores.trained)},
    )


def _observed(steps: StepCounts) -> dict[str, int]:
    """Return the counts of steps under the keys that the report's JSON has."""
    observed = {"env_steps": steps.played}
    if steps.trained is not None:
        observed["training_steps"] = steps.trained
    return observed


def _mean(returns: list[float]) -> float | None:
    if not returns:
        return None
    return fmean(returns)


def _with_cell_name(finding: Finding) -> Finding:
    """Return a finding that names its notebook's cell, such as "Cell In[3]", if it is in one.

    IPython compiles each cell under the name of a temporary file.
    """
    if not finding.file or "IPython" not in sys.modules:
        return finding
    shell = sys.modules["IPython"].get_ipython()
    if not shell:
        return finding
    words = shell.compile.format_code_name(finding.file)  # Such as ("Cell", "In[3]"), or None
    if not words:
        return finding
    return replace(finding, file=" ".join(words))


def _reason_for_doubt(received: Received) -> str | None:
    """Say why the env could not be called healthy even with no findings, or return None."""
    if received.failure:
        return received.failure
    if received.crash:
        last_line = received.crash.rpartition("\n")[2]
        if last_line.startswith("The env hangs"):
            return "The env hangs. If it is only slow, raise --seconds."
        if received.crash.startswith("Traceback"):
            return "The env raised an error."
        return "The env could not be played."

    reasons_to_skip = set()
    for result in received.results.values():
        if isinstance(result, Skip):
            reasons_to_skip.add(result.why)
    if UNREPEATABLE in reasons_to_skip:
        return (
            f"Most experiments need to replay an episode, but {UNREPEATABLE}. The env may read the "
            "clock, or keep state outside Python that `reset` does not clear."
        )
    if OUT_OF_TIME in reasons_to_skip:
        return "The env is too slow for every experiment to finish. Raise --seconds."
    return None


def _describe_training(received: Received, steps: int, root_causes: list[str]) -> str:
    """Say whether the short training beat random play.

    `root_causes` names the rules whose findings no other finding explains.
    """
    scores = received.scores
    algorithm = received.steps.algorithm
    trained = summarized(scores.trained)
    random = summarized(scores.random)
    if trained is None or random is None:
        return (
            f"{algorithm} trained for {counted(steps, 'step')}, but too few episodes could be "
            "played to compare it with random play. Raise --seconds."
        )
    gain = welch_interval(trained, random)
    measured = (
        f"after {counted(steps, 'step')} it earns {figure(trained.mean)}, against "
        f"{figure(random.mean)} for random play on the same {len(scores.random)} seeds"
    )
    if scores.are_cut:
        measured += f", cut at {LONGEST_EPISODE:,} steps"
    measured += f" ({describe_gain(gain)})"

    if gain.is_above_zero:
        note = f"A correct {algorithm} learns this env: {measured}."
        if root_causes:
            note += " A higher return does not undo the findings above."
        return note
    if root_causes:
        cause = root_causes[0]
        return f"A correct {algorithm} did not learn this env: {measured}. {cause} may be why."
    return (
        f"A correct {algorithm} did not learn this env in the time given: {measured}. That is no "
        "proof of a fault, since hard tasks take millions of steps."
    )


def _beats_random_play(scores: CheckScores) -> bool:
    trained = summarized(scores.trained)
    random = summarized(scores.random)
    if trained is None or random is None:
        return False
    return welch_interval(trained, random).is_above_zero


def _advise(findings: list[Finding], root_causes: list[str]) -> str:
    """Return the words that introduce the command for a full training."""
    if any(finding.severity == "error" for finding in findings):
        return "After the repair, train it"
    if root_causes:
        return "Unless that is meant, repair it. Then train"
    return "Train it in full"


def _train_command(request: Request, received: Received, root_causes: list[str]) -> str:
    """Write the command for a full training, or the Python call if no command could express it."""
    short_steps = ENOUGH_STEPS
    # The full training is a multiple of the short one. But if the env has a fault, the length of
    # its short training says nothing about the repaired env, so the default length is used.
    if not root_causes:
        short_steps = max(received.steps.trained or 0, ENOUGH_STEPS)
    steps = _to_one_digit(_FULL_TRAINING_FACTOR * short_steps)
    # If the short training has learned without a memory, the full one is better off without too.
    needs_memory = "hidden-state" in root_causes and not _beats_random_play(received.scores)

    flags = as_flags(request.options)  # None if an option cannot be written on a command line
    wrapper_names = [wrapper for wrapper in request.wrappers if isinstance(wrapper, str)]
    all_wrappers_have_names = len(wrapper_names) == len(request.wrappers)
    if not isinstance(request.env, str) or flags is None or not all_wrappers_have_names:
        return _train_call(request, received, steps, needs_memory)

    flags += wrapper_flags(wrapper_names)
    if needs_memory:
        flags.append("--recurrent")
    if received.allows_one_copy:
        for name, value in ONE_COPY_SETTINGS.items():
            flags.append(f"--{name.replace('_', '-')}={value}")
    env = request.env.strip()
    return command_line("upslope", "train", env, *flags, "--steps", str(steps))


def _train_call(request: Request, received: Received, steps: int, needs_memory: bool) -> str:
    """Write the call of `upslope.train` for a full training."""
    settings: dict[str, Any] = {}
    if received.allows_one_copy:
        settings |= ONE_COPY_SETTINGS
    if needs_memory:
        settings["recurrent"] = True

    arguments = [_env_as_code(request)]
    if settings:
        # PPO suits any env. GePPO is named only where the set-up has chosen it for this one.
        algorithm = "PPO" if needs_memory else received.steps.algorithm or "PPO"
        arguments.append(f"upslope.{algorithm}(**{settings})")
    arguments.append(f"steps={steps:_}")
    if request.options:
        arguments.append("env_options=...")
    if request.wrappers:
        arguments.append("wrappers=...")
    return f"upslope.train({', '.join(arguments)})"


def _env_as_code(request: Request) -> str:
    """Write the env as an argument: a quoted name, a class or a function, or else `make_env`."""
    if isinstance(request.env, str):
        return repr(request.env)
    name = getattr(request.env, "__name__", "")
    if name.isidentifier():
        return name
    return "make_env"


def _to_one_digit(number: int) -> int:
    """Round to one significant digit, so that 512,000 becomes 500,000."""
    return int(float(f"{number:.0e}"))
