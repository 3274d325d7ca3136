"""The doctor's report for people, in the style of a compiler's."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator

from upslope.doctor.report import Finding, Place, Report
from upslope.wording import counted

_WIDTH = 100
_OBSERVED = {
    "env_steps": ("env step", "env steps"),
    "backward_passes": ("backward pass", "backward passes"),
    "updates": ("update", "updates"),
}
_MAX_SOURCE_LINE = 200


def render(report: Report) -> str:
    blocks = [
        textwrap.indent("\n".join(_finding(each)), "    " if each.caused_by else "")
        for each in report.findings
    ]
    if report.crash:
        blocks.append(f"The script's own error:\n{textwrap.indent(report.crash, '  ')}")
    return "\n\n".join([*blocks, "\n".join(_summary(report))])


def _filled(label: str, text: str, indent: str = "") -> str:
    return textwrap.fill(
        f"{label}: {text}",
        _WIDTH - 4,
        initial_indent=indent,
        subsequent_indent=" " * (len(indent) or 2),
        break_on_hyphens=False,
        break_long_words=False,
    )


def _finding(finding: Finding) -> Iterator[str]:
    yield f"{finding.severity}[{finding.rule}]: {finding.message}"
    if finding.place:
        yield from _excerpt(finding.place)
    if finding.caused_by:
        yield f"     = likely a consequence of {finding.caused_by}"
    yield _filled("evidence", finding.measured, "     = ")
    yield _filled("why", finding.why, "     = ")
    yield _filled("fix", finding.fix, "     = ")


def _excerpt(place: Place) -> Iterator[str]:
    cell = f", cell {place.cell}, line " if place.cell else ":"
    yield f"    --> {place.file}{cell}{place.focus}"
    lines = textwrap.dedent("\n".join(place.excerpt).expandtabs(4)).split("\n")
    for number, line in enumerate(lines, place.line):
        margin = ">" if number == place.focus else "|"
        yield f"{number:4} {margin} {line[:_MAX_SOURCE_LINE]}".rstrip()


def _summary(report: Report) -> Iterator[str]:
    counts = (counted(count, *_OBSERVED[name]) for name, count in report.observed.items())
    yield _filled("Observed", f"{', '.join(counts)}.")
    if report.recovered:
        yield _filled("Recovered", f"{', '.join(_recovered(report))}.")
    if report.verified:
        brief = report.findings or report.verdict != "healthy"
        listed = ", ".join(report.verified) if brief else "; ".join(report.verified.values())
        yield _filled("Verified", f"{listed}.")
    by_reason = defaultdict(list)
    for rule, why in report.not_checked.items():
        by_reason[why].append(rule)
    if by_reason:
        reasons = (f"{', '.join(rules)} ({why})" for why, rules in by_reason.items())
        yield _filled("Not checked", f"{'; '.join(reasons)}.")
    yield from (_filled("Note", note) for note in report.notes)
    yield _filled("Verdict", f"{report.verdict}. {report.reason or ''}")


def _recovered(report: Report) -> Iterator[str]:
    found = report.recovered
    yield from (
        f"{s} = {found[name]:g}" for name, s in [("gamma", "γ"), ("lambda", "λ")] if name in found
    )
    if "critic" in found:
        yield "a critic in the weights" if found["critic"] else "no critic in the weights"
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
