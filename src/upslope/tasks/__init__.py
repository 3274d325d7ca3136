"""Upslope's own envs. `import upslope` registers them with Gymnasium."""

from typing import Any


def register_tasks(gymnasium: Any) -> None:
    if "upslope/Routing-v0" not in gymnasium.registry:
        gymnasium.register(
            "upslope/Routing-v0", "upslope.tasks.routing:Routing", max_episode_steps=50
        )
        gymnasium.register("upslope/Rotation-v0", "upslope.tasks.rotation:Rotation")
        limits = {"CartPole": 500, "Pendulum": 200, "Routing": 50, "Rotation": None}
        for name, limit in limits.items():
            entry_point = f"upslope.envs.compiled.tasks:{name.lower()}"
            gymnasium.register(f"upslope/Compiled{name}-v0", entry_point, max_episode_steps=limit)
