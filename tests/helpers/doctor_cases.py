"""The scripts in `doctor/scripts/` as text, for tests that run the whole doctor on one."""

from pathlib import Path

from upslope.doctor.examination import examine

SCRIPTS = Path(__file__).parents[1] / "doctor/scripts"


def script(name):
    return (SCRIPTS / f"{name}.py").read_text()


FAULTY, HEALTHY = script("broadcast/faulty"), script("broadcast/healthy")


def edited(text, *edits):
    """Each edit is a text and its replacement."""
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert old in text, old
        text = text.replace(old, new)
    return text


def marked(text):
    return next(n for n, line in enumerate(text.splitlines(), 1) if "# here" in line)


def examined(text, **options):
    Path("train.py").write_text(text)
    return examine(Path("train.py"), **options)


def script_names():
    """List all the scripts, as in `broadcast/faulty`."""
    files = SCRIPTS.rglob("*.py")
    return sorted(str(file.relative_to(SCRIPTS).with_suffix("")) for file in files)
