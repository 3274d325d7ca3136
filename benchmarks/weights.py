"""Print a checksum of the weights that short seeded runs end with.

Run it before and after a change that should leave training as it is, and compare the outputs. The
checksums depend on the CPU, so both runs have to be on one machine. A3C is left out: its workers
race.
"""

import hashlib
import tempfile
from itertools import product
from pathlib import Path

from safetensors.numpy import load_file

import upslope

ALGORITHMS = [upslope.REINFORCE, upslope.A2C, upslope.PPO]
BACKENDS = ["fused", "autograd"]
ENVS = ["CartPole-v1", "Pendulum-v1", "upslope/Routing-v0"]
SEEDS = range(3)


def checksum(policy):
    """Hash the arrays that the policy saves, in the order of their names."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "policy.safetensors")
        policy.save(path)
        arrays = load_file(path)
    digest = hashlib.sha256()
    for name in sorted(arrays):
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()[:16]


def main():
    for algorithm, backend, env, seed in product(ALGORITHMS, BACKENDS, ENVS, SEEDS):
        run = upslope.train(env, algorithm(env_workers=0), steps=8192, seed=seed, backend=backend)
        print(algorithm.__name__, backend, env, seed, checksum(run.policy), flush=True)


if __name__ == "__main__":
    main()
