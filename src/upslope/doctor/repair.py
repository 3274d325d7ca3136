"""Proves patches by running the script again with each, and keeps those that hold."""

import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from upslope.doctor.findings import Finding, labelled
from upslope.doctor.patch import Patch
from upslope.doctor.report import Report
from upslope.doctor.rules import RULES
from upslope.errors import log
from upslope.text import counted

MAX_RERUNS = 24
MAX_CHAIN = 3
"""The most places at which one rule's fault is mended, one after another."""

Examine = Callable[[dict[Path, bytes]], Report]
"""Runs the script with these contents in place of its files'."""


@dataclass(frozen=True)
class Repair:
    patch: Patch
    """The safe edits that held."""
    fixed: list[str]
    """The rules that had a finding, and that passed in the patch's last rerun."""
    suggestions: dict[str, Patch]
    """By rule, an unsafe edit that held. Each is to the script with the patch."""
    failures: dict[str, list[str]]
    """By rule, why each of its edits was turned down."""
    after: Report
    """Of the script with the patch."""
    unsettled: list[str]
    """Rules that had a finding, and that neither passed nor failed in the last rerun."""

    def as_json(self) -> dict[str, Any]:
        suggestions = []
        for rule, patch in self.suggestions.items():
            diff = patch.diff().decode(errors="surrogateescape")
            suggestions.append({"rule": rule, "patch": diff, "risk": patch.risk})
        return {
            "patch": self.patch.diff().decode(errors="surrogateescape"),
            "fixed": self.fixed,
            "suggestions": suggestions,
            "remaining": self.after.as_json()["findings"],
            "unsettled": self.unsettled,
        }

    def __str__(self) -> str:
        lines = []
        measured = {check.rule: check.measured for check in self.after.verified}
        for rule in self.fixed:
            proof = measured.get(rule, "no layer was left to check")
            lines.append(labelled(f"Repaired {rule}", f"In a rerun, {proof}."))
        for finding in self.after.findings:
            lines.append(labelled(f"Not repaired {finding.rule}", self._why_not(finding)))
            if finding.rule in self.suggestions:
                lines.append(textwrap.indent(str(self.suggestions[finding.rule]), "    "))
        for rule in self.unsettled:
            lines.append(labelled(f"Not repaired {rule}", "The rerun could not check it again."))
        if self.fixed and not self.unsettled:
            lines.append(labelled("With the patch", self._outcome()))
        return "\n".join(lines) or "There is no finding to repair."

    def _why_not(self, finding: Finding) -> str:
        if finding.rule in self.suggestions:
            risk = self.suggestions[finding.rule].risk
            return f"The edit below cleared it in a rerun, but is left for you to judge. {risk}"
        reasons = list(dict.fromkeys(self.failures.get(finding.rule, ())))
        sentences = []
        if finding.caused_by:
            sentences.append(f"It is likely a consequence of {finding.caused_by}.")
        elif reasons:
            sentences.append(f"No edit held in a rerun: {'; '.join(reasons)}.")
        for error in finding.edit_errors:
            sentences.append(f"An edit crashed, which is a bug in Upslope: {error}.")
        return " ".join([*(sentences or ["It has no local edit."]), finding.fix])

    def _outcome(self) -> str:
        if self.after.verdict != "healthy":
            return f"{self.after.verdict}. {self.after.reason or ''}".strip()
        updates = counted(self.after.observed["updates"], "update")
        return f"healthy in the {updates} of the rerun. What runs later was not checked."


def repair(report: Report, examine: Examine) -> Repair:
    """Add safe edits for as long as one holds, and then try the unsafe ones on what is left."""
    prover = _Prover(examine)
    patch = Patch()
    named = [finding.rule for finding in report.findings]
    while proven := _next_repair(prover, patch, report):
        patch, report = proven
        named += [finding.rule for finding in report.findings]

    suggestions = {}
    for finding in report.findings:
        if not finding.caused_by and (proven := prover.prove(finding, patch, report, unsafe=True)):
            suggestions[finding.rule] = proven[0].since(patch)

    left = {finding.rule for finding in report.findings}
    gone = [rule for rule in dict.fromkeys(named) if rule not in left]
    fixed = [rule for rule in gone if _is_cleared(rule, report)]
    unsettled = [rule for rule in gone if rule not in fixed]
    return Repair(patch, fixed, suggestions, prover.failures, report, unsettled)


