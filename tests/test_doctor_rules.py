"""The rules, on recorded traces. One supervised process records every script, in a fork each."""

import sys
from pathlib import Path

import pytest
from patients import CASES, LOG_PROBS, PROBS, STYLES, ppo, reinforce

from upslope.doctor.analysis.trace import read
from upslope.doctor.diagnosis import diagnose
from upslope.doctor.locations import Sources
from upslope.doctor.rules import RULES
from upslope.doctor.supervisor import process

MISTAKES = {
    "entropy-sign": ("wrong-sign", ppo("- 0.02 * dist", "!+ 0.02 * dist")),
    "ratio-always-one": ("ratio", ppo("- old[i]", "!- dist.log_prob(a[i]).detach()")),
    "ratio-inverted": (
        "ratio",
        ppo("dist.log_prob(a[i]) - old[i]", "!old[i] - dist.log_prob(a[i])"),
    ),
    "every-action-of-every-row": (
        "broadcast",
        reinforce(LOG_PROBS, f"!{PROBS}.log()[:, torch.stack(actions)]"),
    ),
    "clip-range": ("clip", ppo("clamp(0.9, 1.1)", "!clamp(-0.1, 0.1)")),
    "mask-inverted": ("episode-boundary", ppo("(1 - dead)", "!over", "(1 - over[t])", "over[t]")),
    "running-score": (
        "returns-misaligned",
        reinforce("rewards.append(reward)", "!rewards.append(reward + sum(rewards[-1:]))"),
    ),
    "state-kept": ("stale-observation", reinforce("state, reward, term", "!_, reward, term")),
    "zeroed-too-late": (
        "not-optimized",
        reinforce("    optimizer.step()", "!    optimizer.zero_grad()\n    optimizer.step()"),
    ),
    "target-graph": (
        "advantage-grad",
        ppo("targets[i])", "!r[i] + 0.95 * critic(s2[i]) * (1 - dead[i]))"),
    ),
    "numpy-nan": (
        "non-finite",
        reinforce(
            "returns += sums",
            "!returns += list(np.sqrt(sums))",
            "actor(x))",
            "actor(x), validate_args=False)",
        ),
    ),
}
OTHERS = {
    "supervised": "import torch\nnet = torch.nn.Linear(2, 1)\nnet(torch.ones(2)).sum().backward()",
    "q-learning": reinforce(
        *("policy(torch.tensor(state)).sample()", "actor(torch.tensor(state)).argmax()"),
        *(
            "policy(torch.tensor(np.array(states))).log_prob(",
            "actor(torch.tensor(np.array(states))).gather(1, ",
        ),
        *("torch.stack(actions))", "torch.stack(actions)[:, None])[:, 0]"),
        *("-(log_probs * weights).mean()", "F.mse_loss(log_probs, weights)"),
    ),
    "dropout-in-ppo": ppo("nn.Tanh(), nn.Linear(16, 3)", "nn.Dropout(0.5), nn.Linear(16, 3)"),
    "one-update": reinforce("range(7)", "range(1)"),
    "unknown-weights": reinforce(
        "returns).float()", "returns).float() + 0.1 * torch.randn(len(returns))"
    ),
}
SCRIPTS = {
    **{f"{rule}-faulty": faulty for rule, (faulty, _) in CASES.items()},
    **{f"{rule}-healthy": healthy for rule, (_, healthy) in CASES.items()},
    **{name: script for name, (_, script) in MISTAKES.items()},
    **STYLES,
    **OTHERS,
}
DRIVER = """
import os, runpy, sys, gymnasium, torch, upslope_recorder.recording as recording
torch.set_num_threads(1)
torch.optim.Adam([torch.zeros(1, requires_grad=True)])  # Slow only the first time.
for count, name in enumerate(sys.argv[1:]):
    if count >= 2:
        os.wait()
    if os.fork() == 0:
        os.mkdir(name)
        recording.SETTINGS["traces"] = name
        try:
            runpy.run_path(os.path.abspath(name + ".py"))
        finally:
            os._exit(0)
os.wait(), os.wait()
"""


@pytest.fixture(scope="module")
def examined(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("patients").resolve()
    copy = scratch / "copy"
    copy.mkdir()
    for name, script in SCRIPTS.items():
        (copy / f"{name}.py").write_text(script)
    places = {"folder": str(tmp_path_factory.mktemp("original")), "copy": str(copy)}
    settings = places | {"imports_gym": False, "four_values": False}
    command = [sys.executable, "-c", DRIVER, *SCRIPTS]
    ending = process.run(command, copy, scratch, process.Budget(600, 1000), settings)
    assert ending.status == 0, ending.stderr

    def examine(name):
        traces = [read(file) for file in sorted((copy / name).glob("*.trace"))]
        assert not [trouble for trace in traces for trouble in trace.troubles]
        return diagnose(traces, Sources(copy, Path()))

    return examine


def assert_named_and_placed(report, rule):
    assert report.verdict == "faulty"
    assert "failed" not in str(report.not_checked)
    first = report.findings[0]
    assert first.rule == rule
    assert any("# here" in line for line in first.place.excerpt), first.place
    assert first.place.end_line - first.place.line < 8


def test_every_rule_has_fixtures():
    assert set(CASES) == set(RULES)


@pytest.mark.parametrize("rule", CASES)
def test_a_fault_ranks_first_at_its_line(examined, rule):
    assert_named_and_placed(examined(f"{rule}-faulty"), rule)


@pytest.mark.parametrize("rule", CASES)
def test_a_near_miss_is_healthy(examined, rule):
    report = examined(f"{rule}-healthy")
    assert (report.findings, report.reason, report.verdict) == ([], None, "healthy")


@pytest.mark.parametrize("name", MISTAKES)
def test_other_forms_of_a_fault_are_found(examined, name):
    assert_named_and_placed(examined(name), MISTAKES[name][0])


@pytest.mark.parametrize("name", STYLES)
def test_the_discount_is_recovered_however_a_script_is_written(examined, name):
    report = examined(name)
    assert (report.findings, report.reason, report.verdict) == ([], None, "healthy")
    assert report.recovered["gamma"] == pytest.approx(0.9, abs=1e-3)


def test_the_settings_of_ppo_are_recovered(examined):
    recovered = examined("unused-critic-healthy").recovered
    assert (recovered["gamma"], recovered["lambda"]) == (0.95, 0.8)
    assert (recovered["entropy_weight"], recovered["clip"]) == (0.02, [0.9, 1.1])


def test_a_missing_entropy_term_and_shaped_rewards_are_reported(examined):
    recovered = examined("returns-misaligned-healthy").recovered
    assert (recovered["entropy_weight"], recovered["shaped_rewards"]) == (0, True)


def test_a_consequence_follows_its_cause(examined):
    noisy = examined("dropout-in-ppo").findings
    assert [(f.rule, f.caused_by) for f in noisy] == [
        ("train-mode-noise", None),
        ("ratio", "train-mode-noise"),
    ]


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("supervised", "stepped no env"),
        ("q-learning", "no policy gradient"),
        ("one-update", "Fewer than two updates"),
        ("unknown-weights", "fit no model"),
    ],
)
def test_what_cannot_be_verified_is_never_healthy(examined, name, reason):
    report = examined(name)
    assert (report.verdict, report.findings) == ("inconclusive", [])
    assert reason in report.reason
