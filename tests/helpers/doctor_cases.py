"""The scripts in `doctor/scripts/` as text, for tests that run the whole doctor on one."""

from pathlib import Path

from diffs import read_script

from upslope.doctor.examination import examine

SCRIPTS = Path(__file__).parents[1] / "doctor/scripts"


def script_names():
    """List all the scripts, as in `broadcast/faulty`, but not the bases that they are made from."""
    names = []
    for file in SCRIPTS.rglob("*"):
        if file.suffix in (".py", ".diff") and file.parent.name != "bases":
            names.append(file.relative_to(SCRIPTS).with_suffix("").as_posix())
    return sorted(names)


def script(name):
    """Return the whole text of a script, whether it is stored whole or as a diff."""
    diff = SCRIPTS / f"{name}.diff"
    if diff.exists():
        return read_script(diff)
    return read_script(SCRIPTS / f"{name}.py")


FAULTY = script("broadcast/faulty")
HEALTHY = script("broadcast/healthy")


def edited(text, *edits):
    """Return the text with replacements, which are given as old, new, old, new and so on."""
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert old in text, old
        text = text.replace(old, new)
    return text


def marked(text):
    """Return the number of the first line that is marked with `# here`."""
    return next(number for number, line in enumerate(text.splitlines(), 1) if "# here" in line)


def examined(text, **options):
    """Write the text to `train.py` in the current folder, and return the doctor's report on it."""
    Path("train.py").write_text(text)
    return examine(Path("train.py"), **options)
