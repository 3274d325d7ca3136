"""Proves patches by running the script again with each, and keeps those that hold.

A patch holds if, in its rerun, the rule that it is for passes and nothing else has got worse. A
safe patch is one with no `risk`. Only those are applied, and the others become suggestions.
"""

import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from upslope.doctor.findings import Finding, labelled
from upslope.doctor.patch import Patch
from upslope.doctor.report import Report
from upslope.doctor.rules import RULES
from upslope.errors import log
from upslope.portable.wording import counted

_MAX_RERUNS = 24
"""The limit for a whole repair, since each rerun takes as long as the diagnosis did."""
_MAX_PLACES = 3
"""The most places at which one rule's fault is mended, one after another."""

Examine = Callable[[dict[Path, bytes]], Report]
"""Runs the script with these contents in place of those of its files."""


@dataclass(frozen=True)
class Repair:
    """What could be repaired in a script, and why the rest could not."""

    patch: Patch
    """The safe edits that held."""
    fixed: list[str]
    """The rules that had a finding, and that passed in the patch's last rerun."""
    suggestions: dict[str, Patch]
    """By rule, an unsafe edit that held. Each applies on top of `patch`."""
    failures: dict[str, list[str]]
    """By rule, why each of its edits was turned down."""
    after: Report
    """The report on the script with the patch."""
    unsettled: list[str]
    """The rules that had a finding, and that neither passed nor failed in the last rerun."""

    def as_json(self) -> dict[str, Any]:
        """Return the keys that `--diff` and `--fix` add to the report's JSON."""
        suggestions = []
        for rule, patch in self.suggestions.items():
            suggestions.append({"rule": rule, "patch": _diff_text(patch), "risk": patch.risk})
        return {
            "patch": _diff_text(self.patch),
            "fixed": self.fixed,
            "suggestions": suggestions,
            "remaining": self.after.as_json()["findings"],
            "unsettled": self.unsettled,
        }

    def __str__(self) -> str:
        lines = []
        proofs = {check.rule: check.measured for check in self.after.verified}
        for rule in self.fixed:
            proof = proofs.get(rule, "no layer was left to check")
            lines.append(labelled(f"Repaired {rule}", f"In a rerun, {proof}."))
        for finding in self.after.findings:
            lines.append(labelled(f"Not repaired {finding.rule}", self._why_unrepaired(finding)))
            if finding.rule in self.suggestions:
                lines.append(textwrap.indent(str(self.suggestions[finding.rule]), "    "))
        for rule in self.unsettled:
            lines.append(labelled(f"Not repaired {rule}", "The rerun could not check it again."))
        if self.fixed and not self.unsettled:
            lines.append(labelled("With the patch", self._describe_patched_script()))
        return "\n".join(lines) or "There is no finding to repair."

    def _why_unrepaired(self, finding: Finding) -> str:
        """Say why a finding is still there, and what the user can do about it."""
        if finding.rule in self.suggestions:
            risk = self.suggestions[finding.rule].risk
            return f"The edit below cleared it in a rerun, but is left for you to judge. {risk}"
        sentences = []
        if finding.caused_by:
            sentences.append(f"It is likely a consequence of {finding.caused_by}.")
        elif finding.rule in self.failures:
            distinct_reasons = dict.fromkeys(self.failures[finding.rule])
            sentences.append(f"No edit held in a rerun: {'; '.join(distinct_reasons)}.")
        for error in finding.edit_errors:
            sentences.append(f"An edit crashed, which is a bug in Upslope: {error}.")
        if not sentences:
            sentences.append("It has no local edit.")
        sentences.append(finding.fix)
        return " ".join(sentences)

    def _describe_patched_script(self) -> str:
        """Give the last rerun's verdict, and claim health for only the updates that it made."""
        if self.after.verdict != "healthy":
            return f"{self.after.verdict}. {self.after.reason or ''}".strip()
        updates = counted(self.after.observed["updates"], "update")
        return f"healthy in the {updates} of the rerun. What runs later was not checked."


def _diff_text(patch: Patch) -> str:
    """Return a patch's diff as text, from which bytes that are not UTF-8 can be got back."""
    return patch.diff().decode(errors="surrogateescape")


class _Rerun(NamedTuple):
    """A patch, and the report on the script with it."""

    patch: Patch
    report: Report


def repair(report: Report, examine: Examine) -> Repair:
    """Add safe edits for as long as one holds, and then try the unsafe ones on what is left."""
    prover = _Prover(examine)
    current = _Rerun(Patch(), report)
    all_findings = list(report.findings)
    while improved := prover.prove_a_safe_edit(current):
        current = improved
        all_findings += current.report.findings  # A mended fault may have hidden another.
    suggestions = prover.prove_suggestions(current)

    fixed = []
    unsettled = []
    for finding in all_findings:
        rule = finding.rule
        if rule in fixed or rule in unsettled or _finding_of(rule, current.report):
            continue
        if _is_cleared(rule, current.report):
            fixed.append(rule)
        else:
            unsettled.append(rule)
    return Repair(current.patch, fixed, suggestions, prover.failures, current.report, unsettled)


