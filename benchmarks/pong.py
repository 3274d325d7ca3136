"""Train and score the two Pong examples through the command line, and draw their curves.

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
from memory import peak_megabytes

EXAMPLES = Path(__file__).parents[1] / "examples"
COLOURS = {"ppo": "#1b6ca8", "reinforce": "#d1662a"}
GAMES, TARGET = 20, 18


def measure(algorithm: str, env: str, seed: int, folder: Path) -> dict[str, float]:
    record = folder / "benchmark.json"
    if not record.exists():
        config, started = EXAMPLES / f"pong-{algorithm}.toml", time.perf_counter()
        flags = f"--config={config}", f"--seed={seed}", f"--out={folder}"
        peak = peak_megabytes(["train", algorithm, env, *flags])
        minutes = (time.perf_counter() - started) / 60
        command = [sys.executable, "-m", "upslope", "eval", folder, f"--episodes={GAMES}", "--json"]
        score = json.loads(subprocess.check_output(command))
        record.write_text(json.dumps({**score, "minutes": minutes, "peak": peak}))
    return json.loads(record.read_text())


def curve(folder: Path) -> list[tuple[int, float]]:
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [(row["step"], row["return"]) for row in rows if row["return"] is not None]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithms", nargs="+", choices=COLOURS, default=list(COLOURS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[*range(2000, 2005)])
    parser.add_argument("--env", default="PongNoFrameskip-v4")
    parser.add_argument("--out", type=Path, default=Path("runs/pong"))
    arguments = parser.parse_args()

    figure = Figure((7, 3.4), layout="constrained")
    axes = figure.subplots()
    print(machine.describe("ale-py"), end="\n\n")
    print(f"| Algorithm | Seed | Score | Worst game | Training mean at {TARGET} | Time | Memory |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for algorithm in arguments.algorithms:
        for seed in arguments.seeds:
            folder = arguments.out / f"{algorithm}-{arguments.env.replace('/', '-')}-{seed}"
            result, points = measure(algorithm, arguments.env, seed, folder), curve(folder)
            reached = next((f"{step:,}" for step, mean in points if mean >= TARGET), "never")
            print(
                f"| {algorithm.upper()} | {seed} | {result['mean']:.1f} "
                f"| {min(result['returns']):.0f} | {reached} | {result['minutes']:.1f} min "
                f"| {result['peak']:.0f} MB |",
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
