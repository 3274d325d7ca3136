"""Train the two Pong examples until their training mean is 18, score them, and draw their curves.

Runs that have finished under `--out` are kept.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import machine
from matplotlib.figure import Figure
from metrics import read_metrics
from tables import print_row

import upslope
from upslope.config.file import read_config
from upslope.config.run import RunConfig

EXAMPLES = Path(__file__).parents[1] / "examples"
COLOURS = {"ppo": "#1b6ca8", "reinforce": "#d1662a"}
GAMES = 20
TARGET = 18


def is_below_target(row):
    return row["return"] is None or row["return"] < TARGET


def train_and_score(algorithm, env, seed, folder):
    """Return a run's evaluation, with its "minutes" of training. It is kept in the run's folder."""
    record = folder / "benchmark.json"
    if record.exists():
        return json.loads(record.read_text())

    config = RunConfig.from_flat(read_config(EXAMPLES / f"pong-{algorithm}.toml"))
    run = upslope.train(
        env,
        config.algorithm,
        steps=config.steps,
        seed=seed,
        env_options=config.env_options,
        out=folder,
        on_update=is_below_target,  # Training stops once this returns False.
    )
    command = [sys.executable, "-m", "upslope", "eval", folder, f"--episodes={GAMES}", "--json"]
    result = json.loads(subprocess.check_output(command))
    result["minutes"] = run.metrics[-1]["seconds"] / 60
    record.write_text(json.dumps(result))
    return result


def learning_curve(folder):
    """Return a run's training mean by step, from the end of its first game."""
    curve = {}
    for row in read_metrics(folder):
        if row["return"] is not None:
            curve[row["step"]] = row["return"]
    return curve


def when_target_was_reached(curve):
    for step, mean in curve.items():
        if mean >= TARGET:
            return f"{step:,}"
    return "never"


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
    print(f"| Algorithm | Seed | Score | Worst game | Training mean at {TARGET} | Time |")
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
                when_target_was_reached(curve),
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
