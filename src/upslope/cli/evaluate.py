"""`upslope eval`."""

import argparse
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from upslope.cli.parsing import add_env_option, add_policy, add_wrapper, output_file
from upslope.cli.terminal import Outcome, say
from upslope.config.file import ENV_SOURCE
from upslope.config.goal import INFO
from upslope.config.run import (
    UNNAMED,
    EvalConfig,
    absolute_name,
    absolute_wrappers,
    read_wrappers,
    wrapper_flags,
)
from upslope.credentials import redacted
from upslope.errors import Error, InputError
from upslope.files import absolute, make_parent, replace_file, shown
from upslope.storage.folder import BEST, POLICY, holds_run, policy_file, require_trusted_run
from upslope.text import command_line, counted, figure

if TYPE_CHECKING:
    from upslope.envs.info import Episode
    from upslope.report.run_data import RunData
    from upslope.stats import Difference

SUMMARY = "Score a policy, alone or against a baseline."

_TITLES = {"gif": "GIF", "report": "Report"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_policy(parser)
    parser.add_argument("--env", help="The env to play. [the one it was trained on, same options]")
    add_env_option(parser)
    add_wrapper(parser, "those that it was trained with")
    parser.add_argument("--episodes", default=50, metavar="N", help="Episodes to play. [50]")
    parser.add_argument("--seed", default=0, metavar="N", help="The first episode's seed. [0]")
    parser.add_argument(
        "--stochastic",
        action="store_true",
        help="Sample each action, as training does. [take the likeliest]",
    )
    parser.add_argument(
        "--baseline",
        metavar="random|FILE.py:NAME",
        help="Also play this on the same seeds, and compare: random actions, a function of the "
        "observation, or an object with act. It is drawn in the run's report.",
    )
    parser.add_argument(
        "--gif",
        metavar="FILE",
        type=output_file(".gif"),
        help="Film the first episodes. A GIF in a run folder is shown in its report.",
    )


def run(arguments: argparse.Namespace) -> Outcome:
    eval_config = EvalConfig(episodes=arguments.episodes, seed=arguments.seed)
    path = Path(arguments.path).expanduser()
    file = absolute(policy_file(path))

    from upslope.api import load, play_episodes
    from upslope.envs.recipe import Recipe
    from upslope.evaluation.episodes import differences, evaluation_of
    from upslope.evaluation.players import RANDOM, AgentPlayer, find_baseline
    from upslope.policy.policy import agent_of
    from upslope.report.gif import film

    agent = agent_of(load(policy_file(path), network=arguments.network))
    trained, deterministic = agent.origin, not arguments.stochastic
    env = arguments.env or _recorded_env(trained.env, path)
    options = trained.env_options if absolute_name(env) == trained.env else {}
    options = options | dict(arguments.env_option)
    wrappers = arguments.wrappers
    if wrappers is None:
        wrappers = _recorded_wrappers(trained.wrappers, path)
    require_trusted_run(
        path,
        None if arguments.env else env,
        wrappers if arguments.wrappers is None else (),
    )
    now = absolute_name(env), redacted(options), absolute_wrappers(wrappers)
    then = trained.env, redacted(trained.env_options), trained.wrappers
    record = _run_beside(file, now == then)
    # As in training, the code is read before an env is made, which may import more.
    is_edited = record is not None and _has_other_code(record, env, options, wrappers)
    task = trained, Recipe(env, options, read_wrappers(wrappers)), eval_config
    # The baseline goes first, so that a mistake in it shows at once.
    baseline = None if arguments.baseline is None else find_baseline(arguments.baseline)
    theirs = baseline and play_episodes(baseline, *task)
    ours = play_episodes(AgentPlayer(agent, deterministic), *task)

    evaluation = evaluation_of(ours)
    played = " in ".join([env, *(name.rpartition(":")[2] for name in wrappers)])
    played += ", with sampled actions" * arguments.stochastic
    score = f"{_score(evaluation.mean)} ± {_score(evaluation.std)}"
    lines = [f"Mean return over {counted(eval_config.episodes, 'episode')} of {played}: {score}"]
    lines += _info_lines(evaluation.info, ours)
    result, status = asdict(evaluation), 0
    if is_edited:
        lines.append("The env's code has changed since the run, so this score is not comparable.")
        record = None
    if record and deterministic and file.name == POLICY:
        lines += _sampling_gap(record, evaluation.mean, eval_config.episodes)
    if theirs:
        _, colon, name = arguments.baseline.strip().rpartition(":")
        name, found = name if colon else RANDOM, differences(ours, theirs)
        lines += _baseline_lines(name, found, eval_config.episodes)
        result["baseline"] = {"name": name, **asdict(evaluation_of(theirs))}
        result["differences"] = {key: each.model_dump() for key, each in found.items()}

    files: dict[str, str] = {}
    try:
        if theirs and record:
            files |= _write_baseline(record, name, found, file.name, arguments.stochastic)
        elif theirs and holds_run(file.parent):
            lines.append("The baseline is not drawn in the report, since the env is not the run's.")
        if arguments.gif:
            gif = film(agent, env, options, wrappers, eval_config, deterministic)
            files |= _write_gif(arguments.gif, gif)
    except Error as error:  # The score stands.
        say(f"error: {error}")
        status = error.status
    lines += (f"{_TITLES[kind]}: {file}" for kind, file in files.items())
    return Outcome(result | files, "\n".join(lines), status)


def _score(value: float) -> str:
    """Spell a return with two decimals, or with three digits if it is small."""
    return f"{value + 0.0:.2f}" if value == 0 or abs(value) >= 1 else f"{value:#.3g}"


def _info_lines(means: dict[str, float], episodes: "list[Episode]") -> Iterator[str]:
    from upslope.envs.info import values_of

    for key, mean in means.items():
        count = sum(not math.isnan(value) for value in values_of(key, episodes))
        some = f", in the {counted(count, 'episode')} that gave it" * (count < len(episodes))
        yield f"  {INFO}{key}: {figure(mean)}{some}"


def _baseline_lines(name: str, found: "dict[str, Difference]", episodes: int) -> Iterator[str]:
    yield f"Against the baseline {name}, on the same seeds:"
    for key, difference in found.items():
        scores = f"{figure(difference.policy)} against {figure(difference.baseline)}"
        if difference.pairs < episodes:
            scores += f" ({counted(difference.pairs, 'pair')})"
        yield f"  {key}: {scores}: {difference}"
    gain = found.get("return")
    if gain and 1 < gain.pairs < episodes:
        yield f"The env repeats itself, so the {episodes:,} episodes count as {gain.pairs:,}."
    if gain and gain.pairs == 1 < episodes:
        yield (
            f"All {episodes:,} episodes are the same one, which cannot tell skill from luck. For a "
            "verdict, let reset draw its episode from self.np_random."
        )
    elif gain and gain.is_above_zero:
        yield f"The policy earns more than {name}."
    elif gain and gain.is_below_zero:
        yield f"The policy earns less than {name}."
    else:
        yield "These episodes show no clear difference in return."


def _run_beside(file: Path, has_same_env: bool) -> "RunData | None":
    """The run whose policy this is, if its scores can be compared with this evaluation's."""
    from upslope.report.run_data import read_run_data

    with suppress(InputError):
        if has_same_env and file.name in (POLICY, BEST):
            return read_run_data(file.parent)
    return None


def _has_other_code(
    record: "RunData", env: str, options: dict[str, Any], wrappers: Sequence[str]
) -> bool:
    """Say whether the env's code is not what the whole run was trained on, as far as it records."""
    from upslope.envs.recipe import Recipe
    from upslope.envs.state.fingerprint import is_same_code

    recorded = record.versions.get(ENV_SOURCE)
    if recorded is None:
        return False
    current = Recipe(env, options, absolute_wrappers(wrappers)).env_fingerprint()
    return not is_same_code(recorded, current or "none")


def _sampling_gap(record: "RunData", mean: float, episodes: int) -> list[str]:
    """A higher score than in training is what one expects, and needs no comment."""
    from upslope.report.learning import sampling_gap

    is_lower = mean < (record.metrics.last("return") or 0)
    return [gap] if is_lower and (gap := sampling_gap(record, mean, episodes)) else []


def _write_baseline(
    record: "RunData", name: str, found: "dict[str, Difference]", policy: str, stochastic: bool
) -> dict[str, str]:
    from upslope.report.baselines import Baseline, add_baseline
    from upslope.report.pages import write_report

    step = int(record.metrics.last("step") or 0)
    baseline = Baseline(policy=policy, step=step, stochastic=stochastic, differences=found)
    add_baseline(record.path, name, baseline)
    return {"report": str(shown(write_report(record.path)))}


def _write_gif(name: Path, content: bytes) -> dict[str, str]:
    """Returns what was written: in a run folder, the report too."""
    from upslope.report.pages import write_report

    replace_file(gif := make_parent(absolute(name)), content)
    if not holds_run(gif.parent):
        return {"gif": str(name)}
    return {"gif": str(name), "report": str(name.with_name(write_report(gif.parent).name))}


def _recorded_env(env: str | None, path: Path) -> str:
    if env is None:
        raise InputError(f"{path} does not record a named env. Give one with --env.")
    # Policy files get passed around, so one alone never decides what is imported.
    if ":" in env and not path.is_dir():
        raise InputError(
            f"{path} was trained on {env}, which means importing code. If you trust that code, "
            "name it with --env."
        )
    return env


def _recorded_wrappers(wrappers: tuple[str, ...], path: Path) -> tuple[str, ...]:
    if UNNAMED in wrappers:
        raise InputError(
            f"{path} was trained with a wrapper that had no name. Give each wrapper with "
            "--wrapper, or --wrapper none."
        )
    if wrappers and not path.is_dir():
        raise InputError(
            f"{path} was trained with wrappers, which means importing code. If you trust that "
            f"code, add {command_line(*wrapper_flags(wrappers))}"
        )
    return wrappers
