"""Policy-gradient agents that are correct and fast.

The names in `__all__` are the public interface. Each is imported on first use, so that importing
the package loads neither torch nor Numba.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from upslope.errors import Error

__all__ = [
    "A2C",
    "PPO",
    "REINFORCE",
    "Error",
    "Evaluation",
    "Policy",
    "Run",
    "evaluate",
    "load",
    "train",
]

if TYPE_CHECKING:
    from upslope.api import Run, evaluate, load, train
    from upslope.policy.policy import Policy
    from upslope.settings.algorithms import A2C, PPO, REINFORCE
    from upslope.training.evaluation import Evaluation
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'upslope' has no attribute {name!r}")
        light = name in ("A2C", "PPO", "REINFORCE")
        return getattr(
            import_module("upslope.settings.algorithms" if light else "upslope.api"), name
        )

    def __dir__() -> list[str]:
        return __all__
