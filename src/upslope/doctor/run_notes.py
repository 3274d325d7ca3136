"""Says how a run under the doctor differed from one without it, and what was taken for the env."""

from upslope.doctor.analysis.trace import Asides, Trace
from upslope.doctor.recorder.events import FoundStep
from upslope.doctor.staging import Stage
from upslope.doctor.supervisor.ending import Ending
from upslope.doctor.supervisor.env_search import suggest_rewards
from upslope.doctor.supervisor.notebook import CellLine
from upslope.doctor.supervisor.scratch import MAX_FILES
from upslope.portable.wording import counted, listed

_MAX_MAGICS_LISTED = 10


def notes_on_run(stage: Stage, traces: list[Trace], asides: Asides, ending: Ending) -> list[str]:
    """List the ways in which this run differed from one without the doctor, or fell short."""
    notes = []
    if asides.found_step and (note := _describe_found_step(asides.found_step)):
        notes.append(note)
    if asides.lacked_gpu:
        notes.append("There is no GPU, so the CPU stood in for it.")
    if asides.uses_mixed_precision:
        notes.append("Mixed precision was switched off for the rules, and left on in the reruns.")
    if asides.stand_in_values:
        notes.append(
            "`gym` is not installed, so Gymnasium stood in for it, with "
            f"{asides.stand_in_values} values from `step`."
        )
    notebook_script = stage.sources.notebook_script
    if notebook_script and notebook_script.notebook.skipped:
        notes.append(_describe_skipped_magics(notebook_script.notebook.skipped))
    if stage.left_out:
        notes.append(
            f"The script's copy of its folder lacks {counted(len(stage.left_out), 'file')}, such "
            f"as {stage.left_out[0]}. Python reads the real ones, but compiled libraries and other "
            f"programs miss them. The copy takes up to {MAX_FILES:,} files and --copy-mb."
        )
    for trace in traces:
        if trace.troubles:  # These are tracebacks of the recorder's own failures.
            exception = trace.troubles[0].strip().splitlines()[-1]
            notes.append(f"The recorder missed some calls: {exception}")
            break
    if ending.note:
        notes.append(ending.note)
    if asides.stopped_before_learning:
        notes.append("The doctor stopped the script, which had played long with no backward pass.")
    return notes


def _describe_skipped_magics(skipped: list[CellLine]) -> str:
    """Name the first few lines of a notebook that were not run."""
    places = []
    for place in skipped[:_MAX_MAGICS_LISTED]:
        places.append(f"cell {place.cell} line {place.line}")
    if len(skipped) > _MAX_MAGICS_LISTED:
        places.append("and more")
    return f"Magics and shell commands were skipped: {', '.join(places)}."


def notes_on_redirected_writes(stage: Stage) -> list[str]:
    """Return a note if the script would have overwritten files other than libraries' caches."""
    files = []
    for file in stage.overlay.replaced_files():
        is_cache = "/." in file or "/__pycache__/" in file  # Libraries use hidden folders.
        if not is_cache:
            files.append(file)
    if not files:
        return []
    return [
        f"The script wrote to {counted(len(files), 'file')} outside its folder, such as "
        f"{files[0]}. The doctor sent that to a copy, which only the script's Python code saw."
    ]


def _describe_found_step(step: FoundStep) -> str | None:
    """Say how a function was read, where that was the doctor's own choice."""
    if not step.is_named:
        return f"{step.name} was taken for the env. If it is not, name that with --reward."
    if step.is_cost:
        return f"{step.name} was taken to return a cost, so the reward is minus that."
    return None


def ask_for_reward(stage: Stage) -> tuple[str, str | None]:
    """Say how to point the doctor at an env that it has not found, and give the likeliest name."""
    if stage.launch.reward:
        advice = (
            f"`{stage.launch.reward}` was not seen to return a reward. Give --reward a function "
            "that the training calls, and that returns a number or a batch of them"
        )
        return advice, None
    advice = "Name the function that returns the reward"
    names = suggest_rewards(stage.trees)
    if len(names) > 1:
        advice += f", which may also be {listed(names[1:]).replace(' and ', ' or ')}"
    return advice, next(iter(names), None)
