"""`--seeds`: one run for each seed, trained side by side and then compared.

The runs are in folders named `seed-N`, inside one *parent* folder. Each begins as a *request*: a
folder with settings and nothing else. They are then trained by resuming each of those folders. So
`upslope resume PARENT` shares this code, and also trains the seeds that never began.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from upslope.cli.guards import explaining_lack_of_memory, hosting_user_code
from upslope.cli.report import compare_runs
from upslope.cli.resuming import ResumeFlags, resume_with_progress
from upslope.cli.terminal import Outcome, say
from upslope.config.run import RunConfig, recordable
from upslope.config.validation import has_thousands_comma
from upslope.credentials import secret_options
from upslope.errors import InputError, RunError, ending, log
from upslope.files import FollowedFolder
from upslope.parallel.child import Died
from upslope.parallel.jobs import Ask, Ending, Raised
from upslope.parallel.pool import Pool
from upslope.parallel.processes import cores
from upslope.parallel.ranks import ALONE
from upslope.portable.wording import counted
from upslope.storage.folder import REPORT, holds_run, read_run_config, requested, require_own_page
from upslope.text import command_line


def train_seeds(parent: Path, config: RunConfig, seed_words: Sequence[str]) -> Outcome:
    """Train the config once for each seed in the words after `--seeds`, and compare the runs."""
    require_own_page(parent / REPORT)
    config = recordable(config, config.env, config.network, config.init, config.eval_env)
    seed_configs = _configs_for_seeds(config, seed_words)
    if holds_run(parent):
        raise InputError(f"{parent} already holds a run. Name another folder.")

    with ExitStack() as requests:
        names = []
        for seed_config in seed_configs:
            name = f"seed-{seed_config.seed}"
            requests.enter_context(requested(parent / name, seed_config))
            names.append(name)
        return _train_and_compare(parent, names, _code_and_secrets(config))


def resume_seeds(parent: Path, names: Sequence[str], overrides: ResumeFlags) -> Outcome:
    """Train the runs in the parent's named folders to their ends, and compare them."""
    require_own_page(parent / REPORT)
    return _train_and_compare(parent, names, overrides)


def seed_folder_names(path: Path) -> list[str]:
    """Name the runs that `--seeds` has put in the folder. A folder that is a run has none."""
    if holds_run(path):
        return []
    return sorted(folder.name for folder in path.glob("seed-*") if holds_run(folder))


def _configs_for_seeds(config: RunConfig, words: Sequence[str]) -> list[RunConfig]:
    """Return a copy of the config for each seed in words such as `1 2 3` or `1,2,3`."""
    for word in words:
        if has_thousands_comma(word):
            raise InputError(f"In --seeds {word}, a comma parts two seeds. Write each without one.")
    typed_seeds = " ".join(words).replace(",", " ").split()
    config_by_seed = {}
    for typed_seed in typed_seeds:
        seed_config = config.replace(seed=typed_seed)
        config_by_seed[seed_config.seed] = seed_config
    if not typed_seeds or len(config_by_seed) < len(typed_seeds):
        raise InputError("Give each seed once, as in --seeds 1 2 3. Equal seeds make equal runs.")
    return list(config_by_seed.values())


def _code_and_secrets(config: RunConfig) -> ResumeFlags:
    """Return the settings that have to be passed to each seed's run directly.

    The run reads all other settings from its folder. But secret env options are never written to a
    folder, and code that only a folder names is not imported unless the user trusts that folder.
    """
    return ResumeFlags(
        env=config.env,
        network=config.network,
        wrappers=config.wrappers or None,
        eval_env=config.eval_env,
        env_options=_secrets_among(config.env_options),
        eval_env_options=_secrets_among(config.eval_env_options or {}),
    )


