"""The docs' examples run, their tables are the code's, and their links resolve."""

import re
import shlex
import tomllib
from pathlib import Path

import pytest
from tiny_envs import TAXI

import upslope
from upslope import PPO, Error
from upslope.algorithm import loop
from upslope.cli.main import main
from upslope.config.algorithms import ALGORITHMS
from upslope.config.run import RunConfig
from upslope.tuning.search import DEFAULT_SEARCH

ROOT = Path(__file__).parents[1]


FENCED_BLOCK = re.compile(r"^```.*?^```$", re.DOTALL | re.MULTILINE)


def anchor_of(heading):
    """Return the anchor that GitHub gives a heading."""
    return re.sub(r"[^\w -]", "", heading.strip().lower()).replace(" ", "-")


def page(name):
    """Return a file's text, or for `file.md#anchor`, that of one second-level section."""
    path, _, anchor = name.partition("#")
    text = (ROOT / path).read_text(encoding="utf-8")
    if not anchor:
        return text
    sections = {anchor_of(section.splitlines()[0]): section for section in text.split("\n## ")}
    return sections[anchor]


def prose(name):
    return FENCED_BLOCK.sub("", page(name))


def blocks(name, language):
    found = re.findall(f"```{language}\n(.*?)```", page(name), re.DOTALL)
    assert found
    return found


def test_every_relative_link_and_anchor_resolves():
    links = []
    for source in [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r'(?:\]\(|src=")([^)"]+)', prose(str(source))):
            if "://" not in target:
                links.append((source, target))
    assert len(links) > 100

    broken = []
    for source, target in links:
        name, _, anchor = target.partition("#")
        path = source.parent / (name or source.name)
        if not path.exists():
            broken.append(f"{source.name}: {target}")
        elif anchor:
            headings = re.findall(r"(?m)^#+ (.*)", prose(str(path)))
            if anchor not in [anchor_of(heading) for heading in headings]:
                broken.append(f"{source.name}: {target}")
    assert broken == []


def test_the_table_of_extras_lists_those_for_users():
    extras = tomllib.loads(page("pyproject.toml"))["project"]["optional-dependencies"]
    listed = re.findall(r"(?m)^\| `(\w+)` \|", page("docs/usage.md#installing"))
    assert set(listed) == set(extras) - {"bench", "dev", "peers"}


def test_every_setting_is_listed_with_its_description_and_defaults():
    lines = page("docs/settings.md#every-setting").splitlines()
    rows = [line for line in lines if line.startswith("| `")]
    fields = {
        name: field for kind in ALGORITHMS.values() for name, field in kind.model_fields.items()
    }
    expected = [
        f"| `{name}` | {field.default} | {field.description} |"
        for name, field in RunConfig.model_fields.items()
        if field.description
    ]
    for name, field in fields.items():
        defaults = (getattr(kind(), name, "") for kind in ALGORITHMS.values())
        expected.append(f"| `{name}` | {' | '.join(map(str, defaults))} | {field.description} |")
    assert rows == expected


@pytest.mark.parametrize(
    "name",
    [
        "README.md",
        "docs/usage.md#python",
        "docs/envs.md",
        "docs/runs.md",
        "docs/settings.md",
        "docs/policies.md#acting",
        "docs/policies.md#your-own-network",
        "docs/results.md",
    ],
)
def test_python_examples_run(name, capsys):
    for block in blocks(name, "python"):
        exec(block, {})
    assert re.search(r"\d", capsys.readouterr().out)


def test_each_name_from_another_library_gets_an_error_that_gives_ours(command):
    section = page("docs/settings.md#coming-from-stable-baselines3-or-cleanrl")
    lines = section.partition("###")[0].splitlines()
    rows = [line.split("|")[1:4] for line in lines if "| `" in line]
    pairs = [
        (theirs, ours.strip(" `"))
        for *others, ours in rows
        for theirs in re.findall("`([a-z_]+)`", "".join(others))
        if theirs not in {*PPO.model_fields, *RunConfig.model_fields}
    ]
    assert len(pairs) > 20
    for theirs, ours in pairs:
        with pytest.raises(Error, match=f"use '{ours}'"):
            PPO(**{theirs: 1})
        Path("config.toml").write_text(f"{theirs} = 1")
        assert (
            f"use '{ours}'" in command("train", "ppo", "CartPole-v1", "--config", "config.toml")[2]
        )
        flag = f"--{theirs.replace('_', '-')}"
        assert (
            f"use --{ours.replace('_', '-')}."
            in command("train", "ppo", "CartPole-v1", flag, "1")[2]
        )


def test_a_setting_that_we_lack_is_called_unsupported(command):
    with pytest.raises(Error, match=r"no setting 'use_sde'\. It is unsupported"):
        PPO(use_sde=True)
    assert "unsupported" in command("train", "ppo", "CartPole-v1", "--clip-range-vf=1")[2]


def test_the_export_example_picks_a_legal_action():
    section = "docs/policies.md#exporting-to-onnx"
    shell, python = (blocks(section, kind)[0] for kind in ("sh", "python"))
    for line in shell.replace("Taxi-v4", TAXI).splitlines():
        assert main(shlex.split(line.replace("--out", "--steps=1 --out"))[1:]) == 0
    exec(python.replace("Taxi-v4", TAXI), names := {})
    assert names["info"]["action_mask"][names["actions"][0]]


