"""The rules' explanations as Markdown, for `upslope explain` and for `docs/rules.md`."""

import textwrap
from typing import get_args

from upslope.doctor.rules import RULES
from upslope.doctor.rules.rule import RUNS_ON, Family, Rule

_WIDTH = 100


def explanation(rule: Rule) -> str:
    """Explain one rule: the fault, how it is measured, and its repair, with an example."""
    paragraphs = [
        f"### {rule.name}",
        _wrap(f"{rule.summary}."),
        _wrap(f"Why it stops learning: {rule.why}"),
        _wrap(f"What is measured: {rule.measures}"),
        _wrap(f"It runs on {RUNS_ON[rule.tier]}."),
        _wrap(f"Repair: {rule.fix}"),
        f"```python\n# Faulty\n{rule.bad}\n\n# Repaired\n{rule.good}\n```",
    ]
    return "\n\n".join(paragraphs)


def manual() -> str:
    """Return the text of `docs/rules.md`, which explains every rule, family by family."""
    sections = [
        "# The rules of `doctor` and `check`",
        "`upslope explain RULE` prints any one of these. This page is made from the files in\n"
        "`src/upslope/doctor/rules/` and `env_experiments/rules/` by `make rules`.",
    ]
    for family in get_args(Family):
        sections.append(f"## {family}")
        for rule in RULES.values():
            if rule.family == family:
                sections.append(explanation(rule))
    return "\n\n".join(sections)


def _wrap(paragraph: str) -> str:
    return textwrap.fill(paragraph, _WIDTH, break_on_hyphens=False)
