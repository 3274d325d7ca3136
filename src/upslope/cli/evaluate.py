"""`upslope eval`: scores a policy, and may compare it with a baseline or film it."""

import argparse
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from upslope.cli.parsing import add_env_option, add_policy, add_wrapper, output_file
from upslope.cli.scores import describe_comparison, describe_evaluation
from upslope.cli.terminal import Outcome, say
from upslope.config.file import ENV_SOURCE
from upslope.config.run import (
    UNNAMED,
    EvalConfig,
    absolute_name,
    absolute_wrappers,
    read_wrappers,
    unnamed_options,
    wrapper_flags,
)
from upslope.credentials import redacted
from upslope.errors import Error, InputError
from upslope.files import absolute, make_parent, replace_file, shown
from upslope.storage.folder import (
    BEST,
    POLICY,
    holds_run,
    policy_file,
    read_run_config,
    require_trusted_run,
)
from upslope.text import command_line

if TYPE_CHECKING:
    from upslope.envs.info import Episode
    from upslope.policy.model import Agent, Origin
    from upslope.report.run_data import RunData
    from upslope.stats import Difference

SUMMARY = "Score a policy, alone or against a baseline."

_FILE_TITLES = {"gif": "GIF", "report": "Report"}
"""What the text calls each file that may be written, by its key in the JSON."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_policy(parser)
    parser.add_argument("--env", help="The env to play. [the run's evaluation env, or its own]")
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


@dataclass(frozen=True)
class _NamedEnv:
    """The env to play, by its name, with its options and its wrappers' names."""

    name: str
    options: dict[str, Any]
    wrappers: tuple[str, ...]

    def __str__(self) -> str:
        """Name the env and its wrappers, as in "Pong-v5 in Blur"."""
        label = self.name
        for wrapper in self.wrappers:
            _location, _, member = wrapper.rpartition(":")
            label += f" in {member}"
        return label


@dataclass(frozen=True)
class _Task:
    """What the arguments ask for: which policy plays which env, and how."""

    file: Path
    """The policy's file."""
    agent: "Agent"
    env: _NamedEnv
    config: EvalConfig
    is_stochastic: bool


@dataclass(frozen=True)
class _Comparison:
    """How the policy did against a baseline."""

    baseline_name: str
    baseline_episodes: "list[Episode]"
    differences: "dict[str, Difference]"
    """The policy's lead in each metric."""

    def as_json(self) -> dict[str, Any]:
        """Return the keys that a baseline adds to the command's JSON."""
        from upslope.evaluation.episodes import evaluation_of

        baseline = {"name": self.baseline_name, **asdict(evaluation_of(self.baseline_episodes))}
        differences = {}
        for metric, difference in self.differences.items():
            differences[metric] = difference.model_dump()
        return {"baseline": baseline, "differences": differences}


def run(arguments: argparse.Namespace) -> Outcome:
    """Play the episodes, describe the scores, and write any GIF and any report that shows them."""
    task = _read_task(arguments)

    from upslope.evaluation.episodes import evaluation_of

    run_data = _read_comparable_run(task)
    # Making the env may import more modules, which could change the fingerprint of its code. So
    # the code is compared before any episode is played, just as training records it first.
    is_env_edited = run_data is not None and _has_env_code_changed(run_data, task.env)
    episodes, comparison = _play(task, arguments.baseline)

    evaluation = evaluation_of(episodes)
    result = asdict(evaluation)
    lines = describe_evaluation(evaluation, episodes, str(task.env), task.is_stochastic)
    if run_data is not None and run_data.config.has_eval_env:
        lines.append("That is the run's evaluation env, and not the one that it was trained on.")
    if is_env_edited:
        lines.append("The env's code has changed since the run, so this score is not comparable.")
        run_data = None  # From here on, nothing is compared with the run or added to its report.
    if run_data is not None and (gap := _explain_lower_score(run_data, task, evaluation.mean)):
        lines.append(gap)

    if comparison is not None:
        lines += describe_comparison(
            comparison.baseline_name, comparison.differences, task.config.episodes
        )
        result |= comparison.as_json()
        if run_data is None and holds_run(task.file.parent):
            lines.append(
                "The baseline is not drawn in the report, since the env is not the run's, or the "
                "policy is neither its final nor its best one."
            )

    files: dict[str, str] = {}
    status = 0
    try:
        if comparison is not None and run_data is not None:
            files["report"] = _draw_baseline(run_data, task, comparison)
        if arguments.gif:
            files |= _write_gif(arguments.gif, task)
    except Error as error:  # The score stands, and is still printed.
        say(f"error: {error}")
        status = error.status
    for key, file in files.items():
        lines.append(f"{_FILE_TITLES[key]}: {file}")
    return Outcome(result | files, "\n".join(lines), status)


