"""Numba's own environment variables never crash a run."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ON_A_HOST = """
import sys
from numba.core import codegen

codegen.get_host_cpu_features = lambda: sys.argv[1]
from upslope.backends.numba.actor import act
from upslope.backends.numba import LANES

print(LANES, act.py_func.__qualname__)
"""


def lanes_and_cache_name(host_features, **variables):
    inherited = {name: text for name, text in os.environ.items() if "NUMBA_CPU" not in name}
    words = [sys.executable, "-c", ON_A_HOST, host_features]
    output = subprocess.check_output(words, env=inherited | variables, text=True)
    lanes, name = output.split()
    return int(lanes), name


def test_kernels_of_two_vector_widths_never_share_a_cache():
    """With the generic CPU, Numba's own key for its cache is the same on every host."""
    wide_lanes, wide_name = lanes_and_cache_name("+avx2,+avx512f")
    generic_lanes, generic_name = lanes_and_cache_name("+avx2,+avx512f", NUMBA_CPU_NAME="generic")
    assert (wide_lanes, generic_lanes) == (16, 8)
    assert wide_name != generic_name


@pytest.mark.parametrize(
    ("env", "advice"),
    [("CartPole-v1", "set backend to 'autograd'"), ("upslope/CompiledCartPole-v0", "plain Python")],
)
def test_without_the_jit_what_needs_machine_code_is_refused(env, advice):
    words = [sys.executable, "-m", "upslope", "train", "ppo", env, "--backend=fused", "--out=run"]
    variables = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    done = subprocess.run(words, env=variables, capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr.startswith("error: NUMBA_DISABLE_JIT is set")
    assert advice in done.stderr
    assert not Path("run").exists()
