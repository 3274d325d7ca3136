"""The scripts that are stored as diffs, and the helper that reads them."""

import ast
from pathlib import Path

import pytest
from diffs import apply_hunks, read_script

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("folder", ["tests/doctor/scripts", "benchmarks"])
def test_every_diff_applies_and_gives_python(folder):
    diffs = sorted((ROOT / folder).rglob("*.diff"))
    assert diffs
    for diff in diffs:
        ast.parse(read_script(diff), filename=diff)


@pytest.mark.parametrize(
    ("hunks", "expected"),
    [
        (["@@ -1,3 +1,3 @@\n", " a\n", "-b\n", "+B\n", " c\n"], "a\nB\nc\n"),
        (["@@ -1 +0,0 @@\n", "-a\n", "@@ -2,0 +2 @@\n", "+new\n"], "b\nnew\nc\n"),
    ],
)
def test_hunks_apply_with_context_and_without(hunks, expected):
    assert apply_hunks("a\nb\nc\n", hunks) == expected


@pytest.mark.parametrize(
    ("hunks", "message"),
    [
        (["@@ -1 +0,0 @@\n", "-b\n"], "line 1 is not"),
        (["@@ -3,2 +3 @@\n", " c\n", "-d\n"], "line 4 is not"),
        (["@@ -9,0 +10 @@\n", "+new\n"], "out of place"),
        (["@@ -2 +1,0 @@\n", "-b\n", "@@ -1 +0,0 @@\n", "-a\n"], "out of place"),
        (["@@ -1 +1 @@\n", "a\n"], "starts with none"),
    ],
)
def test_a_diff_that_does_not_fit_its_base_is_refused(hunks, message):
    with pytest.raises(ValueError, match=message):
        apply_hunks("a\nb\nc\n", hunks)
