"""Score `upslope check` on sound envs, or on envs with known faults and their repaired twins.

A fault is named if its rule is among the findings, and located if that finding also points at one
of its labelled lines. cases.py describes the folder of a case. Here each script defines `Env`.
"""

import argparse
import json
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from cases import cases_in, count_false_alarms, isolated, points_at, read_answer

EXAMPLES = Path(__file__).parents[1] / "examples"
SOUND_ENVS = [
    "CartPole-v1",
    "Acrobot-v1",
    "MountainCar-v0",
    "MountainCarContinuous-v0",
    "Pendulum-v1",
    "FrozenLake-v1",
    "Taxi-v4",
    "CliffWalking-v1",
    "Blackjack-v1",
    "LunarLander-v3",
    "LunarLanderContinuous-v3",
    "BipedalWalker-v3",
    "InvertedPendulum-v5",
    "Reacher-v5",
    "Hopper-v5",
    "HalfCheetah-v5",
    "Ant-v5",
    "ALE/Pong-v5",
    "ALE/Breakout-v5",
    "upslope/Routing-v0",
    "upslope/Rotation-v0",
    f"{EXAMPLES}/thermostat.py:Thermostat",
    f"{EXAMPLES}/routing.py:masked",
    f"{EXAMPLES}/routing.py:penalized",
    "minigrid:MiniGrid-Empty-Random-6x6-v0 --wrapper minigrid.wrappers:ImgObsWrapper",
    "minigrid:MiniGrid-DoorKey-5x5-v0 --wrapper minigrid.wrappers:ImgObsWrapper",
    "highway_env:highway-fast-v0",
    "highway_env:parking-v0",
]


def check(arguments, folder=None):
    """Return the report of `upslope check`, with the "seconds" that it took.

    If the command gives no report, the end of its error message stands in for the verdict.
    """
    command = [sys.executable, "-m", "upslope", "check", "--json", *arguments]
    started = time.perf_counter()
    process = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if process.stdout:
        report = json.loads(process.stdout)
    else:
        report = {"verdict": process.stderr.strip()[-200:], "findings": [], "scores": {}}
    report["seconds"] = time.perf_counter() - started
    return report


def summarize(report):
    """Return a line such as "error[incomplete-reset]@21 (6.2 s)" or "healthy (6.2 s)"."""
    labels = []
    for finding in report["findings"]:
        labels.append(f"{finding['severity']}[{finding['rule']}]@{finding['focus']}")
    outcome = " ".join(labels) or report["verdict"]
    return f"{outcome} ({report['seconds']:.1f} s)"


def score_sound_env(flags, env_and_flags):
    """Check an env that has no fault, and count the alarms."""
    env, *env_flags = env_and_flags.split(" ")
    report = check([env, *env_flags, *flags])
    print(f"{Path(env).name}: {summarize(report)} {report['scores']}", flush=True)
    return count_false_alarms(report, "sound envs")


def score_case(flags, case):
    """Check a faulty env and its twin, and count what was named, located and raised falsely."""
    answer = read_answer(case)
    with isolated(case, "faulty", "env.py") as folder:
        faulty = check(["env.py:Env", *flags], folder)
    with isolated(case, "fixed", "env.py") as folder:
        twin = check(["env.py:Env", *flags], folder)

    named = [finding for finding in faulty["findings"] if finding["rule"] == answer["kind"]]
    located = any(points_at(finding, answer["lines"]) for finding in named)
    if located:
        outcome = "located"
    elif named:
        outcome = "named"
    else:
        outcome = "MISSED"
    print(
        f"{case.name} {answer['kind']}: {outcome}; {summarize(faulty)}; twin {summarize(twin)}",
        flush=True,
    )
    return Counter(named=len(named), located=int(located)) + count_false_alarms(twin, "twins")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which", choices=("sound", "cases"))
    parser.add_argument("only", nargs="*", help="Envs, or folders of cases. [all]")
    parser.add_argument("--no-train", action="store_true")
    parser.add_argument("--jobs", type=int, default=1, help="Times mean little above 1.")
    arguments = parser.parse_args()
    flags = []
    if arguments.no_train:
        flags.append("--no-train")

    with ThreadPoolExecutor(arguments.jobs) as pool:
        if arguments.which == "sound":
            tallies = pool.map(partial(score_sound_env, flags), arguments.only or SOUND_ENVS)
        else:
            cases = [Path(folder) for folder in arguments.only] or cases_in("env_cases")
            tallies = pool.map(partial(score_case, flags), cases)
        print(dict(sum(tallies, Counter())))


if __name__ == "__main__":
    main()
