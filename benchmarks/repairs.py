"""`upslope doctor --diff` on faulty scripts and on their repaired twins.

It prints each patch and suggestion. Whether one is right has to be read: the counts cannot tell.
"""

import argparse
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

CASES = Path(__file__).parent / "repair_cases"


def repaired(script: Path) -> dict:
    """Under a neutral name, with no answer beside it."""
    with TemporaryDirectory() as folder:
        shutil.copy(script, Path(folder, "train.py"))
        words = [sys.executable, "-m", "upslope", "doctor", "train.py", "--diff", "--json"]
        return json.loads(subprocess.run(words, cwd=folder, capture_output=True).stdout)


def show(result: dict) -> None:
    found = [finding["rule"] for finding in result["findings"]]
    left = [finding["rule"] for finding in result["remaining"]]
    print(f"{result['verdict']}: found {found}, repaired {result['fixed']}, left {left}.")
    for finding in result["findings"] + result["remaining"]:
        for error in finding["edit_errors"]:
            print(f"An edit for {finding['rule']} crashed: {error}")
    print(result["patch"], flush=True)
    for suggestion in result["suggestions"]:
        print(f"Suggested for {suggestion['rule']}: {suggestion['risk']}")
        print(suggestion["patch"], flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", type=Path, help="Folders with faulty.py and fixed.py.")
    parser.add_argument("--only", choices=["faulty", "fixed"])
    arguments = parser.parse_args()
    cases = arguments.cases or sorted(CASES.glob("f*"))
    for kind in [arguments.only] if arguments.only else ["faulty", "fixed"]:
        patched = 0
        suggested = 0
        for case in cases:
            started = time.monotonic()
            result = repaired(case / f"{kind}.py")
            print(f"## {case.name}/{kind}.py, {time.monotonic() - started:.0f} s")
            show(result)
            if result["patch"]:
                patched += 1
            elif result["suggestions"]:
                suggested += 1
        print(
            f"Of {len(cases)} {kind}.py, {patched} got a patch and {suggested} only a suggestion."
        )


if __name__ == "__main__":
    main()
