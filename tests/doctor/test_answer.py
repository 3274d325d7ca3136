"""The answer that a report leads with: from worked learning curves, and from real scripts."""

import json
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from doctor_cases import edited, examined, script
from numpy_scripts import ENV, LEARNER

from upslope.doctor.answer import Answer
from upslope.doctor.conclusion import with_conclusion
from upslope.doctor.curves import Point, plot_as_svg, plot_as_text
from upslope.doctor.diagnosis import judge
from upslope.doctor.evidence import Evidence, weigh
from upslope.doctor.experiments.episodes import Episodes
from upslope.doctor.experiments.explanations import whether_it_learns
from upslope.doctor.experiments.measurements import Measurements
from upslope.doctor.experiments.reference import AgentSettings
from upslope.doctor.locations import Sources
from upslope.doctor.reading import Reading
from upslope.doctor.report import Report
from upslope.doctor.rules import RULES
from upslope.doctor.supervisor.budget import Budget
from upslope.env_experiments.results import Fault, Skip

SETTINGS = {
    "lr": 1e-6,
    "envs": 1,
    "horizon": 5,
    "gamma": 0.9,
    "entropy": 0,
    "normalize_observations": False,
}


def curve(steps, top=20, rise_steps=20_000, seed=0):
    """Return noisy episodes whose mean goes from 20 to `top` within `rise_steps`."""
    ends = np.arange(50, steps + 1, 50)
    means = 20 + (top - 20) * np.minimum(1, ends / rise_steps) ** 2
    noise = np.random.default_rng(seed).normal(0, 8, len(ends))
    return Episodes([50] * len(ends), (means + noise).tolist())


def measured(
    script, reference_top=400, mirror_top=None, has_ended=True, are_measured=True, **others
):
    mirror = []
    if mirror_top:
        mirror = [curve(script.steps, mirror_top, seed=seed) for seed in (3, 4)]
    return Measurements(
        script,
        has_ended,
        random=curve(6000, seed=1),
        reference=curve(200_000, reference_top, seed=2),
        mirror=mirror,
        mirror_settings=AgentSettings("a2c", SETTINGS, are_measured),
        has_searched=True,
        **others,
    )


def concluded(measurements, doubt=None, **faults):
    """Return the report for these curves and faults, which are given as `rule_name=severity`."""
    results = dict.fromkeys(RULES, Skip("", applies=False))
    for name, severity in faults.items():
        results[name.replace("_", "-")] = Fault(name, "", {}, [], severity)
    observed = {"env_steps": 1, "backward_passes": 0, "updates": 0}
    evidence = Evidence(Reading(results, observed, given_doubt=doubt), measurements=measurements)
    weigh(evidence, ignored=())
    judged = judge(results, Sources(Path(), Path(), Path()))
    report = Report(reason=doubt, findings=judged.findings, observed=observed)
    return with_conclusion(report, evidence, "upslope compare", "Examine the env")


def gist(report):
    rules = [finding.rule for finding in report.findings]
    return report.answer.learns, report.answer.area, report.verdict, rules


UNEXPLAINED = ["does-not-learn"]


