"""Proving patches by reruns, `--diff`, `--fix` and `--compare`."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from doctor_cases import FAULTY, edited, script

from upslope.doctor.examination import Examination
from upslope.doctor.experiments import side_by_side
from upslope.doctor.experiments.comparison import Played
from upslope.doctor.experiments.episodes import Episodes
from upslope.doctor.findings import Finding
from upslope.doctor.patch import FileChange, Patch
from upslope.doctor.repair import repair
from upslope.doctor.report import NotChecked, Report, Verified

FILE = Path("train.py")


def finding(rule, *versions, message="", caused_by=None, risk=None):
    patches = []
    for version in versions:
        patches.append(Patch({FILE: FileChange(b"", version.encode(), "train.py")}, version, risk))
    texts = dict.fromkeys(["measured", "why", "fix"], "advice")
    return Finding(
        rule=rule,
        severity="error",
        message=message,
        evidence={},
        patches=patches,
        caused_by=caused_by,
        **texts,
    )


def report(*findings, passed=(), **more):
    verified = [Verified(rule, "", "it holds", {}) for rule in passed]
    return Report(findings=list(findings), verified=verified, **{"observed": {"updates": 5}} | more)


def repaired(first, **reruns):
    """Each rerun's report, by the text that the file has then."""
    found = repair(first, lambda contents: reruns[contents[FILE].decode()])
    return found, found.patch.contents.get(FILE, b"").decode()


@pytest.mark.parametrize(
    ("rerun", "reason"),
    [
        (report(finding("broadcast")), "the finding stayed"),
        (report(passed=["broadcast"], crash="Traceback"), "crashed"),
        (report(passed=["broadcast"], observed={"updates": 0}), "too few updates"),
        (report(not_checked=[NotChecked("broadcast", "", True)]), "could no longer be checked"),
        (report(not_checked=[NotChecked("broadcast", "", False)]), "could no longer be checked"),
        (report(finding("clip"), passed=["broadcast"]), "brought clip"),
    ],
)
def test_an_edit_that_fails_is_never_offered_and_the_next_is_tried(rerun, reason):
    found, text = repaired(report(finding("broadcast", "bad"), passed=["clip"]), bad=rerun)
    assert (text, found.fixed, found.as_json()["patch"]) == ("", [], "")
    assert f"{reason}. advice" in " ".join(str(found).split())
    first = report(finding("broadcast", "bad", "good"), passed=["clip"])
    found, text = repaired(first, bad=rerun, good=report(passed=["broadcast"]))
    assert (text, found.fixed) == ("good", ["broadcast"])


def test_an_edit_after_which_the_returns_fit_no_model_is_turned_down():
    first = report(finding("broadcast", "bad"), recovered={"residual": 0})
    assert repaired(first, bad=report(passed=["broadcast"]))[1] == ""


def test_a_guess_at_a_sum_may_not_trade_one_mistake_for_another():
    rerun = report(replace(finding("truncation"), severity="warning"), passed=["episode-boundary"])
    assert repaired(report(finding("episode-boundary", "bad")), bad=rerun)[1] == ""


def test_it_goes_round_for_a_hidden_fault_and_leaves_a_consequence_to_its_cause():
    first = report(finding("step-too-large", "slow", caused_by="clip"), finding("clip", "one"))
    found, text = repaired(
        first,
        one=report(finding("ratio", "two"), passed=["clip", "step-too-large"]),
        two=report(passed=["clip", "step-too-large", "ratio"]),
    )
    assert (text, found.fixed) == ("two", ["step-too-large", "clip", "ratio"])


def test_a_finding_that_only_drops_out_of_sight_is_not_called_repaired():
    first = report(finding("clip", "one"), finding("single-frame"))
    found, _ = repaired(first, one=report(passed=["clip"]))
    assert (found.fixed, found.unsettled) == (["clip"], ["single-frame"])
    assert "healthy" not in str(found)


@pytest.mark.parametrize(("last", "text"), [(report(passed=["broadcast"]), "two"), (None, "")])
def test_one_rules_two_places_are_mended_together_or_not_at_all(last, text):
    second = report(finding("broadcast", "two", message="elsewhere"))
    assert repaired(report(finding("broadcast", "one")), one=second, two=last or second)[1] == text


def test_a_rule_is_repaired_only_if_it_passes_with_the_whole_patch():
    found, text = repaired(
        report(finding("clip", "one")),
        one=report(finding("ratio", "two"), finding("truncation"), passed=["clip"]),
        two=report(passed=["ratio"]),
    )
    assert (text, found.fixed, found.unsettled) == ("two", ["ratio"], ["clip", "truncation"])
    assert "healthy" not in str(found)


def test_healthy_is_said_only_of_the_rerun():
    found, _ = repaired(report(finding("clip", "one")), one=report(passed=["clip"]))
    assert "With the patch: healthy in the 5 updates of the rerun." in str(found)


def test_an_edit_that_crashed_is_not_passed_off_as_no_edit():
    crashed = replace(finding("clip"), edit_errors=["KeyError()"])
    for text in str(crashed), str(repaired(report(crashed))[0]):
        assert "crashed, which is a bug in Upslope: KeyError()" in text


