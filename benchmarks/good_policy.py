"""Measure how good a policy is after a number of steps, and how soon it is good.

The suite `time` gives one run at a time the whole machine. The others score the final policy, with
one run on each core. Each result is appended to a file under `--out`, and is not measured again.
Every run has a fresh process.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import machine
from contestants import CONTESTANTS
from tables import median_and_range, print_header, print_row

EPISODES = 20
"""A final score is the mean of this many episodes of the likeliest actions."""

PROBE_EPISODES = 10
FIRST_PROBE = 4000
PROBE_GROWTH = 1.25
"""A timed run is scored at `FIRST_PROBE` steps, and whenever they have grown by this factor."""

STEPS_FACTOR = 5
"""A timed run of Upslope's is planned for this many times its task's steps."""
PEER_STEPS = 1_000_000


class Task(NamedTuple):
    env: str
    steps: int
    goal: float | None = None


GOALS = [
    Task("Pendulum-v1", 50_000, -200),
    Task("InvertedDoublePendulum-v5", 50_000, 9100),
    Task("MountainCar-v0", 100_000, -110),
    Task("MountainCarContinuous-v0", 100_000, 90),
    Task("LunarLander-v3", 200_000, 200),
    Task("HalfCheetah-v5", 100_000, 3500),
    Task("Hopper-v5", 200_000, 2500),
]
LATE_COLLAPSE = Task("InvertedDoublePendulum-v5", 500_000, 9100)
LONG_ENVS = ["HalfCheetah-v5", "Hopper-v5", "Walker2d-v5", "Ant-v5", "LunarLander-v3"]
UNSEEN_ENVS = ["BipedalWalker-v3", "Pusher-v5", "Swimmer-v5"]
EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
PRECISE_ENVS = [
    "upslope/Rotation-v0",
    f"{EXAMPLES}/thermostat.py:Thermostat",
    f"{EXAMPLES}/inventory.py:Shop",
    "Reacher-v5",
]


class Suite(NamedTuple):
    tasks: list[Task]
    contestants: list[str]
    seeds: int


SUITES = {
    "scores": Suite([*GOALS, LATE_COLLAPSE], ["default"], 10),
    "million": Suite([Task(env, 1_000_000) for env in LONG_ENVS], ["default", "PPO, no floor"], 3),
    "unseen": Suite([Task(env, 200_000) for env in UNSEEN_ENVS], ["default", "PPO, no floor"], 3),
    "ablation": Suite(
        [GOALS[0], GOALS[1], GOALS[5]],
        ["default", "Adam", "no reuse", "no decay"],
        5,
    ),
    "collapse": Suite([LATE_COLLAPSE], ["PPO"], 5),
    "precision": Suite([Task(env, 300_000) for env in PRECISE_ENVS], ["PPO", "PPO, no floor"], 3),
    "time": Suite(GOALS, ["default", "PPO, no floor", "SB3 PPO"], 3),
}


class Job(NamedTuple):
    is_timed: bool
    contestant: str
    env: str
    steps: int
    seed: int


def score(policy, job, episodes):
    import upslope

    return upslope.evaluate(policy, job.env, episodes=episodes, seed=100 * job.seed).mean


def final_score(job):
    """Train on one core, and return the last policy's score."""
    os.environ["OMP_NUM_THREADS"] = "1"
    policy = CONTESTANTS[job.contestant](job.env, job.steps, job.seed, lambda *_: True)
    return {"score": score(policy, job, EPISODES)}


class Race:
    """Watches a run until it reaches its goal or its time limit. Scoring stops the clock."""

    def __init__(self, job, goal, limit):
        self.job = job
        self.goal = goal
        self.limit = limit
        self.started = time.perf_counter()
        self.next_probe = FIRST_PROBE
        self.seconds = 0.0
        self.step = 0
        self.has_reached_goal = False

    def __call__(self, step, get_policy):
        self.seconds = time.perf_counter() - self.started
        self.step = step
        if step >= self.next_probe:
            self.next_probe = step * PROBE_GROWTH
            self.has_reached_goal = score(get_policy(), self.job, PROBE_EPISODES) >= self.goal
            self.started = time.perf_counter() - self.seconds
        return not self.has_reached_goal and self.seconds < self.limit


def time_to_goal(job, goal, limit):
    """Return the seconds from the library's import until the policy first scores the goal."""
    race = Race(job, goal, limit)
    steps = PEER_STEPS if job.contestant.startswith("SB3") else STEPS_FACTOR * job.steps
    CONTESTANTS[job.contestant](job.env, steps, job.seed, race)
    return {"seconds": race.seconds, "step": race.step, "reached": race.has_reached_goal}


def read_results(file):
    """Return the results so far, by their job."""
    results = {}
    if file.exists():
        for line in file.read_text().splitlines():
            record = json.loads(line)
            results[Job(*record["job"])] = record
    return results


def measure(jobs, file, processes, limit):
    """Run the jobs that the file does not have yet. `jobs` maps each to its goal."""
    done = read_results(file)
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(processes, spawn, max_tasks_per_child=1) as pool:
        futures = {}
        for job, goal in jobs.items():
            if job in done:
                continue
            if job.is_timed:
                futures[job] = pool.submit(time_to_goal, job, goal, limit)
            else:
                futures[job] = pool.submit(final_score, job)
        for job, future in futures.items():
            line = json.dumps({"job": job, **future.result()})
            with file.open("a") as results:
                print(line, file=results)


