"""What `train` and `resume` print once a run has finished."""

from pathlib import Path
from typing import TYPE_CHECKING

from upslope.cli.terminal import Outcome
from upslope.config.env_options import secret_flags
from upslope.config.run import RunConfig, wrapper_flags
from upslope.files import absolute
from upslope.portable.wording import counted
from upslope.storage.folder import BEST, REPORT
from upslope.text import command_line

if TYPE_CHECKING:
    from upslope.api import Run
    from upslope.report.learning import Learning
    from upslope.report.run_data import RunData


def summarize(run: "Run") -> Outcome | None:
    """Say how long the run trained, where its report is, how to score it, and whether it learned.

    Returns None for a run with no folder. Under `torchrun`, only the first process has one.
    """
    from upslope.report.learning import final_sampling_gap, learning_of
    from upslope.report.run_data import read_run_data

    if run.path is None:
        return None
    record = read_run_data(absolute(run.path))
    config = record.config
    last_row = run.metrics[-1] if run.metrics else {}
    learning = learning_of(record)

    trained = f"Trained for {counted(last_row.get('step', config.steps), 'step')}"
    if "seconds" in last_row:
        trained += f" in {last_row['seconds']:.1f} s"
    lines = [
        f"{trained}. Report: {run.path / REPORT}",
        f"To score it: {_eval_command(run.path, config)}",
    ]
    if sampling_gap := final_sampling_gap(record):
        lines.append(sampling_gap)
    lines.append(_verdict(learning, record))

    result = {"path": str(run.path), "backend": config.backend, **last_row}
    result["learning"] = None if learning is None else learning.as_json()
    return Outcome(result, "\n".join(lines))


def _verdict(learning: "Learning | None", record: "RunData") -> str:
    """Say whether the run learned. If the env may be why it did not, suggest `upslope check`."""
    from upslope.report.learning import check_command, no_verdict

    if learning is None:
        return no_verdict(record)
    verdict = f"{learning.headline}: {learning.details}"
    if learning.needs_check:
        verdict += f" To find out why: {check_command(record.config)}"
    return verdict


def _eval_command(folder: Path, config: RunConfig) -> str:
    """Write the `upslope eval` command that scores the run.

    It scores the best policy if the user chose a `metric` or a `stop_at`, and otherwise the last.
    """
    words: list[str | Path] = ["upslope", "eval"]
    if config.has_goal:
        words.append(folder / BEST)
        # Given a policy file and not a folder, `eval` imports only the code that its flags name.
        words += wrapper_flags(config.wrappers)
        env = config.eval_env or config.env
        if env is not None and ":" in env:
            words += ["--env", env]
    else:
        words.append(folder)
    if config.network is not None:
        words += ["--network", config.network]
    words += secret_flags(config.eval_env_options or config.env_options)
    return command_line(*words)