class _Prover:
    """Tries findings' edits by reruns. It never runs the same patch twice."""

    def __init__(self, examine: Examine) -> None:
        self._examine = examine
        self._reports: dict[frozenset[tuple[Path, bytes]], Report] = {}
        self._accepted: list[Patch] = []
        self.failures: dict[str, list[str]] = {}
        """By rule, why each of its edits was turned down."""

    def prove_a_safe_edit(self, current: _Rerun) -> _Rerun | None:
        """Find a safe edit that holds, for any finding. Rules whose edits have failed come last.

        A finding that is a consequence of another is left to the repair of its cause.
        """
        findings = sorted(
            current.report.findings, key=lambda finding: finding.rule in self.failures
        )
        for finding in findings:
            if finding.caused_by:
                continue
            if proven := self._prove(finding, current.patch, current.report, allow_unsafe=False):
                return proven
        return None

    def prove_suggestions(self, current: _Rerun) -> dict[str, Patch]:
        """Find, by rule, an edit that holds on top of the current patch, even if it is unsafe."""
        suggestions = {}
        for finding in current.report.findings:
            if finding.caused_by:
                continue
            if proven := self._prove(finding, current.patch, current.report, allow_unsafe=True):
                suggestions[finding.rule] = proven.patch.since(current.patch)
        return suggestions

    def _prove(
        self,
        finding: Finding,
        base: Patch,
        before: Report,
        allow_unsafe: bool,
        place_number: int = 1,
    ) -> _Rerun | None:
        """Find the first of a finding's edits that holds on top of `base`, compared with `before`.

        A rule reports one place at a time. So an edit after which it reports another place is
        kept for the moment, and stands only if further edits clear the rule. `place_number` says
        which of those places this call is for. `before` is the report from before the first.
        """
        # Each patch that mended one place, after the finding that it left at another place.
        half_repairs: list[tuple[Finding, Patch]] = []
        for candidate in finding.patches:
            if candidate.risk and not allow_unsafe:
                continue
            patch = base.then(candidate)
            if patch in self._accepted:
                continue  # Two edits that undo each other would otherwise go round for ever.
            after = self._rerun(patch, finding.rule)
            if after is None:
                self._note_failure(finding, f"the limit of {_MAX_RERUNS} reruns was reached")
                break
            if objection := _find_objection(finding.rule, before, after):
                self._note_failure(finding, objection)
                continue
            remaining = _finding_of(finding.rule, after)
            if remaining is None:
                self._accepted.append(patch)
                return _Rerun(patch, after)
            self._note_failure(finding, "the finding stayed")
            if remaining.patches and _is_at_another_place(remaining, finding):
                half_repairs.append((remaining, patch))

        if not half_repairs or place_number >= _MAX_PLACES:
            return None
        remaining, patch = half_repairs[0]
        return self._prove(remaining, patch, before, allow_unsafe, place_number + 1)

    def _rerun(self, patch: Patch, rule: str) -> Report | None:
        """Return the report on the script with this patch, or None if no rerun is left."""
        key = frozenset(patch.contents.items())
        if key not in self._reports and len(self._reports) < _MAX_RERUNS:
            log.info("Running it again with an edit for %s...", rule)
            self._reports[key] = self._examine(patch.contents)
        return self._reports.get(key)

    def _note_failure(self, finding: Finding, reason: str) -> None:
        self.failures.setdefault(finding.rule, []).append(reason)


def _find_objection(rule: str, before: Report, after: Report) -> str | None:
    """Say why a rerun speaks against an edit for this rule, whether or not the finding is gone."""
    updates_before = before.observed["updates"]
    updates_after = after.observed["updates"]
    outlived_old_crash = before.crash and updates_after > updates_before
    if after.crash and not outlived_old_crash:
        return "the script crashed"

    # A verdict takes two updates, but a script that made just one is asked for no more.
    updates_needed = 1 if updates_before == 1 else 2
    if updates_after < updates_needed:
        return "the script made too few updates"

    # A report has a residual only if some model of the returns fitted the loss.
    if "residual" in before.recovered and "residual" not in after.recovered:
        return "the loss no longer fitted any model of the returns"

    for finding in after.findings:
        if _is_brought_by_edit(finding, rule, before):
            return f"it brought {finding.rule}"
    if not _finding_of(rule, after) and not _is_cleared(rule, after):
        return "the rule could no longer be checked"
    return None


def _is_brought_by_edit(finding: Finding, edited_rule: str, before: Report) -> bool:
    """Tell whether a rerun's finding is the edit's doing, and not one that the old fault hid."""
    if _finding_of(finding.rule, before):
        return False
    if finding.severity == "error" and _has_passed(finding.rule, before):
        return True
    # The rules on how rewards are summed share one fit, which shows all such mistakes at once. If
    # an edit for one of those rules is followed by a new finding of another, the edit made it.
    return RULES[finding.rule].checks_return_sum and RULES[edited_rule].checks_return_sum


def _is_cleared(rule: str, report: Report) -> bool:
    """Tell whether a rule passed, or has nothing to check because its repair removed that."""
    if _has_passed(rule, report):
        return True
    if not RULES[rule].repair_removes_subject or report.reason is not None:
        return False
    for check in report.not_checked:
        if check.rule == rule:
            return not check.applies
    return False


def _is_at_another_place(new: Finding, old: Finding) -> bool:
    """Tell whether a rule's finding after an edit is a second fault, and not the first again."""
    if RULES[old.rule].checks_return_sum:
        # The edits of such a rule are guesses, and a changed finding may only show a wrong guess.
        return False
    # `focus` is the number of the marked line. The edit itself may change that number or the line's
    # text, so the finding has moved only if both differ.
    has_moved = new.focus != old.focus and new.focus_text != old.focus_text
    return has_moved or new.message != old.message


def _has_passed(rule: str, report: Report) -> bool:
    return any(check.rule == rule for check in report.verified)


def _finding_of(rule: str, report: Report) -> Finding | None:
    """Return a rule's finding in a report, if it has one."""
    for finding in report.findings:
        if finding.rule == rule:
            return finding
    return None