def score_cell(records, goal):
    """Return the median score and its range, and how many seeds have reached any goal."""
    scores = [record["score"] for record in records]
    cell = median_and_range(scores, ",.0f" if max(map(abs, scores)) > 50 else ".3g")
    if goal is not None:
        cell += f", {sum(seed_score >= goal for seed_score in scores)} of {len(scores)}"
    return cell


def median_time(records):
    """Return the median seconds, and whether that is only a lower bound, since runs gave up."""
    seconds = statistics.median(record["seconds"] for record in records)
    times_that_gave_up = [record["seconds"] for record in records if not record["reached"]]
    return seconds, any(gave_up_at <= seconds for gave_up_at in times_that_gave_up)


def time_cell(records):
    seconds, is_lower_bound = median_time(records)
    reached = sum(record["reached"] for record in records)
    return f"{'over ' if is_lower_bound else ''}{seconds:.1f} s, {reached} of {len(records)}"


def draw_times(records_by_task, contestants, picture):
    """Draw a bar for each contestant's median time on each task."""
    from matplotlib.figure import Figure

    figure = Figure((7.5, 4.6), layout="constrained")
    axes = figure.subplots()
    height = 0.84 / len(contestants)
    labels = {"default": "upslope train ENV", "PPO, no floor": "Upslope's plain PPO"}
    labels["SB3 PPO"] = "Stable-Baselines3's PPO, tuned for each env"
    colours = ["#1b6ca8", "#9cc3e0", "#b5b5b5", "#d1662a"]
    for index, contestant in enumerate(contestants):
        times = [median_time(records[contestant]) for records in records_by_task.values()]
        places = [row + (index + 0.5) * height - 0.42 for row in range(len(times))]
        lengths = [seconds for seconds, _ in times]
        label = labels.get(contestant, contestant)
        bars = axes.barh(places, lengths, height, color=colours[index], label=label)
        texts = []
        for seconds, is_lower_bound in times:
            texts.append(f"not in {seconds:.0f} s" if is_lower_bound else f"{seconds:.0f} s")
        axes.bar_label(bars, texts, padding=3, fontsize=8)
    names = [f"{task.env.partition('-')[0]}: {task.goal:,}" for task in records_by_task]
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    axes.margins(x=0.16, y=0.02)
    axes.set_xlabel("Seconds until the policy earns that score, on two cores")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside upper center", ncols=3, fontsize=9)
    figure.savefig(picture, dpi=120)


def print_time_ratios(records_by_task, contestants):
    """Print each contestant's time over the first one's, as a geometric mean over the tasks."""
    cells = []
    for contestant in contestants:
        ratios = []
        for records in records_by_task.values():
            seconds, _ = median_time(records[contestant])
            first_seconds, _ = median_time(records[contestants[0]])
            ratios.append(seconds / first_seconds)
        cells.append(f"{statistics.geometric_mean(ratios):.1f}×")
    print_row("Geometric mean", "", "", *cells)


def read_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--contestants", nargs="+", choices=CONTESTANTS)
    parser.add_argument("--envs", nargs="+", help="Only these of the suite's envs.")
    parser.add_argument("--seeds", type=int)
    parser.add_argument("--first-seed", type=int, default=6000, help="Tuning used seeds below 100.")
    parser.add_argument("--jobs", type=int, help="Runs at a time.")
    parser.add_argument("--limit", type=float, default=120, help="Seconds that a race may take.")
    parser.add_argument("--out", type=Path, default=Path("runs/good-policy"))
    return parser.parse_args()


def main():
    arguments = read_arguments()
    suite = SUITES[arguments.suite]
    is_timed = arguments.suite == "time"
    contestants = arguments.contestants or suite.contestants
    tasks = [task for task in suite.tasks if not arguments.envs or task.env in arguments.envs]
    seeds = range(arguments.first_seed, arguments.first_seed + (arguments.seeds or suite.seeds))

    jobs = {}
    for seed in seeds:
        for task in tasks:
            for contestant in contestants:
                jobs[Job(is_timed, contestant, task.env, task.steps, seed)] = task.goal
    arguments.out.mkdir(parents=True, exist_ok=True)
    file = arguments.out / "results.jsonl"
    measure(jobs, file, arguments.jobs or (1 if is_timed else None), arguments.limit)

    results = read_results(file)
    records_by_task = {}
    print(machine.describe("mujoco", "stable-baselines3"), end="\n\n")
    print_header(["Env"], ["Steps", "Goal", *contestants])
    for task in tasks:
        records_by_task[task] = {}
        cells = []
        for contestant in contestants:
            records = []
            for seed in seeds:
                records.append(results[Job(is_timed, contestant, task.env, task.steps, seed)])
            records_by_task[task][contestant] = records
            cells.append(time_cell(records) if is_timed else score_cell(records, task.goal))
        print_row(task.env.rpartition(":")[2], f"{task.steps:,}", task.goal or "", *cells)
    if is_timed:
        print_time_ratios(records_by_task, contestants)
        draw_times(records_by_task, contestants, arguments.out / "time.png")


if __name__ == "__main__":
    main()