def test_two_places_are_only_suggested_if_the_edit_to_either_is_unsafe():
    second = report(finding("broadcast", "two", message="elsewhere", risk="It may harm."))
    first = report(finding("broadcast", "one"))
    found, text = repaired(first, one=second, two=report(passed=["broadcast"]))
    assert (text, found.suggestions["broadcast"].contents) == ("", {FILE: b"two"})


def test_fix_writes_the_safe_edit_and_only_shows_the_unsafe_one(command, monkeypatch):
    unsafe = finding("stale-data", "both\n", risk="It may harm.")
    reruns = {
        b"safe\n": report(unsafe, passed=["clip"]),
        b"both\n": report(passed=["clip", "stale-data"]),
    }
    monkeypatch.setattr(Examination, "report", lambda _: report(unsafe, finding("clip", "safe\n")))
    monkeypatch.setattr(Examination, "report_with", lambda _, contents: reruns[contents[FILE]])
    FILE.write_bytes(b"")
    result = json.loads(command("doctor", "train.py", "--diff", "--json")[1])
    diff = "--- train.py\n+++ train.py\n@@ -1 +1 @@\n-safe\n+both\n"
    assert result["suggestions"] == [{"rule": "stale-data", "patch": diff, "risk": "It may harm."}]
    status, out, _ = command("doctor", "train.py", "--fix")
    assert (status, FILE.read_bytes()) == (1, b"safe\n")
    assert "Not repaired stale-data: The edit below cleared it in a rerun" in out
    assert "    +both\n" in out
    assert "With the patch: faulty." in out


@pytest.mark.parametrize(("gain", "crashes"), [(-100, False), (100, True)])
def test_fix_does_not_write_a_patch_that_the_comparison_shows_to_harm(
    command, monkeypatch, gain, crashes
):
    def play(lab, seconds, seed):
        if (lab.stage.sources.copy / "train.py").read_bytes():
            return Played(
                Episodes([1, 1], [0.0, seed + gain]), failure="a crash" if crashes else None
            )
        return Played(Episodes([1, 1], [0.0, 2.0 * seed + 1]))

    first = report(finding("clip"))
    first.findings[0].patches.append(Patch({FILE.resolve(): FileChange(b"", b"new", "train.py")}))
    monkeypatch.setattr(Examination, "report", lambda _: first)
    monkeypatch.setattr(Examination, "report_with", lambda *_: report(passed=["clip"]))
    monkeypatch.setattr(side_by_side, "play", play)
    FILE.write_bytes(b"")
    status, out, _ = command("doctor", "train.py", "--fix", "--compare=1")
    assert (status, FILE.read_bytes(), "Nothing was written" in out) == (1, b"", True)


@pytest.mark.long
def test_fix_mends_two_faults_in_a_module_and_compares_the_learning(command, monkeypatch):
    monkeypatch.setattr(side_by_side, "_MAX_SEEDS", 2)
    faulty = edited(FAULTY, "    optimizer.zero_grad()\n", "", "range(7)", "range(4)")
    Path("walk.py").write_text(script("walk"))
    Path("agent.py").write_bytes(before := faulty.replace("\n", "\r\n").encode())
    FILE.write_text("import agent\n")
    status, out, _ = command("doctor", "train.py", "--fix", "--compare=20", "--json")
    result = json.loads(out)
    assert (status, result["fixed"], result["remaining"]) == (
        0,
        ["broadcast", "stale-gradients"],
        [],
    )
    right = edited(FAULTY, "weights[:, None]", "weights", "range(7)", "range(4)")
    assert Path("agent.py").read_bytes() == right.replace("\n", "\r\n").encode()
    assert (result["backups"], Path("agent.py.orig").read_bytes()) == (["agent.py.orig"], before)
    assert result["patch"].startswith("--- agent.py\n+++ agent.py\n@@")
    # The script seeds torch itself, and yet each seed is another run.
    assert len({*result["comparison"]["original"]["scores"]}) == result["comparison"]["seeds"] == 2


def test_diff_has_stdout_to_itself_and_writes_nothing(command, monkeypatch):
    patch = Patch({FILE: FileChange(b"\ta\r\n", b"\tb\r\n", "train.py")})
    first = report(finding("clip"))
    first.findings[0].patches.append(patch)
    monkeypatch.setattr(Examination, "report", lambda _: first)
    monkeypatch.setattr(Examination, "report_with", lambda *_: report(passed=["clip"]))
    monkeypatch.setattr("os.isatty", lambda _: False)
    FILE.write_bytes(b"\ta\r\n")
    status, out, err = command("doctor", "train.py", "--diff")
    assert (status, out) == (1, "--- train.py\n+++ train.py\n@@ -1 +1 @@\n-\ta\r\n+\tb\r\n")
    assert ("error[clip]" in err, "Repaired clip" in err) == (True, True)
    assert [path.read_bytes() for path in Path().iterdir()] == [b"\ta\r\n"]
    assert "not allowed with" in command("doctor", "train.py", "--diff", "--fix")[2]
