"""Prints a checksum of the weights that short seeded runs end with.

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

ALGORITHMS = upslope.REINFORCE, upslope.A2C, upslope.PPO
ENVS = "CartPole-v1", "Pendulum-v1", "upslope/Routing-v0"


def checksum(policy: upslope.Policy) -> str:
    with tempfile.TemporaryDirectory() as folder:
        policy.save(path := Path(folder, "policy.safetensors"))
        arrays = sorted(load_file(path).items())
    return hashlib.sha256(b"".join(array.tobytes() for _, array in arrays)).hexdigest()[:16]


def main() -> None:
    for algorithm, backend, env, seed in product(ALGORITHMS, ("fused", "autograd"), ENVS, range(3)):
        run = upslope.train(env, algorithm(env_workers=0), steps=8192, seed=seed, backend=backend)
        print(algorithm.__name__, backend, env, seed, checksum(run.policy), flush=True)


if __name__ == "__main__":
    main()