def _read_task(arguments: argparse.Namespace) -> _Task:
    """Check the arguments, load the policy, and settle which env it plays."""
    config = EvalConfig(episodes=arguments.episodes, seed=arguments.seed)
    path = Path(arguments.path).expanduser()
    file = policy_file(path)
    absolute_file = absolute(file)

    from upslope.api import load
    from upslope.policy.policy import agent_of

    agent = agent_of(load(file, network=arguments.network))
    env = _choose_env(arguments, path, _usual_env(file, agent.origin))
    return _Task(absolute_file, agent, env, config, arguments.stochastic)


def _usual_env(file: Path, trained_on: "Origin") -> "Origin":
    """Return the record of the env that a policy is scored on, unless the user names another.

    That is its run's evaluation env if there is one, and otherwise the env that it was trained on.
    """
    try:
        config = read_run_config(file.parent)
    except InputError:  # A policy file needs no run around it.
        return trained_on
    if file.name not in (POLICY, BEST) or not config.has_eval_env:
        return trained_on
    name = config.eval_env or config.env
    options = config.env_options if config.eval_env_options is None else config.eval_env_options
    if name == UNNAMED or unnamed_options(options):
        name = None
    return replace(trained_on, env=name, env_options=options)


def _choose_env(arguments: argparse.Namespace, path: Path, usual: "Origin") -> _NamedEnv:
    """Decide which env to play, with which options and wrappers.

    What the arguments leave out is taken from `usual`, whose options apply only if the env is the
    same. Raises `InputError` if a recorded name would import code that the user has neither named
    nor trusted.
    """
    name = arguments.env
    recorded_name = None
    if not name:
        recorded_name = _recorded_env(usual.env, path)
        name = recorded_name

    options = dict(arguments.env_option)
    if absolute_name(name) == usual.env:
        options = usual.env_options | options

    recorded_wrappers: tuple[str, ...] = ()
    if arguments.wrappers is None:
        recorded_wrappers = _recorded_wrappers(usual.wrappers, path)
    wrappers = arguments.wrappers or recorded_wrappers

    require_trusted_run(path, recorded_name, recorded_wrappers)
    return _NamedEnv(name, options, tuple(wrappers))


def _recorded_env(env: str | None, path: Path) -> str:
    """Return `env`, the name of the env that the policy at `path` was trained on.

    Raises `InputError` if the user has to name the env with `--env` instead.
    """
    if env is None:
        raise InputError(f"{path} does not record a named env. Give one with --env.")
    # A policy file may come from a stranger, so it never decides by itself what code is imported.
    # For a run folder, the caller checks that the user trusts it.
    imports_code = ":" in env  # As in `file.py:MyEnv` or `module:MyEnv`.
    if imports_code and not path.is_dir():
        raise InputError(
            f"{path} was trained on {env}, which means importing code. If you trust that code, "
            "name it with --env."
        )
    return env


def _recorded_wrappers(wrappers: tuple[str, ...], path: Path) -> tuple[str, ...]:
    """Return `wrappers`, the names of those that the policy at `path` was trained with.

    Raises `InputError` if the user has to name them with `--wrapper` instead.
    """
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