@pytest.mark.parametrize(
    ("measurements", "expected"),
    [
        (measured(curve(40_000, 380)), ("yes", None, "healthy", [])),
        (measured(curve(40_000, 80), mirror_top=90), ("slowly", "settings", "healthy", [])),
        (measured(curve(40_000, 50), mirror_top=390), ("slowly", "code", "inconclusive", [])),
        (measured(curve(40_000), mirror_top=300), ("no", "code", "faulty", UNEXPLAINED)),
        (measured(curve(40_000), mirror_top=20), ("no", "settings", "faulty", UNEXPLAINED)),
        (
            measured(curve(40_000), mirror_top=20, are_measured=False),
            ("no", "settings", "faulty", UNEXPLAINED),
        ),
        (
            measured(curve(40_000), mirror_top=300, are_measured=False, has_ended=False),
            ("unknown", None, "healthy", []),
        ),
        (
            measured(curve(40_000, top=-50), mirror_top=20, are_measured=False),
            ("no", "code", "faulty", UNEXPLAINED),
        ),
        (measured(curve(40_000)), ("no", "code", "faulty", UNEXPLAINED)),
        (measured(curve(40_000), reference_top=20), ("no", "env", "inconclusive", [])),
        (measured(curve(2000), mirror_top=300), ("no", "length", "healthy", [])),
        (measured(curve(40_000), mirror_top=20, has_ended=False), ("unknown", None, "healthy", [])),
        (measured(curve(150_000), has_ended=False), ("no", "code", "faulty", UNEXPLAINED)),
        (measured(curve(300)), ("unknown", "length", "healthy", [])),
        (
            measured(curve(40_000), reference_top=20, knows_all_actions=False),
            ("no", None, "inconclusive", []),
        ),
        (
            measured(curve(40_000, 380), evaluation=curve(500)),
            ("yes", "evaluation", "faulty", ["evaluation-gap"]),
        ),
    ],
)
def test_the_curves_give_the_area(measurements, expected):
    report = concluded(measurements)
    assert gist(report) == expected
    assert report.answer.scores["script"] == measurements.script.score


def joined(*runs):
    returns = [value for run in runs for value in run.returns]
    return Episodes([50] * len(returns), returns)


def test_a_script_that_learns_and_then_loses_it_is_unstable():
    report = concluded(measured(joined(curve(25_000, 380), curve(15_000))))
    assert (report.answer.area, "unstable" in report.answer.summary) == ("settings", True)


def test_a_script_that_trains_many_agents_in_turn_is_seen_to_learn():
    runs = [curve(2000, 380, rise_steps=1000, seed=seed) for seed in range(50)]
    assert gist(concluded(measured(joined(*runs)))) == ("yes", None, "healthy", [])


def test_a_mirror_with_its_own_critic_does_not_convict_code_that_the_rules_vouch_for():
    slow = measured(curve(40_000, 50), mirror_top=390, is_vouched_for=True)
    assert concluded(slow).answer.area == "code"
    sharing = replace(slow.mirror_settings, script_shares_layers=True)
    assert concluded(replace(slow, mirror_settings=sharing)).answer.area == "settings"


def test_a_slow_script_is_blamed_only_as_far_as_was_measured():
    slow = curve(40_000, 170)
    assert concluded(measured(slow)).answer.area is None
    assert concluded(measured(slow, mirror_top=390)).answer.area == "code"
    assert concluded(measured(slow, mirror_top=170)).answer.area == "settings"
    cut_short = replace(measured(curve(40_000), mirror_top=20), mirror=[curve(500), curve(500)])
    assert "With your settings" not in concluded(cut_short).answer.summary


def test_a_doubt_stays_where_no_reference_vouches_for_the_returns():
    report = concluded(Measurements(curve(40_000, 60), has_ended=True), "No model fits.")
    assert (report.verdict, "Nothing" in report.next_step) == ("inconclusive", False)


def test_a_script_that_stays_at_chance_is_not_said_to_improve():
    improved = [measured(curve(20_000, seed=seed)).improves for seed in range(10, 210)]
    assert sum(improved) == 0


def test_a_warning_becomes_a_note_where_the_script_keeps_up_unless_it_is_the_envs():
    report = concluded(measured(curve(40_000, 380)), step_too_large="warning")
    assert gist(report) == ("yes", None, "healthy", [])
    assert report.notes[0].startswith("step-too-large: ")
    slow = concluded(measured(curve(40_000, 80), mirror_top=90), step_too_large="warning")
    assert gist(slow) == ("slowly", "settings", "faulty", ["step-too-large"])
    for rule, severity in (
        ("reward_favours_ending", "warning"),
        ("env_contract", "warning"),
        ("broadcast", "error"),
    ):
        assert concluded(measured(curve(40_000, 380)), **{rule: severity}).verdict == "faulty"


