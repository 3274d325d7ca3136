"""Measure each library's seconds from a command's start until its env is solved, and its memory.

An env is solved when the mean of the last 32 training episodes reaches its target. Every command
writes that mean to `metrics.jsonl`, which this script watches. A cold start has an empty cache of
compiled code. A peer's command is this script itself, with `--as-peer`.
"""

import argparse
import json
import math
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import deque
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gymnasium
import machine
import peers
from tables import median_and_range, print_row

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
EPISODES = 32
PEER_STEPS = 500_000  # SB3 and sbx give up after these, and RLtools after twice as many.
ZOO_STEPS = 100_000  # The length of the Zoo's CartPole runs.


class Task(NamedTuple):
    """The return that solves an env, and the settings that each library recommends for it."""

    target: float
    upslope_arguments: list[str]
    zoo_settings: dict  # From RL Baselines3 Zoo, for SB3 and for sbx.
    rltools_settings: dict


class Result(NamedTuple):
    """What one command took. The seconds and steps are infinite if it did not solve the env."""

    seconds: float
    steps: float
    megabytes: float


def falling_from(start):
    """Return a schedule for SB3 that falls to zero over the Zoo's steps, though a run is longer."""

    def schedule(share_remaining):
        steps_done = (1 - share_remaining) * PEER_STEPS
        return start * max(0, 1 - steps_done / ZOO_STEPS)

    return schedule


TASKS = {
    "CartPole-v1": Task(
        target=475,
        upslope_arguments=["ppo", "CartPole-v1"],
        zoo_settings={
            "envs": 8,
            "n_steps": 32,
            "batch_size": 256,
            "n_epochs": 20,
            "gamma": 0.98,
            "gae_lambda": 0.8,
            "learning_rate": falling_from(1e-3),
            "clip_range": falling_from(0.2),
        },
        rltools_settings={},  # It recommends nothing for this env, so it keeps its defaults.
    ),
    "Pendulum-v1": Task(
        target=-200,
        upslope_arguments=[f"--config={EXAMPLES / 'pendulum-ppo.toml'}"],
        zoo_settings={
            "envs": 4,
            "n_steps": 1024,
            "gamma": 0.9,
            "learning_rate": 1e-3,
            "use_sde": True,
            "sde_sample_freq": 4,
        },
        rltools_settings={  # From its own zoo.
            "N_ENVIRONMENTS": 8,
            "ON_POLICY_RUNNER_STEPS_PER_ENV": 128,
            "BATCH_SIZE": 128,
            "N_EPOCHS": 1,
            "GAMMA": 0.9,
            "ACTION_ENTROPY_COEFFICIENT": 0.0,
            "INITIAL_ACTION_STD": 2.0,
            "NORMALIZE_OBSERVATIONS": True,
            "ACTOR_HIDDEN_DIM": 32,
            "CRITIC_HIDDEN_DIM": 32,
            "ACTOR_ACTIVATION_FUNCTION": "FAST_TANH",
            "CRITIC_ACTIVATION_FUNCTION": "FAST_TANH",
        },
    ),
}


class EpisodeLog:
    """The file of metrics to which all copies of a peer's env add their episodes."""

    def __init__(self, file):
        self._file = file
        self._steps = 0
        self._recent_returns = deque(maxlen=EPISODES)

    def add(self, episode_return, length):
        self._steps += length
        self._recent_returns.append(episode_return)
        episodes = len(self._recent_returns)
        mean_return = sum(self._recent_returns) / episodes
        row = {"step": self._steps, "return": mean_return, "episodes": episodes}
        print(json.dumps(row), file=self._file, flush=True)


class LoggedEnv(gymnasium.Wrapper):
    """An env that logs each episode at the next reset, since RLtools keeps its own time limit."""

    def __init__(self, env_id, log):
        super().__init__(gymnasium.make(env_id))
        self._log = log
        self._return = 0.0
        self._length = 0

    def reset(self, **arguments):
        if self._length:
            self._log.add(self._return, self._length)
        self._return = 0.0
        self._length = 0
        return self.env.reset(**arguments)

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._return += float(reward)
        self._length += 1
        return observation, reward, terminated, truncated, info


