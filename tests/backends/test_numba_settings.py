"""Numba's own environment variables never crash a run."""

import os
import subprocess
import sys
from pathlib import Path

import numba
import pytest

import upslope
from upslope.errors import InputError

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


def test_without_the_jit_the_fused_learner_is_refused_and_autograd_trains(monkeypatch):
    monkeypatch.setattr(numba.config, "DISABLE_JIT", 1)
    with pytest.raises(InputError, match=r"NUMBA_DISABLE_JIT.*autograd"):
        upslope.train("CartPole-v1", steps=1, backend="fused", out="run")
    assert not Path("run").exists()
    assert upslope.train("CartPole-v1", steps=1, backend="autograd").metrics


def test_without_the_jit_a_compiled_env_is_refused(monkeypatch):
    monkeypatch.setattr(numba.config, "DISABLE_JIT", 1)
    with pytest.raises(InputError, match="NUMBA_DISABLE_JIT"):
        upslope.train("upslope/CompiledCartPole-v0", steps=1, backend="autograd")
