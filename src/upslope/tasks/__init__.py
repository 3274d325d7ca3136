"""Upslope's own envs. `import upslope` registers them with Gymnasium."""

import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any


def register_tasks() -> None:
    if "gymnasium" in sys.modules:
        _register(sys.modules["gymnasium"])
    else:
        sys.meta_path.insert(0, _Finder())


def _register(gymnasium: Any) -> None:
    if "upslope/Routing-v0" not in gymnasium.registry:
        gymnasium.register(
            "upslope/Routing-v0", "upslope.tasks.routing:Routing", max_episode_steps=50
        )
        gymnasium.register("upslope/Rotation-v0", "upslope.tasks.rotation:Rotation")


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _register(module)


class _Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != "gymnasium":
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, _Finder))
        spec = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec
