"""A run's metrics, which are one row for each update, with its "step" and its "seconds"."""

import json
from pathlib import Path


def read_metrics(folder):
    """Return the rows that a run has written to its folder so far, leaving out half a line."""
    try:
        text = Path(folder, "metrics.jsonl").read_text()
    except FileNotFoundError:
        return []
    whole_lines = text.split("\n")[:-1]
    return [json.loads(line) for line in whole_lines]


def speed_after_first_update(rows):
    """Return the steps a second from the first row to the last, which leaves out start-up."""
    steps = rows[-1]["step"] - rows[0]["step"]
    seconds = rows[-1]["seconds"] - rows[0]["seconds"]
    return steps / seconds
