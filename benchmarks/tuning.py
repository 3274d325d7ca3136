"""`upslope tune` on envs where the defaults are weak, and on the defaults themselves."""

import argparse
import json
import statistics
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import gymnasium
import machine

import upslope
from upslope.config.run import RunConfig
from upslope.stats import paired_difference
from upslope.tuning.folder import open_study
from upslope.tuning.scheduler import Scheduler
from upslope.tuning.search import read_search, settings_of
from upslope.tuning.trial import TrialTraining
from upslope.tuning.tuner import Tuner

WEAK = {"MountainCarContinuous-v0": (100_000, 60), "InvertedDoublePendulum-v5": (200_000, 40)}
"""The steps of a trial, and the trials."""


def weak(out: Path, envs: list[str]) -> None:
    print("| Env | Steps | Trials | Pruned | Minutes | Winner | Defaults | 95% interval | Better |")
    print("|---|--:|--:|--:|--:|---|---|---|---|")
    for env in envs:
        steps, trials = WEAK[env]
        words = ["tune", "ppo", env, f"--steps={steps}", f"--trials={trials}", f"--out={out / env}"]
        started = time.perf_counter()
        result = json.loads(
            subprocess.check_output([sys.executable, "-m", "upslope", *words, "--json"])
        )
        minutes, fresh = (time.perf_counter() - started) / 60, result["confirmation"]
        pruned = sum(trial["state"] == "pruned" for trial in result["trials"])
        cells = [env, f"{steps:,}", trials, pruned, f"{minutes:.1f}"]
        for key in "best", "defaults", "interval":
            cells.append(", ".join(f"{value:,.0f}" for value in fresh[key]) if fresh else "")
        print("|", " | ".join(map(str, [*cells, result["better"]])), "|", flush=True)
        print(result["best"]["settings"], result["importance"], file=sys.stderr)


class Task(NamedTuple):
    env: str
    steps: int
    poor: float
    good: float
    """Scores that count as 0 and as 1."""


# With fewer steps than in scores.py, or a trial would take nine minutes. A trial may be pruned
# after each env, so those with the most to gain come first.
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
SEARCH = (
    "lr=5e-4:2e-3 gamma=0.985:0.997 entropy=0.003:0.06 gae_lambda=0.75:0.95 horizon=48:128 "
    "epochs=4:12 minibatches=2:8"
)
"""`gae_lambda` is that for a Box. With discrete actions it stays `auto`."""


def on_all_tasks(job, report) -> float:
    """The mean of the scaled scores. No env can make up for more than a tenth of another."""
    scores = []
    for stage, task in enumerate(TASKS, 1):
        algorithm = upslope.PPO(env_workers=0, **job.settings)
        if isinstance(gymnasium.make(task.env).action_space, gymnasium.spaces.Discrete):
            algorithm = algorithm.replace(gae_lambda="auto")
        run = upslope.train(task.env, algorithm, steps=task.steps, seed=job.seed)
        mean = upslope.evaluate(run.policy, task.env, episodes=32, seed=32 * job.episode_set).mean
        scores.append(min(max((mean - task.poor) / (task.good - task.poor), 0), 1.1))
        print(f"seed {job.seed}, {job.settings}, {task.env}: {mean:.1f}", file=sys.stderr)
        if job.may_prune and stage < len(TASKS):
            report(stage, sum(scores))
    return statistics.fmean(scores)


def defaults(out: Path, trials: int, confirm: int) -> None:
    search = read_search([SEARCH], upslope.PPO())
    for_box = (
        TrialTraining(RunConfig(algorithm=upslope.PPO(), env="Pendulum-v1")).check()[0].algorithm
    )
    usual = settings_of(for_box, [each.name for each in search])
    experiment = {"tasks": str(TASKS), "search": SEARCH, "defaults": str(usual)}
    with (
        open_study(out / "defaults", None, experiment, search, usual, seed=0) as study,
        closing(Scheduler(on_all_tasks, 2)) as scheduler,
    ):
        conclusion = Tuner(study, scheduler, lambda *_: None).tune(trials, confirm)
        for trial in sorted(study.trials(), key=lambda trial: trial.rank, reverse=True):
            print(trial.number, trial.state, trial.result.score, trial.settings)
        print("Importance:", study.importance())
    print("The final:", conclusion.finalists, "The winner:", conclusion.winner.settings)
    if fresh := conclusion.confirmation:
        print(fresh, paired_difference(fresh.winner, fresh.defaults))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which", choices=["weak", "defaults"])
    parser.add_argument("--out", type=Path, default=Path("runs/tuning"), help="It can be resumed.")
    parser.add_argument("--envs", nargs="+", choices=WEAK, default=list(WEAK))
    parser.add_argument("--trials", type=int, default=12, help="For the defaults.")
    parser.add_argument("--confirm", type=int, default=2, help="For the defaults.")
    arguments = parser.parse_args()
    print(machine.describe("optuna"), end="\n\n")
    if arguments.which == "weak":
        weak(arguments.out, arguments.envs)
    else:
        defaults(arguments.out, arguments.trials, arguments.confirm)


if __name__ == "__main__":
    main()
