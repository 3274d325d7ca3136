"""Measures the recipes of docs/recipes.md, with default settings, on several seeds.

python benchmarks/applied.py [trading] [maze] [self_play] [inventory] [job_shop] [--seeds ...]
"""

import argparse
import logging
import sys
import tempfile
import warnings
from pathlib import Path

import upslope
from upslope.report.learning import learning_of
from upslope.report.run_data import read_run_data

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

RULE_EPISODES = 200
CHECKS = 20


def verdict_on_prices(signal: float, seed: int) -> str:
    """Train on one part of a new price series, and return the verdict on the other part."""
    from trading import Market

    options = {"signal": signal, "series": seed}
    with tempfile.TemporaryDirectory() as folder:
        test_options = options | {"part": "test"}
        upslope.train(
            Market,
            upslope.PPO(),
            seed=seed,
            out=folder,
            env_options=options,
            eval_env_options=test_options,
        )
        learning = learning_of(read_run_data(Path(folder)))
    return f"{'better' if learning.is_better else 'not better'} ({learning.policy:.1f})"


def trading(seed: int) -> str:
    return f"noise: {verdict_on_prices(0, seed)}; signal: {verdict_on_prices(0.5, seed)}"


def maze(seed: int) -> str:
    import maze

    with_curriculum = maze.train(seed=seed)
    without = upslope.train(
        maze.Maze, upslope.PPO(), steps=with_curriculum.metrics[-1]["step"], seed=seed
    )
    solved = []
    for run in with_curriculum, without:
        solved.append(upslope.evaluate(run.policy, maze.Maze, episodes=1).mean == 1)
    return f"solved with the curriculum: {solved[0]}; without: {solved[1]}"


def self_play(seed: int) -> str:
    import self_play

    policy = self_play.train(seed=seed).policy
    games = upslope.evaluate(policy, self_play.AgainstPerfectPlay, episodes=2000)
    return f"lost {games.info['lost']:.1%} of 2,000 games"


def from_rule(env, rule, seed: int, network=None) -> str:
    """Start from a rule, and give the policy's lead over it: at first, at its lowest, and last.

    The first is that of a run whose one update is too small to change anything.
    """
    steps = 100_000
    rule_score = upslope.evaluate(rule, env, episodes=RULE_EPISODES).mean
    leads = []

    def score(policy) -> None:
        mean = upslope.evaluate(policy, env, episodes=RULE_EPISODES).mean
        leads.append((mean - rule_score) / abs(rule_score))

    def score_now_and_then(row, training) -> None:
        if row["step"] <= 4096 or row["step"] // 1024 % (steps // 1024 // CHECKS) == 0:
            score(training.policy)

    options = {"seed": seed, "init": rule, "network": network}
    score(upslope.train(env, upslope.PPO(lr=1e-12), steps=1, **options).policy)
    score(upslope.train(env, steps=steps, on_update=score_now_and_then, **options).policy)
    return f"after imitation {leads[0]:+.1%}, lowest {min(leads):+.1%}, last {leads[-1]:+.1%}"


def inventory(seed: int) -> str:
    from inventory import Shop, reorder

    return from_rule(Shop, reorder, seed)


def job_shop(seed: int) -> str:
    from job_shop import JobScorer, JobShop, most_work_remaining

    return from_rule(JobShop, most_work_remaining, seed, JobScorer)


JOBS = {job.__name__: job for job in (trading, maze, self_play, inventory, job_shop)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--seeds", nargs="+", type=int, default=range(200, 205))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable()
    for name in arguments.jobs:
        for seed in arguments.seeds:
            print(f"{name}, seed {seed}: {JOBS[name](seed)}", flush=True)


if __name__ == "__main__":
    main()
