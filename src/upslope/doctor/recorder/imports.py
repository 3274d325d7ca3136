"""Run a function once the script has imported a module."""

from __future__ import annotations

import importlib.util
import sys
from typing import Any, Callable


class _Watcher:
    def __init__(self, name: str, then: Callable[[Any], None]) -> None:
        self._name, self._then, self._searching = name, then, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_then_call(module: Any) -> None:
                execute(module)
                if module.__name__ == name:  # A loader may serve other modules too.
                    self._then(module)

            spec.loader.exec_module = execute_then_call
        return spec


def after(name: str, then: Callable[[Any], None]) -> None:
    sys.meta_path.insert(0, _Watcher(name, then))
