"""Read scripts that are stored as diffs, for the doctor's tests and for the benchmarks.

A script is either a whole `.py` file or a `.diff` file in the unified format. The `---` line of a
diff names the script that it changes, relative to the diff's own folder. That may be a diff too.

To print a script whole:

    python tests/helpers/diffs.py tests/doctor/scripts/clip/faulty.diff

To run it, put `tests/doctor/scripts/walk.py` beside it. That is the env that the scripts import.

To add or change one, edit that output, and store its difference from the base:

    cd tests/doctor/scripts/clip
    diff -U1 -L ../bases/ppo.py -L faulty.py ../bases/ppo.py ~/edited.py > faulty.diff
"""

import re
import sys
from pathlib import Path

# As in "@@ -12,3 +12,4 @@": the hunk's first line in the base, and how many lines it covers there.
HUNK_HEADER = re.compile(r"@@ -(?P<start>\d+)(,(?P<count>\d+))? \+\d+(,\d+)? @@")


def read_script(path):
    """Return the whole text of the script in a `.py` file or a `.diff` file."""
    text = path.read_text(encoding="utf-8")
    if path.suffix != ".diff":
        return text
    base_header, _, *hunk_lines = text.splitlines(keepends=True)
    base_name = base_header.split()[1]
    base = read_script(path.parent / base_name)
    try:
        return apply_hunks(base, hunk_lines)
    except ValueError as error:
        raise ValueError(f"{path} does not apply to {base_name}: {error}") from None


def apply_hunks(base, hunk_lines):
    """Return the text `base` as changed by the lines of a diff that follow its `+++` line.

    Unlike `patch`, this never looks for a hunk elsewhere. It raises `ValueError` unless each line
    that the diff keeps or removes is at the very place that the diff says.
    """
    base_lines = base.splitlines(keepends=True)
    new_lines = []
    position = 0  # How many of the base's lines have been copied or removed.
    for line in hunk_lines:
        header = HUNK_HEADER.match(line)
        if header:
            start = int(header["start"])
            if header["count"] != "0":  # A hunk that only adds names the line before itself.
                start -= 1
            if not position <= start <= len(base_lines):
                raise ValueError(f"{header[0]} is out of place")
            new_lines += base_lines[position:start]
            position = start
        elif line.startswith("+"):
            new_lines.append(line[1:])
        elif line.startswith((" ", "-")):
            if position == len(base_lines) or base_lines[position] != line[1:]:
                raise ValueError(f"line {position + 1} is not {line[1:]!r}")
            if line.startswith(" "):
                new_lines.append(line[1:])
            position += 1
        else:
            raise ValueError(f"{line!r} starts with none of '@@', '+', '-' and ' '")
    return "".join(new_lines + base_lines[position:])


if __name__ == "__main__":
    print(read_script(Path(sys.argv[1])), end="")
