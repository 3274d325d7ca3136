import ast
import json
import os
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]


def test_the_wheel_trains_even_where_no_cache_can_be_written():
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path.cwd()]
    subprocess.run(build, cwd=ROOT, check=True)
    with zipfile.ZipFile(next(Path().glob("*.whl"))) as wheel:
        wheel.extractall("site")
    assert Path("site/upslope/py.typed").exists()
    # A file where a folder is needed stops any user, root included.
    blocked = Path("site/upslope/backends/numba/__pycache__").absolute()
    blocked.touch()
    homes = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocked))

    result = subprocess.run(
        [sys.executable, "-m", "upslope", "train", "ppo", "CartPole-v1", "--steps=3e4", "--json"],
        env={**os.environ, **homes, "PYTHONPATH": "site"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert result.stderr.count("Compiling the fused learner") == 1
    assert json.loads(result.stdout)["return"] > 100


@pytest.mark.parametrize(
    ("name", "version"),
    [("tensorboard", "2.16.1"), ("tensorboard", "2.17.0"), ("google-crc32c", "1.6.0")],
)
def test_releases_that_are_known_to_do_harm_are_ruled_out(name, version):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    needs = project["dependencies"] + project["optional-dependencies"]["tensorboard"]
    ranges = {need.name: need.specifier for need in map(Requirement, needs)}
    assert version not in ranges[name]


def names_imported_from_the_package(tree):
    """Run a module's `from upslope... import` statements, and return what they define."""
    names = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("upslope"):
            exec(ast.unparse(node), {}, names)
    return names


def attributes_used(tree):
    """Yield an owner and a name for each `owner.name`, and each `(owner, "name")` to be timed."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(ast.Name(owner), name):
                yield owner, name
            case ast.Tuple([ast.Name(owner), ast.Constant(str(name))]):
                yield owner, name


def test_what_the_benchmarks_use_of_the_package_exists():
    """They are too long to run here, and reach past the public interface."""
    checked = 0
    for benchmark in sorted(ROOT.glob("benchmarks/*.py")):
        tree = ast.parse(benchmark.read_text(encoding="utf-8"))
        imported = names_imported_from_the_package(tree)
        for owner, name in attributes_used(tree):
            if owner in imported:
                assert name in dir(imported[owner]), f"{benchmark.name} uses {owner}.{name}"
                checked += 1
    assert checked
