"""Where is the number set that some line uses, as by `--lr` or `GAMMA = 0.5`?

The names in the line are followed back through their *bindings*: assignments, arguments, defaults,
dict entries, command-line options and the results of functions. Scopes are ignored, so all names
that are spelled alike count as one, and `--batch-size` is `BATCH_SIZE`.

This only places a finding. The setting's effect was measured, and so was its value where it has
one. A *site* is a file and a line. `uses` are the sites that the number flows to. With `loops`, the
loops around them count too, and the conditions in those loops.
"""

import ast
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from upslope.doctor.analysis.landmarks import Landmarks
from upslope.doctor.analysis.trace import Site
from upslope.doctor.syntax import callee

_MAX_DEPTH = 6
"""A number is followed through this many names at most."""
_SAME_VALUE = 2e-3
"""How far a measured value may be from the one in the text, relative to it."""
_ARITHMETIC = {"min", "max", "exp", "float", "int", "clip", "interp", "abs", "pow", "sqrt"}
_UNIFORM_DRAWS = {"random", "rand", "uniform", "random_sample"}
_ORDERINGS = (ast.Lt, ast.Gt, ast.LtE, ast.GtE)


class _Code(NamedTuple):
    """An expression or a statement, and the file that it is in."""

    file: str
    node: ast.AST

    @property
    def site(self) -> Site:
        return self.file, getattr(self.node, "lineno", 1)


class _Number(NamedTuple):
    """A number that is written in the code."""

    site: Site
    value: float
    is_alone: bool
    """Whether it is the whole of what a name is set to."""