def test_the_warning_that_the_curves_point_to_comes_first():
    warnings = {"batch_too_small": "warning", "hidden_state": "warning"}
    report = concluded(measured(curve(40_000), reference_top=20), **warnings)
    assert gist(report) == ("no", "env", "faulty", ["hidden-state", "batch-too-small"])
    minor = concluded(measured(curve(40_000), mirror_top=20), truncation="warning")
    assert gist(minor) == ("no", "settings", "faulty", ["does-not-learn", "truncation"])


def test_a_rising_return_with_falling_success_is_the_envs_fault():
    script = curve(40_000, 380)
    for successes, rules in (
        (script.returns, []),
        (script.returns[::-1], ["reward-against-success"]),
    ):
        flagged = replace(script, successes=[value > 200 for value in successes])
        assert gist(concluded(measured(flagged)))[3] == rules


@pytest.mark.parametrize(
    ("reference_top", "area", "rule"),
    [(400, "settings", "does-not-learn"), (20, "env", "reward-never-seen")],
)
def test_a_script_that_is_always_paid_the_same_is_not_blamed_for_its_observations(
    reference_top, area, rule
):
    unpaid = measured(Episodes([50] * 800, [20.0] * 800), reference_top)
    assert gist(concluded(unpaid, observation_unused="error")) == ("no", area, "faulty", [rule])


def test_slow_learning_is_put_down_to_the_settings_only_if_the_rules_clear_the_code():
    glanced = replace(measured(curve(40_000, 150)), has_searched=False)
    assert concluded(glanced).answer.area is None
    assert concluded(replace(glanced, is_vouched_for=True)).answer.area == "settings"


def test_a_late_crash_is_not_healthy_and_a_glance_at_the_reference_proves_nothing():
    crashed = measured(curve(40_000, 380), has_ended=False, failure="it broke", has_crashed=True)
    report = concluded(crashed)
    assert (report.verdict, "it broke" in report.notes[0]) == ("inconclusive", True)
    lucky = Episodes([50] * 800, [value + 9 for value in curve(40_000).returns])
    assert (
        whether_it_learns(Measurements(lucky, random=curve(6000), reference=curve(1000)))
        == "unknown"
    )


def test_learning_clears_a_doubt_and_an_unused_reward():
    report = concluded(measured(curve(40_000, 380)), "No model fits.", reward_unused="error")
    assert (gist(report), report.notes) == (("yes", None, "healthy", []), ["No model fits."])
    blind = concluded(measured(curve(40_000, 80)), observation_unused="error")
    assert gist(blind) == ("slowly", "code", "faulty", ["observation-unused"])
    assert concluded(measured(curve(2000)), "No model fits.").verdict == "inconclusive"


def test_longer_training_is_not_advised_where_the_gradient_fits_no_model(monkeypatch):
    assert "times as long" in concluded(measured(curve(2000))).next_step
    monkeypatch.setattr(Reading, "fits_no_model", True)
    report = concluded(measured(curve(2000)), "No model fits.")
    assert (report.answer.area, "long" in str(report)) == (None, False)


def test_curves_are_drawn_where_their_points_lie():
    curves = {"<a>": [Point(30, 0), Point(60, 9)], "b": [Point(30, 9), Point(60, 9)], "c": []}
    legend, top, *_, bottom, _, steps = plot_as_text(curves)
    assert legend.split() == ["return", "#", "<a>", "o", "b"]
    assert top.partition("|")[2] == f"{'o':>30}{'#':>30}"
    assert (bottom.partition("|")[2], steps.split()) == (f"{'#':>30}", ["0", "60", "env", "steps"])
    svg = ElementTree.fromstring(plot_as_svg(curves))
    assert [line.get("points") for line in svg.iter("polyline")] == [
        "316.0,180.0 576.0,20.0",
        "316.0,20.0 576.0,20.0",
    ]
    assert "<a>" in [text.text for text in svg.iter("text")]
    assert "<svg" not in Report(answer=Answer(), observed={})._repr_html_()


