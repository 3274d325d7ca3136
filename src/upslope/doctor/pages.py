"""The rules' explanations as Markdown, for `upslope explain` and for `docs/rules.md`."""

import textwrap

from upslope.doctor.rules import RULES
from upslope.doctor.rules.rule import Rule

_WIDTH = 100
_FAMILIES = (
    "Shapes",
    "Gradients",
    "Objective",
    "Returns",
    "Data",
    "Numerics",
    "Settings",
    "Evaluation",
    "Envs",
)
"""The manual's headings, in order."""
_RUNS_ON = {
    "general": "any PyTorch training",
    "sampling": "a script's actions, and the loss that scores them",
    "returns": "a script whose env's rewards can be seen",
    "value-based": "DQN, DDPG, TD3, SAC and their like",
    "env": "a script that steps an env",
    "progress": "a script, over its updates",
    "experiment": "an env, in `upslope check`, and a copy of a script's own env, in the doctor",
}
"""What the rules of each tier run on."""


def explanation(rule: Rule) -> str:
    """Explain one rule: the fault, how it is measured, and its repair, with an example."""
    paragraphs = [
        f"### {rule.name}",
        _wrap(f"{rule.summary}."),
        _wrap(f"Why it stops learning: {rule.why}"),
        _wrap(f"What is measured: {rule.measures}"),
        _wrap(f"It runs on {_RUNS_ON[rule.tier]}."),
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
    for family in _FAMILIES:
        sections.append(f"## {family}")
        for rule in RULES.values():
            if rule.family == family:
                sections.append(explanation(rule))
    return "\n\n".join(sections)


def _wrap(paragraph: str) -> str:
    return textwrap.fill(paragraph, _WIDTH, break_on_hyphens=False)