def train_peer(peer, env, seed):
    """Train a peer in this process, which writes `metrics.jsonl` in the current folder."""
    task = TASKS[env]
    with Path("metrics.jsonl").open("w") as file:
        make_env = partial(LoggedEnv, env, EpisodeLog(file))
        if peer == "RLtools":
            name = f"solving_{list(TASKS).index(env)}"
            loop = peers.rltools_loop(
                make_env, name, seed, TOTAL_STEP_LIMIT=2 * PEER_STEPS, **task.rltools_settings
            )
            finished = False
            while not finished:
                finished = loop.step()
        else:
            settings = dict(task.zoo_settings)
            if peer == "sbx":
                settings["use_sde"] = False  # sbx has no gSDE.
            peers.baselines_model(peer, make_env, seed=seed, **settings).learn(PEER_STEPS)


def training_command(library, env, seed):
    if library == "Upslope":
        arguments = [*TASKS[env].upslope_arguments, f"--seed={seed}", "--out=."]
        return [sys.executable, "-m", "upslope", "train", *arguments]
    return [sys.executable, str(Path(__file__).resolve()), "--as-peer", library, env, str(seed)]


def solve(library, env, seed, cache):
    """Train until the env is solved, with compiled code in the folder `cache`. Return the cost."""
    command = training_command(library, env, seed)
    variables = {
        "NUMBA_CACHE_DIR": cache,
        "JAX_COMPILATION_CACHE_DIR": cache,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "TMPDIR": cache,  # RLtools compiles there.
        "OMP_NUM_THREADS": "1",
    }
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        started = time.perf_counter()
        process = subprocess.Popen(
            command, cwd=folder, env=os.environ | variables, stdout=output, stderr=output
        )
        steps = wait_until_solved(Path(folder, "metrics.jsonl"), TASKS[env].target, process.pid)
        seconds = time.perf_counter() - started
        os.kill(process.pid, signal.SIGKILL)
        _, status, usage = os.wait4(process.pid, 0)
        if os.waitstatus_to_exitcode(status) > 0:
            output.seek(0)
            sys.exit(f"{library} failed on {env}:\n{output.read()}")
    if steps == math.inf:
        seconds = math.inf
    return Result(seconds, steps, machine.peak_megabytes(usage))


def wait_until_solved(metrics_file, target, pid):
    """Return the step at which the target is reached, or infinity if the process ends first."""
    lines_read = 0
    is_running = True
    while is_running:
        time.sleep(0.02)
        # WNOWAIT leaves an ended process for `os.wait4`, which tells its memory.
        is_running = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None
        if not metrics_file.exists():
            continue
        whole_lines = metrics_file.read_text().split("\n")[:-1]
        for line in whole_lines[lines_read:]:
            row = json.loads(line)
            if row["episodes"] >= EPISODES and row["return"] >= target:
                return row["step"]
        lines_read = len(whole_lines)
    return math.inf


def measure(library, env, seeds):
    """Solve the env once from a cold start and then once for each seed, and print the row."""
    with tempfile.TemporaryDirectory() as cache:
        cold = solve(library, env, seeds[0], cache)
        warm = [solve(library, env, seed, cache) for seed in seeds]
    seconds, steps, megabytes = zip(*warm, strict=True)
    print_row(
        env,
        library,
        f"{cold.seconds:.1f} s",
        median_and_range(seconds, ".1f", unit=" s"),
        f"{statistics.median(steps):,.0f}",
        f"{max(megabytes):.0f} MB",
    )


def main():
    libraries = ["Upslope", *peers.MODULES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1000, 1001, 1002])
    parser.add_argument("--libraries", nargs="+", choices=libraries, default=libraries)
    parser.add_argument("--as-peer", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_peer:
        peer, env, seed = arguments.as_peer
        train_peer(peer, env, int(seed))
        return

    print(f"\n{machine.describe('stable-baselines3', 'sbx-rl', 'rltools')}\n")
    print("| Env | Library | Cold | Warm (range) | Steps | Peak memory |")
    print("|---|---|--:|--:|--:|--:|")
    for env in TASKS:
        for library in arguments.libraries:
            measure(library, env, arguments.seeds)


if __name__ == "__main__":
    main()
