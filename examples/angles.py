"""Actions that are angles: the same task with two distributions, and how far each misses.

python examples/angles.py
"""

import numpy as np

import upslope


def misses(policy: "upslope.Policy") -> np.ndarray:
    """In radians, for targets every half degree from −π to π, at each of the five steps."""
    targets, progress = map(
        np.ravel, np.meshgrid(np.linspace(-np.pi, np.pi, 721), np.arange(5) / 5)
    )
    angles = policy.act(np.column_stack([np.cos(targets), np.sin(targets), progress]))[:, 0]
    return np.abs((angles - targets + np.pi) % (2 * np.pi) - np.pi)


if __name__ == "__main__":
    for distribution in "circular", "squashed":
        run = upslope.train(
            "upslope/Rotation-v0", upslope.PPO(distribution=distribution), steps=2e5
        )
        missed = misses(run.policy)
        print(f"{distribution}: {missed.mean():.3f} rad on average, {missed.max():.3f} at worst")
