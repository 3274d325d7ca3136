"""What today's code gives, so that a change that was meant to alter nothing can be checked.

After a change that is meant to alter it, run `make pin` and read the diff of `tests/pins/`.
"""

import json
import os
import re
import tempfile
import warnings
from functools import cache
from pathlib import Path

import pinned_runs
from doctor_cases import script_names
from recorded_scripts import RecordedScripts

TESTS = Path(__file__).resolve().parents[1]


@cache
def pinned(kind):
    return json.loads((TESTS / f"pins/{kind}.json").read_text())


def outline(report):
    """Keep those parts of a report that do not depend on the CPU's rounding."""
    findings = []
    for finding in report.findings:
        message = re.sub(r"\d[\d.,]*", "N", finding.message)
        findings.append(f"{finding.severity}[{finding.rule}] line {finding.focus}: {message}")
        if finding.edit:
            findings.append(re.sub(r"\d[\d.e-]*", "N", finding.edit))
    return {"verdict": report.verdict, "findings": findings}


def passed_rules(report):
    return " ".join(passed.rule for passed in report.verified)


def write_pins():
    warnings.simplefilter("ignore")
    os.chdir(tempfile.mkdtemp())
    print("Training the pinned runs.")
    weights = {}
    for name in pinned_runs.RUNS:
        weights[name] = pinned_runs.projections(pinned_runs.trained_weights(name))

    recorded = RecordedScripts(TESTS.parent / ".pytest_cache/d/traces")
    names = [name for name in script_names() if "/" in name]
    print("Recording new scripts. After a change to the recorder, all of them take two minutes.")
    recorded.record(names)
    print("Running the rules.")
    reports = {}
    passes = {}
    for name in names:
        report = recorded.report(recorded.traces(name))
        reports[name] = outline(report)
        passes[name] = passed_rules(report)

    for kind, values in ("weights", weights), ("reports", reports), ("passes", passes):
        (TESTS / f"pins/{kind}.json").write_text(json.dumps(values, indent=1) + "\n")


if __name__ == "__main__":
    write_pins()
