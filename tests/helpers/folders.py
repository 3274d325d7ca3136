"""Reading runs and their folders."""

import json
from pathlib import Path

import tomli_w

import upslope
from upslope.policy.policy import agent_of


def weights(policy):
    return agent_of(policy).network.parameters.tobytes()


def timeless(rows):
    return [{name: value or 0 for name, value in row.items() if name != "seconds"} for row in rows]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def rows_in(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def checkpoints_in(folder):
    return sorted(Path(folder).glob("checkpoints/*.safetensors"))


def outcome(folder):
    """All that two runs share if they are the same run."""
    policies = [Path(folder, f"{name}.safetensors").read_bytes() for name in ("policy", "best")]
    return timeless(rows_in(folder)), policies


def invented(folder, returns, *, seed=0, pace=1.0, env="Maze-v0", **settings):
    """A run folder whose update `i` has step `100 i`, second `pace × i` and the ith return."""
    Path(folder).mkdir(parents=True)
    given = {"algorithm": "ppo", "env": env, "steps": 100 * len(returns), "seed": seed} | settings
    Path(folder, "settings.toml").write_text(tomli_w.dumps(given))
    with Path(folder, "metrics.jsonl").open("w") as file:
        for index, value in enumerate(returns, 1):
            print(
                json.dumps({"step": 100 * index, "seconds": pace * index, "return": value}),
                file=file,
            )
    return str(folder)


def until(step):
    return lambda row: row["step"] < step


def stopped(env, algorithm, at, **arguments):
    """Trains into `whole`, and into `run` until the step `at`."""
    upslope.train(env, algorithm, out="whole", **arguments)
    run = upslope.train(env, algorithm, out="run", on_update=until(at), **arguments)
    assert len(run.metrics) < len(rows_in("whole"))