def test_a_script_without_torch_is_measured_beside_a_correct_agent(experiments, command):
    Path("train.py").write_text(LEARNER)
    status, out, _ = command("doctor", "train.py", "--json")
    report = json.loads(out)
    answer = report["answer"]
    assert (status, report["verdict"], answer["learns"], answer["area"]) == (
        0,
        "healthy",
        "yes",
        None,
    )
    scores = answer["scores"]
    assert (scores["steps"], scores["random"]) == (6000, pytest.approx(5, abs=0.3))
    assert min(scores["script"], scores["reference"]) > 6
    assert {"reward-unused", "observation-unused"} <= {
        check["rule"] for check in report["verified"]
    }


def test_a_script_that_no_rule_explains_leads_with_the_answer_and_three_curves(experiments):
    report = examined(edited(LEARNER, "weights += ", "weights -= "))
    assert gist(report) == ("no", "code", "faulty", UNEXPLAINED)
    text = str(report)
    assert text.startswith("Answer: The script does not learn. After its whole run of 6,000 steps")
    assert text.index("# your script   o a correct PPO   . random play") < text.index("\nNext: ")
    assert text.index("\nNext: ") < text.index("\nwarning[does-not-learn]")
    assert report._repr_html_().count("<polyline") == 3


@pytest.mark.long
def test_a_run_that_is_only_too_short_stays_healthy(experiments):
    Path("walk.py").write_text(script("walk"))
    report = examined(script("correct/weights_by_hand"))
    assert (report.verdict, report.answer.area) == ("healthy", "length")
    assert report.next_step.startswith("Train at least ")


def test_an_unused_reward_is_placed_at_the_step(experiments):
    text = edited(LEARNER, "weights += ", "weights + ", "np.zeros(2)", "np.array([0.1, 0])")
    [finding] = examined(text, ignore=["does-not-learn"]).findings
    assert (finding.rule, finding.severity, finding.area) == ("reward-unused", "error", "code")
    assert "env.step(action)" in finding.focus_text


def test_a_reward_that_counts_only_when_it_is_huge_puts_the_cause_in_the_settings(experiments):
    report = examined(edited(LEARNER, "0.1 *", "1e-11 *"), ignore=["does-not-learn"])
    first = report.findings[0]
    assert (first.rule, first.area, report.answer.area) == ("reward-unused", "settings", "settings")


@pytest.mark.long
def test_the_scripts_measured_settings_put_the_cause_in_them(experiments):
    training = """\
import torch
policy = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
torch.nn.init.zeros_(policy[2].weight)
optimizer = torch.optim.Adam(policy.parameters(), 2e-6)
for update in range(30):
    states, actions, returns = [], [], []
    for episode in range(20):
        state, done, rewards = env.reset(), False, []
        while not done:
            states.append(torch.tensor(state, dtype=torch.float32))
            actions.append(torch.multinomial(policy(states[-1]).softmax(-1), 1).item())
            state, reward, done, _ = env.step(actions[-1])
            rewards.append(reward)
        returns += [sum(0.8**k * r for k, r in enumerate(rewards[t:])) for t in range(10)]
    log_probs = policy(torch.stack(states)).log_softmax(-1)[range(200), actions]
    optimizer.zero_grad()
    (-log_probs * torch.tensor(returns)).mean().backward()
    optimizer.step()
"""
    report = examined(
        ENV + training, ignore=["step-too-small", "reward-unused", "observation-unused"]
    )
    assert gist(report) == ("no", "settings", "faulty", UNEXPLAINED)
    assert "With your settings, a correct REINFORCE" in report.answer.summary
    assert "200 steps for each update, learning rate 2e-06, discount 0.8" in report.next_step


def test_a_slow_env_gets_a_report_that_says_what_was_skipped(experiments):
    slow = edited(LEARNER, "self.age += 1", "self.age += 1; __import__('time').sleep(0.5)")
    report = examined(slow, budget=Budget(seconds=2))
    assert (report.answer.learns, report.verdict) == ("unknown", "inconclusive")
    assert "The reference run was skipped, because the script is too slow" in " ".join(report.notes)
    assert "reward-unused" in [check.rule for check in report.not_checked if check.applies]