class Definitions:
    """Finds the lines that set numbers. Most searches return a list of one site, or of none."""

    def __init__(self, landmarks: Landmarks) -> None:
        """Collect the bindings of every name in the files of `landmarks`."""
        self._landmarks = landmarks
        self._first_draw: _Code | None = None
        """The first comparison with a random number, as in `random() < epsilon`."""
        parameters_by_callee: dict[str, list[str]] = {}
        nodes = list(landmarks.nodes())
        for file, node in nodes:
            parameters_by_callee |= _parameters_of(node)
            if self._first_draw is None and isinstance(node, ast.Compare) and _has_draw(node):
                self._first_draw = _Code(file, node)

        self._bindings: dict[str, list[_Code]] = defaultdict(list)
        """All that each name is ever set to."""
        for file, node in nodes:
            for name, value in _bindings_in(node, parameters_by_callee):
                self._bindings[_normalized(name)].append(_Code(file, value))
        # Defaults come last, since what a call passes overrides them.
        for file, node in nodes:
            for name, value in _defaults_in(node):
                self._bindings[_normalized(name)].append(_Code(file, value))

    def of_value(
        self, value: float, uses: Iterable[Site | None], loops: bool = False
    ) -> list[Site]:
        """Find the line that sets this number, searching back from the lines that use it.

        If `uses` holds the line `Adam(parameters, lr=LR)` and `value` is 0.1, this finds
        `LR = 0.1`. With `loops`, the search also starts from the loops and conditions around those
        lines.
        """
        matches = []
        for number in self._numbers_behind(uses, loops):
            # A 1 or a 2 within an expression is more likely an index.
            may_be_setting = number.is_alone or value not in (1, 2)
            if may_be_setting and math.isclose(number.value, value, rel_tol=_SAME_VALUE):
                matches.append(number)
        if loops:  # A loop holds many numbers, so one with a name of its own goes first.
            matches.sort(key=lambda number: not number.is_alone)
        if not matches:
            return []
        return [matches[0].site]

    def of_at_least(
        self, least: float, uses: Iterable[Site | None], loops: bool = False
    ) -> list[Site]:
        """Find the line that sets the smallest number above `least`, on its way to `uses`."""
        for number in sorted(self._numbers_behind(uses, loops), key=lambda number: number.value):
            if number.value > least:
                return [number.site]
        return []

    def of_name(self, name: str) -> list[Site]:
        """Find the first line that sets a name, which must be given in lower case."""
        bindings = self._bindings.get(name)
        if not bindings:
            return []
        return [bindings[0].site]

    def of_a_zero(self, uses: Iterable[Site | None]) -> list[Site]:
        """Find where a name that `uses` depend on is set to zero, and never changed."""
        sites_of_constants = set()
        for bindings in self._bindings.values():
            if len(bindings) == 1:
                sites_of_constants.add(bindings[0].site)
        for number in self._numbers_behind(uses, loops=False):
            if number.is_alone and number.value == 0 and number.site in sites_of_constants:
                return [number.site]
        return []

    def of_a_chance(self, uses: Iterable[Site | None]) -> list[Site]:
        """Find the numbers behind the condition that decides whether `uses` run, such as ε's.

        Returns them all, with those likeliest to set a decay first, and then the condition itself.
        """
        condition = self._deciding_condition(uses)
        if condition is None:
            return []
        numbers = list(self._numbers_in([condition], through_calls=False))
        numbers.sort(key=_rank_as_decay)
        return [number.site for number in numbers] + [condition.site]

    def _deciding_condition(self, uses: Iterable[Site | None]) -> _Code | None:
        """Return the comparison that likeliest decides whether `uses` run, as `random() < ε` does.

        First choice is one with a random number near `uses`, and second is one with a random number
        anywhere. Failing both, any comparison near `uses` will do.
        """
        nearby = []
        for site in uses:
            if site:
                nearby += self._comparisons_near(site)
        for comparison in nearby:
            if _has_draw(comparison.node):
                return comparison
        return self._first_draw or next(iter(nearby), None)

    def _comparisons_near(self, site: Site) -> list[_Code]:
        """Return the `<` and `>` in the innermost function or loop around a line, nearest first."""
        file, line = site
        scope = None
        for node in self._landmarks.around(site):  # The nodes that hold the line, outermost first.
            if isinstance(node, ast.FunctionDef | ast.For | ast.While):
                scope = node
        if scope is None:
            return []
        comparisons = []
        for node in ast.walk(scope):
            if isinstance(node, ast.Compare) and isinstance(node.ops[0], _ORDERINGS):
                comparisons.append(_Code(file, node))
        return sorted(comparisons, key=lambda comparison: abs(comparison.site[1] - line))

    def _numbers_behind(self, uses: Iterable[Site | None], loops: bool) -> Iterator[_Number]:
        """Yield the numbers that these lines depend on, nearest first."""
        starts = []
        for site in uses:
            if site:
                file, _ = site
                for node in self._code_at(site, loops):
                    starts.append(_Code(file, node))
        return self._numbers_in(starts, through_calls=True)

    def _code_at(self, site: Site, loops: bool) -> Iterator[ast.AST]:
        """Yield the pieces of code from which to search for the numbers that a line depends on.

        That is the statement at the line, or only its header if it is a `for`, `while` or `if`.
        With `loops`, it is also the header of each such block around the line, and the condition of
        each `if` directly inside those blocks. Those decide how often the line runs, as
        `if step % 500 == 0:` does.
        """
        _, line = site
        innermost_first = reversed(self._landmarks.around(site))
        for node in innermost_first:
            is_simple_statement = isinstance(node, ast.stmt) and not hasattr(node, "body")
            if is_simple_statement:
                yield node
            elif isinstance(node, ast.For | ast.While | ast.If):
                header = node.iter if isinstance(node, ast.For) else node.test
                if loops or header.lineno == line:
                    yield header
                for statement in node.body:
                    if loops and isinstance(statement, ast.If):
                        yield statement.test

    def _numbers_in(self, starts: list[_Code], through_calls: bool) -> Iterator[_Number]:
        """Yield the numbers in some code, then those that its names are set to, and so on.

        Starting from `lr * 0.5`, this yields 0.5, and then the 3e-4 of `lr = 3e-4`. If
        `through_calls` is false, the arguments of calls are not searched, except for arithmetic
        such as `max` or `exp`.
        """
        level = starts
        followed = set()
        for _ in range(_MAX_DEPTH):
            next_level: list[_Code] = []
            for code in level:
                for node in _walk(code.node, through_calls):
                    value = _number_in(node)
                    name = _name_in(node)
                    if value is not None:
                        site = _Code(code.file, node).site
                        yield _Number(site, value, is_alone=node is code.node)
                    elif name is not None and name not in followed:
                        followed.add(name)
                        next_level += self._bindings.get(name, ())
            level = next_level


def _rank_as_decay(number: _Number) -> tuple[bool, bool]:
    """Rank a number by how likely it sets a decay, as 0.995, 1e-4 or 10,000 do. Lower is likelier.

    Last come 0 and 1, and before them what looks like a floor of ε or a small count.
    """
    is_floor_or_count = 0.01 <= number.value <= 0.8 or 1 < number.value < 10
    return number.value in (0, 1), is_floor_or_count


def _has_draw(code: ast.AST) -> bool:
    """Tell whether some code draws a uniform random number."""
    for node in ast.walk(code):
        if isinstance(node, ast.Call) and callee(node) in _UNIFORM_DRAWS:
            return True
    return False


