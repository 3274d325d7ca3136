"""The edit for worker processes that all draw the same random numbers."""

import ast

from upslope.doctor.analysis.trace import Site
from upslope.doctor.edits.changes import bracketed, insert_before, replace
from upslope.doctor.edits.edit import Edit, Edits, Unsafe
from upslope.doctor.edits.recorded import statement_at
from upslope.doctor.edits.source import (
    body_after_preamble,
    enclosing,
    find_all,
    find_calls,
    find_reads,
    last_part,
    name_of_module,
    parameters_of,
    text_of,
    the_first,
)
from upslope.doctor.syntax import callee

_WORKER_NUMBERS = ("rank", "worker_id", "idx", "wid")
"""What scripts usually call the number that tells one worker from another."""


def seed_each_worker(site: Site | None) -> Edits:
    """Add the worker's number to each seed in the function around this line, which a worker runs.

    Before: torch.manual_seed(1)
    After:  torch.manual_seed(1 + rank)
    """
    function = the_first(enclosing(statement_at(site), ast.FunctionDef))
    worker_number = _find_worker_number(function)
    if worker_number is None:
        return

    changes = []
    seeds_torch = False
    for call in find_calls(function, "seed", "manual_seed"):
        if not call.args:
            continue
        if callee(call) == "manual_seed":
            seeds_torch = True
        if find_reads(worker_number, call):
            continue
        seed = call.args[0]
        if text_of(seed) == "0":
            changes.append(replace(seed, worker_number))
        else:
            changes.append(replace(seed, f"{bracketed(seed)} + {worker_number}"))

    if not seeds_torch:  # Forked workers all start with a copy of the parent's generator.
        first_statement = the_first(body_after_preamble(function))
        torch = name_of_module("torch", function)
        changes.append(insert_before(first_statement, f"{torch}.manual_seed({worker_number})"))
    yield Edit(changes, Unsafe("A seed may define the task, or be meant to change between runs."))


def _find_worker_number(function: ast.FunctionDef) -> str | None:
    """Name the function's parameter, or its class's attribute, that seems to number the workers."""
    names = parameters_of(function)
    for worker_class in enclosing(function, ast.ClassDef):
        for attribute in find_all(worker_class, ast.Attribute):
            names.append(text_of(attribute))
    for name in names:
        if last_part(name) in _WORKER_NUMBERS:
            return name
    return None
