"""What the experiments found in a script's own env, and how to take that env to `upslope check`."""

import json
from pathlib import Path

from upslope.doctor.analysis.trace import EnvDescription
from upslope.doctor.locations import Sources
from upslope.doctor.recorder.env_copy import RESULTS
from upslope.doctor.syntax import runs_on_import
from upslope.env_experiments.results import Fault, Pass, Result, Skip, listed
from upslope.env_experiments.rules import ENV_RULES
from upslope.text import command_line

EXPERIMENT_SECONDS = 8
"""They run beside the script. A quick env takes about one."""


def read_experiments(traces: Path) -> dict[str, Result]:
    """Empty if none ran."""
    if not (traces / RESULTS).exists():
        return {}
    results: dict[str, Result] = {}
    for line in (traces / RESULTS).read_text().split("\n")[:-1]:
        match json.loads(line):
            case name, "Fault", fields:
                sites = [tuple(site) for site in fields["sites"]]
                results[name] = Fault(**fields | {"sites": sites})
            case name, kind, fields:
                results[name] = (Pass if kind == "Pass" else Skip)(**fields)
    rest = results.get("*", Skip("the copy of the env hung or crashed"))
    return {name: results.get(name, rest) for name in ENV_RULES}


def next_step(env: EnvDescription | None, sources: Sources) -> str:
    """For a script with no fault. `env` is the recorder's description of its env, or None."""
    advice = "If it still does not learn, see whether a correct agent learns its env"
    if env is None or env.file is None:
        return f"{advice}: {command_line('upslope', 'check', (env and env.id) or 'ENV')}"
    file, name = env.file, env.class_name
    if env.arguments:
        advice += f", with the script's values of {listed(env.arguments)} as env options"
    in_notebook = sources.notebook and Path(file) == sources.notebook[0]
    if not env.has_spaces:
        return f"{advice}: upslope.check(upslope.adapt({name.rpartition('.')[2]}, actions=...))"
    if in_notebook or "." in name:
        return f"{advice}: upslope.check({name.rpartition('.')[2]})"
    command = command_line("upslope", "check", f"{sources.shown(file)}:{name}")
    if runs_on_import(Path(file)):
        advice += ", after moving the training under `if __name__ == '__main__':`"
    return f"{advice}: {command}"
