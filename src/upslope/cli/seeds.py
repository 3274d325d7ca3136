"""`--seeds`: a folder of runs, trained side by side and then compared."""

from contextlib import ExitStack, closing
from pathlib import Path

from upslope.cli.outcome import Outcome
from upslope.cli.report import compare
from upslope.cli.terminal import say
from upslope.errors import InputError, RunError
from upslope.paths import FollowedFolder
from upslope.runs.folder import REPORT, holds_run, requested
from upslope.runs.team import Team
from upslope.settings.job import Job
from upslope.settings.validated import has_thousands_comma
from upslope.wording import counted


def train_seeds(parent: Path, job: Job, words: list[str]) -> Outcome:
    """Every seed's request is noted first, so that `resume` also finds those that never began."""
    for word in filter(has_thousands_comma, words):
        raise InputError(f"In --seeds {word}, a comma parts two seeds. Write each without one.")
    seeds = " ".join(words).replace(",", " ").split()
    jobs = {each.seed: each for each in (job.replace(seed=seed) for seed in seeds)}
    if len(jobs) < len(seeds) or not seeds:
        raise InputError("Give each seed once, as in --seeds 1 2 3. Equal seeds make equal runs.")
    if holds_run(parent):
        raise InputError(f"{parent} already holds a run. Name another folder.")
    folders = {parent / f"seed-{seed}": each for seed, each in jobs.items()}
    with ExitStack() as stack:
        for folder, each in folders.items():
            stack.enter_context(requested(folder, each))
        return train_together(parent, list(folders), [])


def train_together(parent: Path, folders: list[Path], flags: list[str]) -> Outcome:
    """`flags` are for `upslope resume`."""
    with closing(FollowedFolder(parent)) as followed:
        team = Team(followed, [folder.name for folder in folders], flags, say)
        say(f"Training {counted(len(folders), 'run')} in {parent}, {team.width} at a time")
        failures = team.train()
        parent = followed.name
    outcome = compare([parent], parent / REPORT)
    if failures:
        raise RunError("\n".join([*failures, f"The rest have finished. Report: {parent / REPORT}"]))
    return outcome._replace(result={"path": str(parent), **outcome.result})
