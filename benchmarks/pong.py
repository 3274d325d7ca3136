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

import upslope
from upslope.config.file import read_config
from upslope.config.run import RunConfig

EXAMPLES = Path(__file__).parents[1] / "examples"
COLOURS = {"ppo": "#1b6ca8", "reinforce": "#d1662a"}
GAMES, TARGET = 20, 18


def measure(algorithm: str, env: str, seed: int, folder: Path) -> dict[str, float]:
    record = folder / "benchmark.json"
    if not record.exists():
        config = RunConfig.from_flat(read_config(EXAMPLES / f"pong-{algorithm}.toml"))
        run = upslope.train(
            env,
            config.algorithm,
            steps=config.steps,
            seed=seed,
            env_options=config.env_options,
            out=folder,
            on_update=lambda row: (row["return"] or 0) < TARGET,
        )
        command = [sys.executable, "-m", "upslope", "eval", folder, f"--episodes={GAMES}", "--json"]
        score = json.loads(subprocess.check_output(command))
        record.write_text(json.dumps({**score, "minutes": run.metrics[-1]["seconds"] / 60}))
    return json.loads(record.read_text())


def curve(folder: Path) -> list[tuple[int, float]]:
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [(row["step"], row["return"]) for row in rows if row["return"] is not None]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithms", nargs="+", choices=COLOURS, default=list(COLOURS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[*range(4000, 4005)])
    parser.add_argument("--env", default="PongNoFrameskip-v4")
    parser.add_argument("--out", type=Path, default=Path("runs/pong"))
    arguments = parser.parse_args()

    figure = Figure((7, 3.4), layout="constrained")
    axes = figure.subplots()
    print(machine.describe("ale-py"), end="\n\n")
    print(f"| Algorithm | Seed | Score | Worst game | Training mean at {TARGET} | Time |")
    print("|---|--:|--:|--:|--:|--:|")
    for algorithm in arguments.algorithms:
        for seed in arguments.seeds:
            folder = arguments.out / f"{algorithm}-{arguments.env.replace('/', '-')}-{seed}"
            result, points = measure(algorithm, arguments.env, seed, folder), curve(folder)
            reached = next((f"{step:,}" for step, mean in points if mean >= TARGET), "never")
            print(
                f"| {algorithm.upper()} | {seed} | {result['mean']:.1f} "
                f"| {min(result['returns']):.0f} | {reached} | {result['minutes']:.1f} min |",
                flush=True,
            )
            label = algorithm.upper() if seed == arguments.seeds[0] else None
            axes.plot(*zip(*points, strict=True), color=COLOURS[algorithm], label=label, lw=1.3)

    axes.axhline(TARGET, color="grey", lw=0.8, ls=":")
    axes.set(xlabel="Agent steps", ylabel="Mean of the last 32 games", xlim=0, ylim=(-22, 22))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(arguments.out / "pong.png", dpi=120)
    print(f"\nThe curves are in {arguments.out / 'pong.png'}")


if __name__ == "__main__":
    main()
