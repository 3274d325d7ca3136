"""`upslope doctor --diff` on faulty scripts and on their repaired twins.

It prints each patch. Whether a patch is right has to be read: the counts cannot tell.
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", type=Path, help="Folders with faulty.py and fixed.py.")
    parser.add_argument("--only", choices=["faulty", "fixed"])
    arguments = parser.parse_args()
    cases = arguments.cases or sorted(CASES.glob("f*"))
    for kind in [arguments.only] if arguments.only else ["faulty", "fixed"]:
        patched = 0
        for case in cases:
            started, result = time.monotonic(), repaired(case / f"{kind}.py")
            found, left = ([f["rule"] for f in result[key]] for key in ("findings", "remaining"))
            print(
                f"## {case.name}/{kind}.py, {time.monotonic() - started:.0f} s: {result['verdict']}"
            )
            print(f"Found {found}, repaired {result['fixed']}, left {left}.")
            print(result["patch"], flush=True)
            patched += bool(result["patch"])
        print(f"Of {len(cases)} {kind}.py, {patched} got a patch.")


if __name__ == "__main__":
    main()
