"""Measure how PPO's speed scales: with ranks, with env workers, with the batch and the network.

Speeds leave out start-up and the first update. The sides of each ratio take turns.
"""

import argparse
import math
import statistics
import subprocess
import sys
import tempfile
import tracemalloc
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import machine
from metrics import read_metrics, speed_after_first_update
from tables import median_and_range, print_header, print_row

import upslope

STEPS = {"LunarLander-v3": 80_000, "HalfCheetah-v5": 80_000, "Hopper-v5": 50_000, "Ant-v5": 30_000}
SMALL_BATCH = {"envs": 64, "horizon": 128}


def command_speed(env, ranks=1, workers=0):
    """Run `upslope train`, under torchrun if there are several ranks, and return its speed.

    Each rank takes as many steps as a single process, so all sides make as many updates.
    """
    command = [sys.executable]
    if ranks > 1:
        command += ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    command += ["-m", "upslope", "train", "ppo", env]
    command += [f"--steps={ranks * STEPS[env]}", f"--env-workers={workers}", "--out=run"]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        return speed_after_first_update(read_metrics(Path(folder, "run")))


def speed_of_separate_runs(env):
    """Add the speeds of two runs at once that exchange nothing: the most that two ranks give."""
    with ThreadPoolExecutor(2) as pool:
        return sum(pool.map(command_speed, [env, env]))


WAYS_TO_USE_TWO_CORES = {
    "Two ranks": partial(command_speed, ranks=2),
    "Two env workers": partial(command_speed, workers=2),
    "Two separate runs": speed_of_separate_runs,
}


def cartpole_speed(updates, backend="fused", **settings):
    """Train in this process, with no update stopped early, and return the speed."""
    algorithm = upslope.PPO(target_kl=math.inf, **settings)
    steps = updates * algorithm.envs * algorithm.horizon
    run = upslope.train("CartPole-v1", algorithm, steps=steps, backend=backend)
    return speed_after_first_update(run.metrics)


def peak_bytes(**settings):
    """Return the peak of NumPy's and Python's allocations during a short run."""
    tracemalloc.start()
    cartpole_speed(updates=3, **settings)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def measure_two_cores(env, rounds):
    """Print an env's speed in one process, and how many times that each way reaches."""
    single_speeds = []
    gains = defaultdict(list)
    for _ in range(rounds):
        single_speed = command_speed(env)
        single_speeds.append(single_speed)
        for way, measure_speed in WAYS_TO_USE_TWO_CORES.items():
            gains[way].append(measure_speed(env) / single_speed)
    cells = [env, f"{statistics.median(single_speeds):,.0f}"]
    for way in WAYS_TO_USE_TWO_CORES:
        cells.append(median_and_range(gains[way], ".2f"))
    print_row(*cells)


def measure_larger_batch(setting, rounds):
    """Print how an update's time and memory grow when a setting is ten times as large."""
    large_batch = dict(SMALL_BATCH)
    large_batch[setting] *= 10
    time_ratios = []
    for _ in range(rounds):
        small_speed = cartpole_speed(updates=20, **SMALL_BATCH)
        large_speed = cartpole_speed(updates=4, **large_batch)
        time_ratios.append(10 * small_speed / large_speed)
    memory_ratio = peak_bytes(**large_batch) / peak_bytes(**SMALL_BATCH)
    print_row(f"`{setting}`", median_and_range(time_ratios, ".2f"), f"{memory_ratio:.1f}")


def measure_wide_network(rounds):
    ratios = []
    for _ in range(rounds):
        fused_speed = cartpole_speed(updates=20, hidden=(256, 256))
        autograd_speed = cartpole_speed(updates=20, backend="autograd", hidden=(256, 256))
        ratios.append(fused_speed / autograd_speed)
    gain = median_and_range(ratios, ".2f")
    print(f"\nAt 256 × 256, the fused learner's speed over autograd's is {gain}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    print(f"\n{machine.describe('mujoco')}\n")

    print_header(["Env"], ["One process", *WAYS_TO_USE_TWO_CORES])
    for env in STEPS:
        measure_two_cores(env, rounds)

    print("\n| Ten times the | Time for an update, times | Peak allocation, times |\n|---|--:|--:|")
    for setting in SMALL_BATCH:
        measure_larger_batch(setting, rounds)

    measure_wide_network(rounds)


if __name__ == "__main__":
    main()
