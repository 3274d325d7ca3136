"""Every public name, argument and flag that has been released is still there.

To add new ones to the record: `python tests/test_interface.py`. A line is taken out of it only
with an upgrade step in the changelog.
"""

import dataclasses
import inspect
from pathlib import Path

import upslope
from upslope import wrappers
from upslope.cli.main import build_parser

RELEASED = Path(__file__).parent / "fixtures/interface.txt"


def arguments(name, function):
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        place = "keyword" if each.kind is each.KEYWORD_ONLY else position
        is_settings = hasattr(each.default, "model_fields_set")
        default = type(each.default).__name__ if is_settings else repr(each.default)
        yield f"{name}({each.name}): {place}" + f", {default}" * (each.default is not each.empty)


def python_interface():
    yield from (f"wrappers.{name}" for name in wrappers.__all__)
    for name in upslope.__all__:
        yield name
        value = getattr(upslope, name)
        if inspect.isfunction(value):
            yield from arguments(name, value)
            continue
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        yield from (f"{name}.{field.name}" for field in fields)
        yield from (f"{name}({setting})" for setting in getattr(value, "model_fields", ()))
        for attribute, member in vars(value).items():
            if not attribute.startswith(("_", "model_")):
                yield f"{name}.{attribute}"
                if inspect.isfunction(member):
                    yield from arguments(f"{name}.{attribute}", member)


def flags():
    [commands] = build_parser()._subparsers._group_actions
    for command, parser in commands.choices.items():
        yield from (f"upslope {command} {flag}" for flag in parser._option_string_actions)


def test_what_was_released_is_still_offered():
    assert set(RELEASED.read_text().splitlines()) - {*python_interface(), *flags()} == set()


def test_what_is_offered_is_on_record():
    assert {*python_interface(), *flags()} - set(RELEASED.read_text().splitlines()) == set()


if __name__ == "__main__":
    lines = {*RELEASED.read_text().splitlines(), *python_interface(), *flags()}
    RELEASED.write_text("".join(f"{line}\n" for line in sorted(lines)))
