"""What an examination found: as text for people, as HTML for notebooks and as JSON for programs."""

import html
import math
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar, Literal

from upslope.doctor.findings import Finding, labelled
from upslope.doctor.supervisor.backup import ChangedFile
from upslope.text import counted, printable

_OBSERVED = {
    "env_steps": ("env step", "env steps"),
    "training_steps": ("step of training", "steps of training"),
    "backward_passes": ("backward pass", "backward passes"),
    "updates": ("update", "updates"),
}
_MAX_FILES_SHOWN = 20


@dataclass(frozen=True)
class Verified:
    rule: str
    what: str
    measured: str
    evidence: dict[str, Any]
    family: str = ""


@dataclass(frozen=True)
class NotChecked:
    rule: str
    why: str
    applies: bool
    """False where the script has no such part, as REINFORCE has no clip."""


@dataclass(frozen=True, repr=False)
class Report:
    reason: str | None = None
    """Why the script could not be called healthy even if it had no findings."""
    findings: list[Finding] = field(default_factory=list)
    verified: list[Verified] = field(default_factory=list)
    not_checked: list[NotChecked] = field(default_factory=list)
    recovered: dict[str, Any] = field(default_factory=dict)
    observed: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    crash: str | None = None
    output: str | None = None
    """The end of what the script printed, if it exited before it trained."""
    unprotected: str | None = None
    """What the script could have done to the user's files on this system, if anything."""
    changed_files: list[ChangedFile] = field(default_factory=list)
    next_step: str | None = None
    """Advice that ends in a command."""
    returns: dict[str, Any] = field(default_factory=dict)
    """What the training episodes paid while the doctor watched."""

    is_of_a_script: ClassVar[bool] = True
    """False for `check`, which trains. Its text lists what was not checked even if nothing was."""

    @property
    def verdict(self) -> Literal["healthy", "faulty", "inconclusive"]:
        return "faulty" if self.findings else "inconclusive" if self.reason else "healthy"

    def as_json(self) -> dict[str, Any]:
        found: dict[str, Any] = {"verdict": self.verdict, **plain(asdict(self))}
        for entry, finding in zip(found["findings"], self.findings, strict=True):
            del entry["excerpt"], entry["patches"]
            if self.is_of_a_script:
                entry["edit"] = finding.edit
            else:
                del entry["edit_risk"], entry["edit_errors"]
        return found

    def __repr__(self) -> str:
        blocks = [self._verdict(), self._changes()]
        blocks += [textwrap.indent(str(f), "    " if f.caused_by else "") for f in self.findings]
        for title, text in ("The script printed", self.output), ("The error", self.crash):
            blocks += [f"{title}:\n{textwrap.indent(text, '  ')}"] if text else []
        blocks = [*filter(None, blocks), "\n".join(self._summary())]
        return printable(("\n\n" if len(blocks) > 2 else "\n").join(blocks))

    def _repr_html_(self) -> str:
        verdict, _, rest = html.escape(str(self)).partition(".")
        return f'<pre style="white-space: pre-wrap"><b>{verdict}.</b>{rest}</pre>'

    def _verdict(self) -> str:
        counts = Counter(sorted(finding.severity for finding in self.findings))
        found = " and ".join(counted(count, severity) for severity, count in counts.items())
        passed = (
            f"{counted(len(self.verified), 'check')} passed, and --json lists what each measured."
            + " That does not show that it will learn." * self.is_of_a_script
        )
        details = [found and f"{found}.", self.reason] if found or self.reason else [passed]
        return labelled("Verdict", " ".join([f"{self.verdict}.", *filter(None, details)]))

    def _changes(self) -> str:
        lines = [f"  {each}" for each in self.changed_files[:_MAX_FILES_SHOWN]]
        if len(self.changed_files) > _MAX_FILES_SHOWN:
            lines.append(f"  --json lists all {len(self.changed_files):,}.")
        return "\n".join(
            ["Files in your folder changed while the script ran:", *lines] if lines else []
        )

    def _summary(self) -> Iterator[str]:
        counts = (counted(count, *_OBSERVED[name]) for name, count in self.observed.items())
        yield labelled("Observed", f"{', '.join(counts)}.")
        if self.recovered:
            yield labelled("Recovered", f"{', '.join(self._recovered())}.")
        if self.returns:
            yield labelled("Returns", self._returns())
        if self.verified and self.verdict == "inconclusive":
            yield labelled("Verified", f"{', '.join(each.rule for each in self.verified)}.")
        if self.verdict == "healthy" and self.is_of_a_script:
            families = Counter(each.family.lower() for each in self.verified)
            counts = (f"{family} ({count})" for family, count in families.items())
            yield labelled("Ruled out", f"known faults of {', '.join(counts)}.")
        by_reason = defaultdict(list)
        for each in self.not_checked:
            if each.applies:
                by_reason[each.why].append(each.rule)
        if by_reason and (self.verified or self.findings or not self.is_of_a_script):
            reasons = (f"{', '.join(rules)} ({why})" for why, rules in by_reason.items())
            yield labelled("Not checked", f"{'; '.join(reasons)}.")
        yield from (labelled("Note", note) for note in self.notes)
        if self.unprotected:
            yield labelled("Unprotected", self.unprotected)
        if self.next_step:  # The command is not wrapped, so that it can be pasted.
            advice, _, command = self.next_step.partition(": upslope")
            yield labelled("Next", advice) + f":\n  upslope{command}" * bool(command)

    def _returns(self) -> str:
        found = self.returns
        share = found["share_of_run"]
        seen = (
            ""
            if share is None
            else ", the whole run"
            if share > 0.99
            else f", {share:.2%} of the run"
        )
        change = {"rising": "They are rising.", "falling": "They are falling."}
        return (
            f"{found['first']:,.4g} at first and {found['last']:,.4g} at last, over "
            f"{counted(found['episodes'], 'episode')}{seen}. "
            + change.get(found["trend"], "That is within their noise.")
        )

    def _recovered(self) -> Iterator[str]:
        found = self.recovered
        for name, symbol in ("gamma", "γ"), ("lambda", "λ"), ("n_steps", "n"):
            if name in found:
                yield f"{symbol} = {found[name]:g}"
        if "critic" in found:
            yield "a critic in the advantages" if found["critic"] else "no critic in the advantages"
        if "bootstrap" in found:
            yield f"next states valued by {found['bootstrap']}"
        if found.get("shaped_rewards"):
            yield "rewards that the script shapes"
        if "clip" in found:
            sides = zip(("from", "up to"), found["clip"], strict=True)
            yield " ".join(
                ["a ratio clipped", *(f"{side} {at}" for side, at in sides if at is not None)]
            )
        if "entropy_weight" in found:
            weight = found["entropy_weight"]
            yield f"an entropy weight of {weight:g}" if weight else "no entropy term"


def plain(value: Any) -> Any:
    """Plain values, with None for the numbers that JSON lacks."""
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    value = value.item() if hasattr(value, "item") else value
    return None if isinstance(value, float) and not math.isfinite(value) else value
