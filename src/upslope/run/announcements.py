"""The lines that a run with a folder logs when it starts and when it ends."""

from upslope.config.algorithms import title_of
from upslope.envs.compiled.env import compiled_copies
from upslope.errors import log
from upslope.portable.wording import counted
from upslope.run.goal import has_reached_goal
from upslope.run.setup import Setup
from upslope.storage.folder import BEST, SETTINGS, RunFolder

_METRIC_TITLES = {"return": "recent return", "eval_return": "evaluation"}


def announce_start(setup: Setup, folder: RunFolder) -> None:
    """Log what is about to be trained or resumed, or why nothing is."""
    config = setup.config
    step = setup.state.step
    if has_reached_goal(setup):
        line = (
            f"{folder.name} has reached stop_at = {config.stop_at:g}. To go further, change or "
            f"remove that line in {folder.name / SETTINGS}."
        )
    elif step >= config.steps:
        line = f"{folder.name} has finished. To extend it, give a new total with --steps."
    elif step > 0:
        line = f"Resuming {folder.name} from step {step:,} of {config.steps:,}"
    else:
        line = (
            f"Training {title_of(config.algorithm)} on {setup.envs.label} with "
            f"{_describe_resources(setup)}, into {folder.name}"
        )
    log.info("%s", line)


def _describe_resources(setup: Setup) -> str:
    """Say what the run trains with, as in "the autograd learner on cuda, 2 ranks"."""
    config = setup.config
    text = f"the {config.backend} learner"
    if config.device != "cpu":
        text += f" on {config.device}"
    if config.backend == "fused" and compiled_copies(setup.envs):
        text += " and compiled rollouts"
    if config.ranks:
        text += f", {counted(config.ranks, 'rank')}"
    if config.algorithm.env_workers:
        text += f", {counted(int(config.algorithm.env_workers), 'env worker')}"
    return text


def announce_best(setup: Setup, folder: RunFolder) -> None:
    """Log the best policy's score and file. If there is none, tell a user who has set a goal."""
    goal = setup.config.goal
    best = setup.state.best
    if best is None:
        if setup.config.has_goal:
            log.info(
                "Too few episodes gave %s to judge by, so %s is the last policy.", goal.name, BEST
            )
        return
    title = _METRIC_TITLES.get(goal.key, goal.key)
    line = f"The best {title} was {goal.sign * best.score:,.4g}"
    if goal.stop_at is not None:
        verb = "reaches" if has_reached_goal(setup) else "falls short of"
        line += f", which {verb} stop_at = {goal.stop_at:g}"
    line += f". That policy, from step {best.step:,}, is {folder.name / BEST}."
    log.info("%s", line)
