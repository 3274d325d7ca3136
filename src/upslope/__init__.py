"""Policy-gradient agents that are correct and fast.

The names in `__all__` are the public interface. Each is imported on first use, so that importing
the package is quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from upslope.errors import Error
from upslope.portable.import_hooks import after_import
from upslope.tasks import register_tasks

__all__ = [
    "A2C",
    "A3C",
    "PPO",
    "REINFORCE",
    "Error",
    "Evaluation",
    "GePPO",
    "Policy",
    "Run",
    "adapt",
    "check",
    "compiled",
    "diagnose",
    "evaluate",
    "from_sb3",
    "load",
    "resume",
    "train",
]

after_import("gymnasium", register_tasks)

if TYPE_CHECKING:
    from upslope.api import Evaluation, Policy, Run, evaluate, from_sb3, load, resume, train
    from upslope.config.algorithms import A2C, A3C, PPO, REINFORCE, GePPO
    from upslope.doctor.examination import diagnose
    from upslope.env_check.check import check
    from upslope.envs.compiled.env import compiled
    from upslope.envs.plain_class import adapt
else:
    _MODULES = {
        "A2C": "upslope.config.algorithms",
        "A3C": "upslope.config.algorithms",
        "PPO": "upslope.config.algorithms",
        "REINFORCE": "upslope.config.algorithms",
        "Evaluation": "upslope.api",
        "GePPO": "upslope.config.algorithms",
        "Policy": "upslope.api",
        "Run": "upslope.api",
        "adapt": "upslope.envs.plain_class",
        "check": "upslope.env_check.check",
        "compiled": "upslope.envs.compiled.env",
        "diagnose": "upslope.doctor.examination",
        "evaluate": "upslope.api",
        "from_sb3": "upslope.api",
        "load": "upslope.api",
        "resume": "upslope.api",
        "train": "upslope.api",
    }

    def __getattr__(name: str) -> object:
        """Import a public name from its module, when it is asked for."""
        if name not in _MODULES:
            raise AttributeError(f"module 'upslope' has no attribute {name!r}")
        return getattr(import_module(_MODULES[name]), name)

    def __dir__() -> list[str]:
        return __all__