def _next_repair(prover: "_Prover", patch: Patch, report: Report) -> tuple[Patch, Report] | None:
    """Prove a safe edit for some finding. Those whose edits have failed before come last."""
    for finding in sorted(report.findings, key=lambda finding: finding.rule in prover.failures):
        if not finding.caused_by and (proven := prover.prove(finding, patch, report)):
            return proven
    return None


class _Prover:
    def __init__(self, examine: Examine) -> None:
        self._examine = examine
        self._reruns: dict[frozenset[tuple[Path, bytes]], Report] = {}
        self._accepted: list[Patch] = []
        self.failures: dict[str, list[str]] = {}

    def prove(
        self, finding: Finding, base: Patch, before: Report, unsafe: bool = False, depth: int = 1
    ) -> tuple[Patch, Report] | None:
        """Find the first of the finding's edits that holds on top of `base`.

        A rule reports one place at a time. So an edit after which it reports another is kept for
        the moment, and stands only if further edits clear the rule.
        """
        partial: list[tuple[Finding, Patch]] = []
        for candidate in finding.patches:
            patch = base.then(candidate)
            if candidate.risk and not unsafe:
                continue
            if patch in self._accepted:
                continue  # Two edits that undo each other would otherwise go round for ever.
            after = self._rerun(patch, finding.rule)
            if after is None:
                self._fail(finding, f"the limit of {MAX_RERUNS} reruns was reached")
                break
            again = next((later for later in after.findings if later.rule == finding.rule), None)
            objection = _objection(finding, before, after)
            if not objection and again is None:
                self._accepted.append(patch)
                return patch, after
            if not objection and again and again.patches and _is_another(again, finding):
                partial.append((again, patch))
            self._fail(finding, objection or "the finding stayed")
        if partial and depth < MAX_CHAIN:
            return self.prove(*partial[0], before, unsafe, depth + 1)
        return None

    def _rerun(self, patch: Patch, rule: str) -> Report | None:
        """Examine the script with this patch, once. None if no rerun is left."""
        key = frozenset(patch.contents.items())
        if key not in self._reruns and len(self._reruns) < MAX_RERUNS:
            log.info("Running it again with an edit for %s...", rule)
            self._reruns[key] = self._examine(patch.contents)
        return self._reruns.get(key)

    def _fail(self, finding: Finding, reason: str) -> None:
        self.failures.setdefault(finding.rule, []).append(reason)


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
        both_check_sum = (
            RULES[each.rule].checks_return_sum and RULES[finding.rule].checks_return_sum
        )
        if each.rule not in known and (is_new_error or both_check_sum):
            return f"it brought {each.rule}"
    is_gone = all(each.rule != finding.rule for each in after.findings)
    if is_gone and not _is_cleared(finding.rule, after):
        return "the rule could no longer be checked"
    return None


def _is_cleared(rule: str, report: Report) -> bool:
    """It passed. Only the rule about dropout may instead have nothing left to check."""
    skips = {each.rule for each in report.not_checked if not each.applies}
    has_no_part = RULES[rule].repair_removes_subject and rule in skips and report.reason is None
    return has_no_part or any(each.rule == rule for each in report.verified)


def _is_another(new: Finding, old: Finding) -> bool:
    def line(finding: Finding) -> list[str]:
        return finding.excerpt[(finding.focus or 0) - (finding.line or 0) :][:1]

    if RULES[old.rule].checks_return_sum:
        return False  # A wrong guess at a sum also makes another mistake of the same rule.
    return new.message != old.message or (new.focus != old.focus and line(new) != line(old))
