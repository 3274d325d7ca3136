"""Train the two Pong examples as they are, score them on new games, and draw their curves.

Runs that have finished under `--out` are kept.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import machine
from matplotlib.figure import Figure
from metrics import read_metrics
from tables import print_row

EXAMPLES = Path(__file__).parents[1] / "examples"
COLOURS = {"ppo": "#1b6ca8", "reinforce": "#d1662a"}
GAMES = 20
TARGET = 18


def run_upslope(*arguments):
    """Run a command of Upslope's, and return its result."""
    command = [sys.executable, "-m", "upslope", *arguments, "--json"]
    return json.loads(subprocess.check_output(command).splitlines()[-1])


def train_and_score(algorithm, env, seed, folder):
    """Return a run's score, with its "steps" and "minutes". It is kept in the run's folder."""
    record = folder / "benchmark.json"
    if record.exists():
        return json.loads(record.read_text())

    example = EXAMPLES / f"pong-{algorithm}.toml"
    started = time.monotonic()
    run_upslope("train", algorithm, env, f"--config={example}", f"--seed={seed}", f"--out={folder}")
    minutes = (time.monotonic() - started) / 60
    result = run_upslope("eval", folder / "best.safetensors", f"--episodes={GAMES}")
    result["minutes"] = minutes
    result["steps"] = read_metrics(folder)[-1]["step"]
    record.write_text(json.dumps(result))
    return result


def learning_curve(folder):
    """Return a run's training mean by step, from the end of its first game."""
    curve = {}
    for row in read_metrics(folder):
        if row["return"] is not None:
            curve[row["step"]] = row["return"]
    return curve


def label_axes(axes):
    """Add the target, the labels and the legend to the drawn curves."""
    axes.axhline(TARGET, color="grey", lw=0.8, ls=":")
    axes.set(xlabel="Agent steps", ylabel="Mean of the last 32 games", xlim=0, ylim=(-22, 22))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithms", nargs="+", choices=COLOURS, default=list(COLOURS))
    parser.add_argument("--seeds", nargs="+", type=int, default=list(range(4000, 4005)))
    parser.add_argument("--env", default="PongNoFrameskip-v4")
    parser.add_argument("--out", type=Path, default=Path("runs/pong"))
    arguments = parser.parse_args()

    figure = Figure((7, 3.4), layout="constrained")
    axes = figure.subplots()
    print(machine.describe("ale-py"), end="\n\n")
    print("| Algorithm | Seed | Score | Worst game | Steps | Time |")
    print("|---|--:|--:|--:|--:|--:|")
    for algorithm in arguments.algorithms:
        label = algorithm.upper()
        for seed in arguments.seeds:
            folder = arguments.out / f"{algorithm}-{arguments.env.replace('/', '-')}-{seed}"
            result = train_and_score(algorithm, arguments.env, seed, folder)
            curve = learning_curve(folder)
            print_row(
                algorithm.upper(),
                seed,
                f"{result['mean']:.1f}",
                f"{min(result['returns']):.0f}",
                f"{result['steps']:,}",
                f"{result['minutes']:.1f} min",
            )
            colour = COLOURS[algorithm]
            axes.plot(list(curve.keys()), list(curve.values()), color=colour, label=label, lw=1.3)
            label = None  # The legend names each algorithm once.

    label_axes(axes)
    picture = arguments.out / "pong.png"
    figure.savefig(picture, dpi=120)
    print(f"\nThe curves are in {picture}")


if __name__ == "__main__":
    main()
