"""Upslope's own envs. `import upslope` registers them with Gymnasium."""

from types import ModuleType

_ROUTING_MAX_STEPS = 50
_COMPILED_MAX_STEPS = {
    "CartPole": 500,
    "Pendulum": 200,
    "Routing": _ROUTING_MAX_STEPS,
    "Rotation": None,
}
"""The time limit of each compiled task, which is that of its Python form."""


def register_tasks(gymnasium: ModuleType) -> None:
    """Register each env under `upslope/`, unless that has been done.

    The caller passes in Gymnasium, so that importing this module does not import it.
    """
    if "upslope/Routing-v0" in gymnasium.registry:
        return
    gymnasium.register(
        "upslope/Routing-v0", "upslope.tasks.routing:Routing", max_episode_steps=_ROUTING_MAX_STEPS
    )
    gymnasium.register("upslope/Rotation-v0", "upslope.tasks.rotation:Rotation")
    for name, max_steps in _COMPILED_MAX_STEPS.items():
        entry_point = f"upslope.envs.compiled.tasks:{name.lower()}"
        gymnasium.register(f"upslope/Compiled{name}-v0", entry_point, max_episode_steps=max_steps)
