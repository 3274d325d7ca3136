"""Proves patches by running the script again with each, and keeps those that hold."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from upslope.doctor.findings import Finding, labelled
from upslope.doctor.patch import Patch
from upslope.doctor.report import Report
from upslope.errors import log

MAX_RERUNS = 24
MAX_CHAIN = 3
"""The most places at which one rule's fault is mended, one after another."""

_OF_THE_SUM = {"returns-misaligned", "episode-boundary", "bootstrap-state", "truncation"}
"""Rules about how returns are summed. Their edits are guesses, and are held to more."""

Examine = Callable[[dict[Path, bytes]], Report]
"""Runs the script with these contents in place of its files'."""


@dataclass(frozen=True)
class Repair:
    patch: Patch
    fixed: list[str]
    failures: dict[str, list[str]]
    """By rule, why each of its edits was turned down."""
    after: Report
    """Of the script with the patch."""
    unsettled: list[str]
    """Rules that had a finding, and that neither passed nor failed in the last rerun."""

    def as_json(self) -> dict[str, Any]:
        return {
            "patch": self.patch.diff().decode(errors="surrogateescape"),
            "fixed": self.fixed,
            "remaining": self.after.as_json()["findings"],
            "unsettled": self.unsettled,
        }

    def __str__(self) -> str:
        lines = []
        for rule in self.fixed:
            passes = [each.measured for each in self.after.verified if each.rule == rule]
            proof = f"In a rerun, {passes[0]}." if passes else "In a rerun, it is gone."
            lines.append(labelled(f"Repaired {rule}", proof))
        for finding in self.after.findings:
            reasons = "; ".join(dict.fromkeys(self.failures.get(finding.rule, ())))
            why = f"No edit held in a rerun: {reasons}." if reasons else "It has no local edit."
            if finding.caused_by:
                why = f"It is likely a consequence of {finding.caused_by}."
            lines.append(labelled(f"Not repaired {finding.rule}", f"{why} {finding.fix}"))
        for rule in self.unsettled:
            lines.append(labelled(f"Not repaired {rule}", "The rerun could not check it again."))
        if self.fixed and not self.unsettled:
            doubt = f" {self.after.reason}" if self.after.reason else ""
            lines.append(labelled("With the patch", f"{self.after.verdict}.{doubt}"))
        return "\n".join(lines) or "There is nothing to repair."


def repair(report: Report, examine: Examine) -> Repair:
    """Goes round until no finding is left whose edits have not been tried on the latest script."""
    prover = _Prover(examine)
    patch, fixed, tried = Patch(), list[str](), set[tuple[str, str]]()
    named = [each.rule for each in report.findings]
    while True:
        waiting = [
            each
            for each in report.findings
            if each.patches and not each.caused_by and _attempt(each) not in tried
        ]
        if not waiting:
            settled = {*fixed, *(each.rule for each in report.findings)}
            unsettled = [rule for rule in named if rule not in settled]
            return Repair(patch, list(dict.fromkeys(fixed)), prover.failures, report, unsettled)
        tried.add(_attempt(finding := waiting[0]))
        if proven := prover.prove(finding, patch, report):
            patch, after = proven
            left = {each.rule for each in after.findings}
            fixed += [finding.rule] + [
                each.rule
                for each in report.findings
                if each.rule not in left and _is_cleared(each.rule, after)
            ]
            fixed, report = [rule for rule in fixed if rule not in left], after


def _attempt(finding: Finding) -> tuple[str, str]:
    return finding.rule, finding.patches[0].preview


class _Prover:
    def __init__(self, examine: Examine) -> None:
        self._examine, self._reruns = examine, 0
        self.failures: dict[str, list[str]] = {}

    def prove(
        self, finding: Finding, base: Patch, before: Report, depth: int = 1
    ) -> tuple[Patch, Report] | None:
        """A rule reports one place at a time. So an edit after which it reports another is kept for
        the moment, and stands only if further edits clear the rule."""
        partial: list[tuple[Finding, Patch]] = []
        failures = self.failures.setdefault(finding.rule, [])
        for candidate in finding.patches:
            if self._reruns == MAX_RERUNS:
                failures.append(f"the limit of {MAX_RERUNS} reruns was reached")
                break
            self._reruns += 1
            log.info("Running it again with an edit for %s...", finding.rule)
            after = self._examine((patch := base.then(candidate)).contents)
            again = next((each for each in after.findings if each.rule == finding.rule), None)
            objection = _objection(finding, before, after)
            if not objection and again is None:
                return patch, after
            if not objection and again and again.patches and _is_another(again, finding):
                partial.append((again, patch))
            failures.append(objection or "the finding stayed")
        if partial and depth < MAX_CHAIN:
            return self.prove(*partial[0], before, depth + 1)
        return None


def _objection(finding: Finding, before: Report, after: Report) -> str | None:
    """Why the rerun speaks against the edit, whether or not the rule still fires."""
    if after.crash and (
        not before.crash or after.observed["updates"] <= before.observed["updates"]
    ):
        return "the script crashed"
    if after.observed["updates"] < min(2, before.observed["updates"] or 2):
        return "the script made too few updates"
    if "residual" in before.recovered and "residual" not in after.recovered:
        return "the loss no longer fitted any model of the returns"
    known, passed = {each.rule for each in before.findings}, {each.rule for each in before.verified}
    for each in after.findings:
        # A fault that the first one hid could not be checked before. But one fit shows all the
        # mistakes in a sum, so any new one there is the edit's own.
        is_new_error = each.severity == "error" and each.rule in passed
        if each.rule not in known and (is_new_error or {each.rule, finding.rule} <= _OF_THE_SUM):
            return f"it brought {each.rule}"
    is_gone = all(each.rule != finding.rule for each in after.findings)
    if is_gone and not _is_cleared(finding.rule, after):
        return "the rule could no longer be checked"
    return None


def _is_cleared(rule: str, report: Report) -> bool:
    """It passed. Only the rule about dropout may instead have nothing left to check."""
    skips = {each.rule for each in report.not_checked if not each.applies}
    has_no_part = rule == "train-mode-noise" and rule in skips and report.reason is None
    return has_no_part or any(each.rule == rule for each in report.verified)


def _is_another(new: Finding, old: Finding) -> bool:
    def line(finding: Finding) -> list[str]:
        return finding.excerpt[(finding.focus or 0) - (finding.line or 0) :][:1]

    if old.rule in _OF_THE_SUM:
        return False  # A wrong guess at a sum also makes another mistake of the same rule.
    return new.message != old.message or (new.focus != old.focus and line(new) != line(old))
