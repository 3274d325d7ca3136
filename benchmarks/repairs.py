"""Run `upslope doctor --diff` on faulty scripts and on their repaired twins.

It prints each patch and suggestion. Whether one is right has to be read: the counts cannot tell.
cases.py describes the folder of a case.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

from cases import cases_in, isolated

VERSIONS = ["faulty", "fixed"]


def repair(case, version):
    """Return what `doctor --diff` reports for one version of a case."""
    command = [sys.executable, "-m", "upslope", "doctor", "train.py", "--diff", "--json"]
    with isolated(case, version, "train.py") as folder:
        return json.loads(subprocess.run(command, cwd=folder, capture_output=True).stdout)


def print_result(result):
    """Print which rules were found and repaired, then the patch, and then each suggestion."""
    before = [finding["rule"] for finding in result["findings"]]
    after = [finding["rule"] for finding in result["remaining"]]
    print(f"{result['verdict']}: found {before}, repaired {result['fixed']}, left {after}.")
    for finding in result["findings"] + result["remaining"]:
        for error in finding["edit_errors"]:
            print(f"An edit for {finding['rule']} crashed: {error}")
    print(result["patch"], flush=True)
    for suggestion in result["suggestions"]:
        print(f"Suggested for {suggestion['rule']}: {suggestion['risk']}")
        print(suggestion["patch"], flush=True)


def repair_all(cases, version):
    """Print the result for one version of every case, and how many got a patch."""
    patched = 0
    suggested = 0
    for case in cases:
        started = time.monotonic()
        result = repair(case, version)
        print(f"## {case.name}/{version}.py, {time.monotonic() - started:.0f} s")
        print_result(result)
        if result["patch"]:
            patched += 1
        elif result["suggestions"]:
            suggested += 1
    print(f"Of {len(cases)} {version}.py, {patched} got a patch and {suggested} only a suggestion.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", type=Path, help="Folders of cases. [repair_cases/*]")
    parser.add_argument("--only", choices=VERSIONS)
    arguments = parser.parse_args()
    cases = arguments.cases or cases_in("repair_cases")
    for version in VERSIONS:
        if arguments.only in (None, version):
            repair_all(cases, version)


if __name__ == "__main__":
    main()