def test_the_default_searches_shown_are_the_codes():
    for name, words in DEFAULT_SEARCH.items():
        assert f"| {ALGORITHMS[name].__name__} | `{' '.join(words)}` |" in page(
            "docs/settings.md#tuning"
        )


def test_the_example_of_reading_a_run_finds_its_returns():
    run = upslope.train("CartPole-v1", steps=2000, out="runs/pole")
    exec(blocks("docs/files.md", "python")[0], names := {})
    assert names["returns"] == [row["return"] for row in run.metrics]


def test_the_config_example_trains():
    Path("config.toml").write_text(blocks("docs/settings.md", "toml")[0])
    assert main(["train", "--config", "config.toml", "--steps", "1"]) == 0


def test_the_thermostat_example_learns_to_hold_the_temperature(capsys):
    command = re.search("upslope (train .*)", page("examples/thermostat.py"))[1]
    words = [word.replace("examples/", f"{ROOT}/examples/") for word in shlex.split(command)]
    assert main([*words, "--out", "run"]) == main(["eval", "run"]) == 0
    # A mean error under half a degree, over 100 steps.
    assert float(re.search(r"(\S+) ±", capsys.readouterr().out)[1]) > -50


@pytest.mark.long
def test_the_walkthrough_runs_from_check_to_onnx(command):
    """As typed, but with less work in each command."""
    walkthrough = "docs/usage.md#from-an-env-to-a-deployed-policy"
    less = {
        "check": ["--no-train"],
        "train": ["--steps=5e3"],
        "tune": ["--steps=2e3", "--trials=3", "--confirm=2", "--jobs=1", "--eval-episodes=2"],
        "eval": ["--episodes=5"],
    }
    Path("examples").symlink_to(ROOT / "examples")
    lines = "".join(blocks(walkthrough, "sh")).replace("\\\n", "").splitlines()
    printed = {}
    for _, name, *words in (shlex.split(line, comments=True) for line in lines):
        status, printed[name], errors = command(name, *words, *less.get(name, []))
        assert status == 0, errors
    assert list(printed) == ["check", "train", "eval", "tune", "report", "export"]
    assert re.search(r"info/fill_rate: \S+ against 0\.9\d+: .* 95% interval", printed["eval"])
    assert "reorder" in Path("runs/tuned/report.html").read_text()
    exec(blocks(walkthrough, "python")[0], names := {})
    seen = {key: value[0] for key, value in names["inputs"].items() if key != "mask"}
    policy = upslope.load("runs/tuned")
    expected = policy.act(dict(zip(["stock", "due", "demand"], seen.values(), strict=True)))
    assert [names["supplier"][0], names["units"][0]] == [expected["supplier"], expected["units"]]


def test_the_inventory_example_learns_to_make_a_profit(command):
    env = f"{ROOT}/examples/inventory.py:Shop"
    assert command("train", "ppo", env, "--steps=5e4", "--out=run")[0] == 0
    # Selling all of the mean demand, with no cost but that of the goods, would earn 1,350.
    assert float(re.search(r"(\S+) ±", command("eval", "run")[1])[1]) > 700


@pytest.mark.parametrize(
    "name", ["ppo", "reinforce", pytest.param("routing", marks=pytest.mark.long), "angles", "pong"]
)
@pytest.mark.sampled
def test_the_diagnoses_shown_are_the_doctors_own(name, capsys, monkeypatch):
    shown = blocks("README.md", "console") + blocks("docs/troubleshooting.md", "console")
    script = f"examples/faulty/{name}.py"
    monkeypatch.chdir(ROOT)
    # A3C's workers race, so it takes the shown command's many updates to see the same each time.
    updates = {"pong": 2, "routing": 120}.get(name, 8)
    assert main(["doctor", "--copy-mb=1", f"--updates={updates}", "--seconds=300", script]) == 1
    report = capsys.readouterr().out
    heads = [re.findall(r"(?m)^ *(\w+\[[\w-]+\]):.*\n *(-->.*)", text) for text in [report, *shown]]
    ours = [each for each, text in zip(heads[1:], shown, strict=True) if script in text]
    assert ours
    assert all(each[0] == heads[0][0] and set(each) <= set(heads[0]) for each in ours)


def test_the_loops_docstring_gives_ppos_defaults():
    text = " ".join(loop.__doc__.split())
    sizes = "{horizon} steps of {envs} envs, and it gets {epochs} epochs of {minibatches} "
    assert sizes.format(**dict(PPO())) in text


def test_the_env_check_shown_is_the_commands_own(command, monkeypatch):
    monkeypatch.chdir(ROOT)
    status, report, _ = command("check", "examples/faulty/reach_env.py:Reach", "--no-train")
    assert status == 1
    for name in "README.md", "docs/troubleshooting.md":
        [shown] = [each for each in blocks(name, "console") if "upslope check" in each]
        assert set(shown.splitlines()[1:]) <= set(report.splitlines())
