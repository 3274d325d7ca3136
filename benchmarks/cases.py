"""What the benchmarks of `upslope doctor` and `upslope check` have in common.

A case is a folder with three files. `faulty.py` has a known fault, `fixed.diff` turns it into its
repaired twin, and `case.json` holds the answer, which a language model labelled. To print a twin:

    python tests/helpers/diffs.py benchmarks/report_cases/r01/fixed.diff
"""

import json
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests/helpers"))

from diffs import read_script

FILES = {"faulty": "faulty.py", "fixed": "fixed.diff"}


def cases_in(folder_name):
    """Return the cases in a folder beside this file, in order."""
    folder = Path(__file__).parent / folder_name
    return sorted(answer.parent for answer in folder.glob("*/case.json"))


def read_answer(case):
    return json.loads((case / "case.json").read_text())


@contextmanager
def isolated(case, version, neutral_name):
    """Yield a temporary folder that holds only the "faulty" or the "fixed" version of a case.

    The script goes by a neutral name there, so that nothing hints at the answer.
    """
    with tempfile.TemporaryDirectory() as folder:
        text = read_script(case / FILES[version])
        Path(folder, neutral_name).write_text(text, encoding="utf-8")
        yield folder


def points_at(finding, lines):
    """Say whether the span of a finding holds any of the line numbers."""
    if not finding["line"]:
        return False
    return any(finding["line"] <= line <= finding["end_line"] for line in lines)


def count_false_alarms(report, title):
    """Count what a report on sound code raised, under names such as "twins with an error"."""
    severities = {finding["severity"] for finding in report["findings"]}
    return Counter(
        {
            title: 1,
            f"{title} with an error": int("error" in severities),
            f"{title} with a warning": int("warning" in severities),
            f"{title} inconclusive": int(report["verdict"] not in ("healthy", "faulty")),
        }
    )
