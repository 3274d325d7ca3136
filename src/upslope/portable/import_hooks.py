"""Runs a function once a module is imported, so that Upslope need not import it itself."""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any, Callable


def after_import(name: str, action: Callable[[Any], None]) -> Callable[[], None]:
    """Call `action` with the module: now if it is loaded, or else as soon as it is.

    Returns a function that cancels the call.
    """
    finder = _Finder(name, action)
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, finder)

    def cancel() -> None:
        if finder in sys.meta_path:
            sys.meta_path.remove(finder)

    return cancel


class _Finder:
    """Lets the other finders find one module, and adds the action to its loader."""

    def __init__(self, name: str, action: Callable[[Any], None]) -> None:
        self._name = name
        self._action = action
        self._is_searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Return the module's usual spec, changed so that loading it also runs the action."""
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True  # The search below asks every finder, and so this one again.
        try:
            spec = find_spec(name)
        finally:
            self._is_searching = False
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:  # A loader may serve other modules too.
                self._action(module)

        spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec
