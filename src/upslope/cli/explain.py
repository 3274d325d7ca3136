"""`upslope explain`: describes the rules of `doctor` and `check`."""

import argparse

from upslope.cli.terminal import Outcome

SUMMARY = "Explain one of the rules of doctor and check, or list them."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("rule", nargs="?", metavar="RULE", help="A name such as softmax-axis.")


def run(arguments: argparse.Namespace) -> Outcome:
    if arguments.rule is None:
        return _list_rules()
    return _explain_rule(arguments.rule)


def _list_rules() -> Outcome:
    """List every rule with its summary, in alphabetical order."""
    from upslope.doctor.rules import RULES

    summaries = {}
    lines = []
    for name in sorted(RULES):
        summaries[name] = RULES[name].summary
        lines.append(f"{name:24}{summaries[name]}")
    return Outcome(summaries, "\n".join(lines))


def _explain_rule(name: str) -> Outcome:
    """Give a rule's whole explanation. Its JSON has those of the rule's fields that are text."""
    from upslope.doctor.pages import explanation
    from upslope.doctor.rules import rule_named

    rule = rule_named(name)
    text_fields = {}
    for key, value in vars(rule).items():
        if isinstance(value, str):
            text_fields[key] = value
    return Outcome(text_fields, explanation(rule))