def _walk(node: ast.AST, through_calls: bool) -> Iterator[ast.AST]:
    """Yield a node and all within it, depth first.

    Without `through_calls`, this skips the `a` of `a.b`, and the arguments of every call that is
    not arithmetic such as `max` or `exp`.
    """
    yield node
    children: Iterable[ast.AST] = ()
    if through_calls or not isinstance(node, ast.Call | ast.Attribute):
        children = ast.iter_child_nodes(node)
    elif isinstance(node, ast.Call) and callee(node) in _ARITHMETIC:
        children = node.args
    for child in children:
        yield from _walk(child, through_calls)


def _number_in(node: ast.AST) -> float | None:
    """Return the number that a node is, if it is one. `True` is not."""
    match node:
        case ast.Constant(value=int(value) | float(value)) if not isinstance(value, bool):
            return value
    return None


def _name_in(node: ast.AST) -> str | None:
    """Return the name that a node reads or calls. A string counts, since it may be a key."""
    match node:
        case ast.Constant(value=str(name)) | ast.Name(id=name) | ast.Attribute(attr=name):
            return _normalized(name)
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
            return _normalized(name)
    return None


def _normalized(name: str) -> str:
    """Return one spelling for `--batch-size`, `batch_size` and `BATCH_SIZE`."""
    return name.lstrip("-").replace("-", "_").lower()


def _parameters_of(node: ast.AST) -> dict[str, list[str]]:
    """Return a function's or a class's name, with the parameters that a call of it fills."""
    if isinstance(node, ast.FunctionDef):
        return {node.name: _parameter_names(node)}
    if isinstance(node, ast.ClassDef):
        for member in reversed(node.body):
            if isinstance(member, ast.FunctionDef) and member.name == "__init__":
                return {node.name: _parameter_names(member)}
    return {}


def _parameter_names(function: ast.FunctionDef) -> list[str]:
    return [parameter.arg for parameter in function.args.args if parameter.arg != "self"]


def _bindings_in(
    node: ast.AST, parameters_by_callee: dict[str, list[str]]
) -> Iterator[tuple[str, ast.AST]]:
    """Yield each name that a node sets, with what it is set to.

    Setting is meant broadly. `lr = 0.1`, `{"lr": 0.1}`, `train(lr=0.1)` and
    `add_argument("--lr", default=0.1)` all count. So does `train(0.1)`, for which
    `parameters_by_callee` gives the names of each function's parameters.
    """
    match node:
        case ast.Assign(targets=targets, value=value):
            for target in targets:
                yield from _assignments(target, value)
        case ast.AnnAssign(target=target, value=ast.expr() as value):
            yield from _assignments(target, value)
        case ast.AugAssign(target=target, value=value):
            yield from _assignments(target, value)
        case ast.FunctionDef(name=name):  # A function's name is set to whatever it returns.
            for inner in ast.walk(node):
                if isinstance(inner, ast.Return) and inner.value:
                    yield name, inner.value
        case ast.Dict(keys=keys, values=values):
            for key, value in zip(keys, values, strict=True):
                if isinstance(key, ast.Constant) and isinstance(key.value, str):
                    yield key.value, value
        case ast.Call(func=ast.Attribute(attr="add_argument")):
            yield from _option_defaults(node)
        case ast.Call(args=arguments, keywords=keywords):
            parameter_names = parameters_by_callee.get(callee(node), ())
            yield from zip(parameter_names, arguments, strict=False)
            for keyword in keywords:
                if keyword.arg:
                    yield keyword.arg, keyword.value


def _option_defaults(call: ast.Call) -> Iterator[tuple[str, ast.AST]]:
    """Yield each flag of a call of argparse's `add_argument`, with the option's default."""
    for flag in call.args:
        for keyword in call.keywords:
            if isinstance(flag, ast.Constant) and keyword.arg == "default":
                yield str(flag.value), keyword.value


def _defaults_in(node: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    """If a node is a function's parameter list, yield each parameter's name with its default."""
    if isinstance(node, ast.arguments):
        # The defaults belong to the last parameters, so the two are paired from the end.
        for parameter, default in zip(reversed(node.args), reversed(node.defaults), strict=False):
            yield parameter.arg, default


def _assignments(target: ast.AST, value: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    """Yield each name, attribute or string key that `target = value` sets, with its value."""
    match target:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            yield name, value
        case ast.Subscript(slice=ast.Constant(value=str(name))):
            yield name, value
        case ast.Tuple(elts=targets):
            values = value.elts if isinstance(value, ast.Tuple) else [value] * len(targets)
            for inner_target, inner_value in zip(targets, values, strict=False):
                yield from _assignments(inner_target, inner_value)
