"""`upslope eval`."""

import argparse
from dataclasses import asdict
from pathlib import Path

from upslope.cli.parsing import add_env_option, add_policy, add_wrapper, output_file
from upslope.cli.terminal import Outcome, say
from upslope.config.run import UNNAMED, EvalConfig, absolute_name, wrapper_flags
from upslope.errors import Error, InputError
from upslope.files import fixed, make_parent, replace_file
from upslope.storage.folder import holds_run, policy_file
from upslope.text import command_line, counted

SUMMARY = "Score a policy, taking its likeliest action at each step."

_TITLES = {"gif": "GIF", "report": "Report"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_policy(parser)
    parser.add_argument("--env", help="The env to play. [the one it was trained on, same options]")
    add_env_option(parser)
    add_wrapper(parser, "those that it was trained with")
    parser.add_argument("--episodes", default=50, metavar="N", help="Episodes to play. [50]")
    parser.add_argument("--seed", default=0, metavar="N", help="The first episode's seed. [0]")
    parser.add_argument(
        "--gif",
        metavar="FILE",
        type=output_file(".gif"),
        help="Film the first episodes. A GIF in a run folder is shown in its report.",
    )


def run(arguments: argparse.Namespace) -> Outcome:
    eval_config = EvalConfig(episodes=arguments.episodes, seed=arguments.seed)
    path = Path(arguments.path).expanduser()
    file = policy_file(path)

    from upslope.api import evaluate, load
    from upslope.policy.policy import agent_of
    from upslope.report.gif import film

    policy = load(file, network=arguments.network)
    trained = agent_of(policy).origin
    env = arguments.env or _recorded_env(trained.env, path)
    options = trained.env_options if absolute_name(env) == trained.env else {}
    options = options | dict(arguments.env_option)
    wrappers = arguments.wrappers
    if wrappers is None:
        wrappers = _recorded_wrappers(trained.wrappers, path)
    result = evaluate(
        policy,
        env,
        episodes=eval_config.episodes,
        seed=eval_config.seed,
        env_options=options,
        wrappers=wrappers,
    )
    files, status = {}, 0
    if arguments.gif:
        try:
            gif = film(agent_of(policy), env, options, wrappers, eval_config)
            files = _write_gif(arguments.gif, gif)
        except Error as error:  # The score stands.
            say(f"error: {error}")
            status = error.status
    score = f"{result.mean:.2f} ± {result.std:.2f}"
    played = " in ".join([env, *(name.rpartition(":")[2] for name in wrappers)])
    lines = [
        f"Mean return over {counted(eval_config.episodes, 'episode')} of {played}: {score}",
        *(f"{_TITLES[kind]}: {file}" for kind, file in files.items()),
    ]
    return Outcome(asdict(result) | files, "\n".join(lines), status)


def _write_gif(name: Path, content: bytes) -> dict[str, str]:
    """Returns what was written: in a run folder, the report too."""
    from upslope.report.pages import write_report

    replace_file(gif := make_parent(fixed(name)), content)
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