def _secrets_among(options: dict[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in secret_options(options)}


def _train_and_compare(parent: Path, names: Sequence[str], overrides: ResumeFlags) -> Outcome:
    """Train the runs, and write the parent's page. If any failed, raise `RunError` after that."""
    with closing(FollowedFolder(parent)) as followed:
        failures = _train_side_by_side(followed, names, overrides)
        parent = followed.name  # The user may have renamed it meanwhile.
    comparison = compare_runs([parent], parent / REPORT)
    if failures:
        raise RunError("\n".join([*failures, f"The rest have finished. Report: {parent / REPORT}"]))
    verdict = _count_verdicts(parent, names)
    result = {"path": str(parent), **comparison.result}
    return Outcome(result, f"{comparison.text!s}\n{verdict}", comparison.status)


def _train_side_by_side(
    parent: FollowedFolder, names: Sequence[str], overrides: ResumeFlags
) -> list[str]:
    """Resume the run in each of the parent's named folders, each in a process of its own.

    Returns a line for each run that failed. The others go on, unless a run refuses its input:
    that stops them all, and raises `InputError`. A run that is stopped saves itself first.
    """
    runs_at_a_time = _count_runs_at_a_time(parent.name, names)
    say(f"Training {counted(len(names), 'run')} in {parent.name}, {runs_at_a_time} at a time")
    waiting = list(names)
    failures = []
    with closing(Pool[Path](runs_at_a_time, on_output=_say_with_folder)) as pool:
        try:
            while waiting or pool.keys:  # The keys are the folders of the running jobs.
                while waiting and pool.has_room:
                    folder = parent.name / waiting.pop(0)
                    pool.start(folder, partial(_resume_as_a_job, folder, overrides))
                for folder, job_ending in pool.poll():
                    if reason := _why_it_failed(job_ending):
                        failures.append(f"{folder}: {reason}")
        except (KeyboardInterrupt, SystemExit):
            command = command_line("upslope", "resume", parent.name)
            log.warning("Saving each run. To go on: %s", command)
            raise
    return failures


def _count_runs_at_a_time(parent: Path, names: Sequence[str]) -> int:
    """Return how many of these runs fit on the cores. An A3C run takes one for each worker."""
    cores_per_run = 1
    for name in names:
        algorithm = read_run_config(parent / name).algorithm
        cores_per_run = max(cores_per_run, getattr(algorithm, "workers", 1))
    return max(1, min(len(names), cores() // cores_per_run))


def _resume_as_a_job(folder: Path, overrides: ResumeFlags, _ask: Ask) -> None:
    """Resume one seed's run, in the pool's process for it, just as `upslope resume` would."""
    with explaining_lack_of_memory(), hosting_user_code():
        resume_with_progress(folder, overrides, ALONE)


def _say_with_folder(folder: Path, line: str) -> None:
    say(f"{folder.name}: {line}")


def _why_it_failed(job_ending: Ending) -> str | None:
    """Return the reason that a run failed, or None if it finished.

    If the run refused its input, raise `InputError` instead, which stops the other runs too.
    """
    if isinstance(job_ending, Died):
        return f"It {ending(job_ending.status)}."
    if not isinstance(job_ending, Raised):
        return None
    if job_ending.is_refusal:
        raise InputError(job_ending.message)
    return job_ending.message


def _count_verdicts(parent: Path, names: Sequence[str]) -> str:
    """Say how many of the runs got each verdict on their learning.

    For example: "Better than random play, and levelled off: 2 of 3." If no run did better than its
    baseline, the env may be the reason, so `upslope check` is suggested too.
    """
    from upslope.report.learning import NO_VERDICT, check_command, learning_of
    from upslope.report.run_data import read_run_data

    runs = [read_run_data(parent / name) for name in names]
    counts: Counter[str] = Counter()
    all_need_a_check = True
    for run in runs:
        learning = learning_of(run)
        if learning is None:
            continue
        verdict = learning.headline
        if learning.trend:
            verdict += f", and {learning.trend}"
        counts[verdict] += 1
        if not learning.needs_check:
            all_need_a_check = False
    if not counts:
        return NO_VERDICT

    sentences = []
    for verdict, count in counts.items():
        sentences.append(f"{verdict}: {count} of {len(runs)}.")
    if all_need_a_check:
        sentences.append(f"To find out why: {check_command(runs[0].config)}")
    return " ".join(sentences)
