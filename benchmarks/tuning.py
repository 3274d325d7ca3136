"""Run `upslope tune` on envs where the defaults are weak, or search for better defaults."""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import gymnasium
import machine
from tables import comma_separated, print_row

import upslope
from upslope.config.run import RunConfig
from upslope.stats import paired_difference
from upslope.tuning.folder import open_study
from upslope.tuning.pool import worker_pool
from upslope.tuning.search import read_search, settings_of
from upslope.tuning.trial import Training
from upslope.tuning.tuner import Tuner


class Budget(NamedTuple):
    """How many trials a study has, and how many steps each of them."""

    steps: int
    trials: int


class Task(NamedTuple):
    """An env on which defaults are judged. A `poor` return scores 0, and a `good` one scores 1."""

    env: str
    steps: int
    poor: float
    good: float


WEAK_ENVS = {
    "MountainCarContinuous-v0": Budget(steps=100_000, trials=60),
    "InvertedDoublePendulum-v5": Budget(steps=200_000, trials=40),
}

# These have fewer steps than in scores.py, or a trial would take nine minutes. A trial may be
# pruned after each env, so those with the most to gain come first.
TASKS = [
    Task("InvertedDoublePendulum-v5", 300_000, 4000, 9350),
    Task("LunarLander-v3", 500_000, 0, 270),
    Task("CartPole-v1", 100_000, 250, 500),
    Task("Pendulum-v1", 300_000, -400, -150),
    Task("Taxi-v4", 300_000, -20, 8),
    Task("Acrobot-v1", 200_000, -130, -80),
    Task("HalfCheetah-v5", 200_000, 0, 3000),
    Task("Hopper-v5", 100_000, 0, 2000),
]
HIGHEST_SCORE = 1.1  # No env can make up for more than a tenth of another.
EPISODES = 32
# `gae_lambda` is searched only for continuous actions. With discrete ones it stays `auto`.
SEARCH = (
    "lr=5e-4:2e-3 gamma=0.985:0.997 entropy=0.003:0.06 gae_lambda=0.75:0.95 horizon=48:128 "
    "epochs=4:12 minibatches=2:8"
)


def tune_weak_env(env, out):
    """Run the command on one env, and print its row. The winner's settings go to stderr."""
    budget = WEAK_ENVS[env]
    command = [sys.executable, "-m", "upslope", "tune", "ppo", env]
    command += [f"--steps={budget.steps}", f"--trials={budget.trials}", f"--out={out}", "--json"]
    started = time.perf_counter()
    result = json.loads(subprocess.check_output(command))
    minutes = (time.perf_counter() - started) / 60

    pruned = sum(trial["state"] == "pruned" for trial in result["trials"])
    cells = [env, f"{budget.steps:,}", budget.trials, pruned, f"{minutes:.1f}"]
    confirmation = result["confirmation"]
    for key in ["best", "defaults", "interval"]:
        if confirmation:
            cells.append(comma_separated(confirmation[key], ",.0f"))
        else:
            cells.append("")
    print_row(*cells, result["better"])
    print(result["best"]["settings"], result["importance"], file=sys.stderr)


def tune_weak_envs(envs, out):
    print("| Env | Steps | Trials | Pruned | Minutes | Winner | Defaults | 95% interval | Better |")
    print("|---|--:|--:|--:|--:|---|---|---|---|")
    for env in envs:
        tune_weak_env(env, out / env)


def score_on_task(job, task):
    """Train with the job's settings and seed, and return the score on the task's scale."""
    algorithm = upslope.PPO(env_workers=0, **job.settings)
    if isinstance(gymnasium.make(task.env).action_space, gymnasium.spaces.Discrete):
        algorithm = algorithm.replace(gae_lambda="auto")
    run = upslope.train(task.env, algorithm, steps=task.steps, seed=job.seed)
    first_seed = EPISODES * job.episode_set
    mean = upslope.evaluate(run.policy, task.env, episodes=EPISODES, seed=first_seed).mean
    print(f"seed {job.seed}, {job.settings}, {task.env}: {mean:.1f}", file=sys.stderr)
    score = (mean - task.poor) / (task.good - task.poor)
    return min(max(score, 0), HIGHEST_SCORE)


def score_on_all_tasks(job, report):
    """Return a job's mean score. `report` gets the sum so far, and may prune the trial."""
    scores = []
    for stage, task in enumerate(TASKS, 1):
        scores.append(score_on_task(job, task))
        if job.may_prune and stage < len(TASKS):
            report(stage, sum(scores))
    return statistics.fmean(scores)


def tune_defaults(out, trials, confirm):
    """Search for settings that beat the defaults over all the tasks, and print what was found."""
    search = read_search([SEARCH], upslope.PPO())
    # Checking a run on Pendulum turns each `auto` into its value for continuous actions.
    checked_config = Training(RunConfig(algorithm=upslope.PPO(), env="Pendulum-v1")).check()[0]
    defaults = settings_of(checked_config.algorithm, [setting.name for setting in search])
    experiment = {"tasks": str(TASKS), "search": SEARCH, "defaults": str(defaults)}
    with (
        open_study(out / "defaults", None, experiment, search, defaults, seed=0) as study,
        worker_pool(score_on_all_tasks, 2) as pool,
    ):
        conclusion = Tuner(study, pool, lambda *_: None).tune(trials, confirm)
        for trial in sorted(study.trials(), key=lambda trial: trial.rank, reverse=True):
            print(trial.number, trial.state, trial.result.score, trial.settings)
        print("Importance:", study.importance())
    print("The final:", conclusion.finalists, "The winner:", conclusion.winner.settings)
    confirmation = conclusion.confirmation
    if confirmation:
        print(confirmation, paired_difference(confirmation.winner, confirmation.defaults))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which", choices=["weak", "defaults"])
    parser.add_argument("--out", type=Path, default=Path("runs/tuning"), help="It can be resumed.")
    parser.add_argument("--envs", nargs="+", choices=WEAK_ENVS, default=list(WEAK_ENVS))
    parser.add_argument("--trials", type=int, default=12, help="For the defaults.")
    parser.add_argument("--confirm", type=int, default=2, help="For the defaults.")
    arguments = parser.parse_args()
    print(machine.describe("optuna"), end="\n\n")
    if arguments.which == "weak":
        tune_weak_envs(arguments.envs, arguments.out)
    else:
        tune_defaults(arguments.out, arguments.trials, arguments.confirm)


if __name__ == "__main__":
    main()