def _read_comparable_run(task: _Task) -> "RunData | None":
    """Read the run that the policy's file belongs to, so that its scores can be compared.

    Returns None if the file is not the final or the best policy of a run, or if this evaluation
    differs from the run's own in its env, options or wrappers.
    """
    from upslope.report.run_data import read_run_data

    usual = _usual_env(task.file, task.agent.origin)
    is_same_env = (
        absolute_name(task.env.name) == usual.env
        and redacted(task.env.options) == redacted(usual.env_options)
        and absolute_wrappers(task.env.wrappers) == usual.wrappers
    )
    if not is_same_env or task.file.name not in (POLICY, BEST):
        return None
    try:
        return read_run_data(task.file.parent)
    except InputError:
        return None


def _has_env_code_changed(run_data: "RunData", env: _NamedEnv) -> bool:
    """Return whether the env's code has changed since the run, if the run has recorded it."""
    from upslope.envs.recipe import Recipe
    from upslope.envs.state.fingerprint import is_same_code

    recorded = run_data.versions.get(ENV_SOURCE)
    # With an evaluation env, the record covers the training env too, which is not imported here.
    if recorded is None or run_data.config.eval_env is not None:
        return False
    current = Recipe(env.name, env.options, absolute_wrappers(env.wrappers)).env_fingerprint()
    return not is_same_code(recorded, current or "none")


def _play(task: _Task, baseline: str | None) -> "tuple[list[Episode], _Comparison | None]":
    """Return the policy's episodes, and if `--baseline` names one, the comparison with that."""
    from upslope.api import play_episodes
    from upslope.envs.recipe import Recipe
    from upslope.evaluation.episodes import differences
    from upslope.evaluation.players import RANDOM, AgentPlayer, find_baseline

    origin = task.agent.origin
    recipe = Recipe(task.env.name, task.env.options, read_wrappers(task.env.wrappers))
    baseline_episodes = []
    if baseline is not None:  # It goes first, so that a mistake in it shows at once.
        baseline_episodes = play_episodes(find_baseline(baseline), origin, recipe, task.config)
    player = AgentPlayer(task.agent, deterministic=not task.is_stochastic)
    episodes = play_episodes(player, origin, recipe, task.config)
    if baseline is None:
        return episodes, None

    # The baseline is either `FILE.py:NAME`, which is shown as `NAME`, or the word `random`.
    _, colon, member = baseline.strip().rpartition(":")
    name = member if colon else RANDOM
    return episodes, _Comparison(name, baseline_episodes, differences(episodes, baseline_episodes))


def _explain_lower_score(run_data: "RunData", task: _Task, mean_return: float) -> str | None:
    """Return a remark if the final policy's likeliest actions score well below the sampled actions
    of its training. A higher score is what one expects, and needs no comment."""
    from upslope.report.learning import sampling_gap

    if task.is_stochastic or task.file.name != POLICY or run_data.config.has_eval_env:
        return None
    training_return = run_data.metrics.last("return") or 0
    if mean_return < training_return:
        return sampling_gap(run_data, mean_return, task.config.episodes)
    return None


def _draw_baseline(run_data: "RunData", task: _Task, comparison: _Comparison) -> str:
    """Save the comparison in the run's folder, write its report again, and return that path."""
    from upslope.report.baselines import Baseline, add_baseline
    from upslope.report.pages import write_report

    baseline = Baseline(
        policy=task.file.name,
        step=int(run_data.metrics.last("step") or 0),
        stochastic=task.is_stochastic,
        differences=comparison.differences,
    )
    add_baseline(run_data.path, comparison.baseline_name, baseline)
    return str(shown(write_report(run_data.path)))


def _write_gif(path: Path, task: _Task) -> dict[str, str]:
    """Film the first episodes into a GIF. In a run's folder, write the report again to show it.

    Returns the paths that were written, under the keys `gif` and `report`.
    """
    from upslope.report.gif import record_gif
    from upslope.report.pages import write_report

    env = task.env
    deterministic = not task.is_stochastic
    content = record_gif(
        task.agent, env.name, env.options, env.wrappers, task.config, deterministic
    )
    absolute_path = make_parent(absolute(path))
    replace_file(absolute_path, content)
    files = {"gif": str(path)}
    if holds_run(absolute_path.parent):
        report = write_report(absolute_path.parent)
        files["report"] = str(path.with_name(report.name))
    return files
