import math
from pathlib import Path

import numpy as np
import pytest

import upslope
from upslope.config.file import config_text, read_config
from upslope.config.run import RunConfig


@pytest.mark.parametrize("typed", [100_000, 1e5, "1e5", "1E5", "100_000", " 100000", np.int64(1e5)])
def test_counts_are_read_as_people_type_them(typed):
    horizon = upslope.PPO(horizon=typed).horizon
    assert (horizon, type(horizon)) == (100_000, int)


@pytest.mark.parametrize("typed", [(32, 8), [32, 8], "32,8", "32x8", "32 8", "(32, 8)"])
def test_widths_are_read_as_people_type_them(typed):
    assert upslope.PPO(hidden=typed).hidden == (32, 8)


def test_settings_are_frozen_keyword_only_values():
    settings = upslope.A2C(lr=0.5, hidden=7)
    assert len({settings, upslope.A2C(lr="0.5", hidden=[7])}) == 1
    with pytest.raises(ValueError, match="frozen"):
        settings.lr = 1
    with pytest.raises(TypeError):
        upslope.A2C(8)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gama": 0.9}, "PPO has no setting 'gama'. Did you mean 'gamma'"),
        ({"alpha": 0.1}, "no setting 'alpha'.* lr,"),
        ({"baseline": True}, "belongs to REINFORCE"),
        ({"lr": -1}, "lr cannot be -1: it should be greater than 0"),
        ({"lr": 0}, "lr cannot be 0"),
        ({"lr": math.inf}, "finite"),
        ({"lr": True}, "should be a number"),
        ({"lr": 1e-3, "lr_final": 1}, "lr_final .* is above lr"),
        ({"gamma": 1.01}, "gamma cannot be 1.01"),
        ({"gamma": math.nan}, "gamma cannot be nan"),
        ({"clip": math.nan}, "clip cannot be nan"),
        ({"entropy": -0.01}, "entropy cannot be"),
        ({"envs": 2.5}, "envs cannot be 2.5"),
        ({"envs": "1e999"}, "envs cannot be"),
        ({"envs": 2**63}, "less than"),
        ({"horizon": "100,000"}, "such as 100000, 100_000 or 1e5"),
        ({"hidden": (64, 0)}, "hidden cannot be 0"),
        ({"envs": 1, "horizon": 2}, "4 minibatches cannot be cut"),
        ({"distribution": "beta"}, "'gaussian', 'squashed' or 'circular'"),
        ({"env_workers": 17}, "17 env_workers cannot share 16 envs"),
    ],
)
def test_a_wrong_setting_is_explained(settings, message):
    with pytest.raises(upslope.Error, match=message):
        upslope.PPO(**settings)


def job_in(content):
    Path("config.toml").write_bytes(content)
    return RunConfig.from_flat(read_config(Path("config.toml")))


def test_a_job_survives_its_own_file():
    config = RunConfig(
        algorithm=upslope.PPO(lr=1 / 3, target_kl=math.inf, hidden=()),
        env='C:\\é "x"\n.py:Env',
        env_options={"a b": 'x"\n[versions]', "Map": [["S", "G"]], "nested": {"on": False}}
        | {"goal": (3, 0), "mode": None, "costs": {1: [(2,)]}, "lookalike": {"python": "1"}},
        seed=2**63 - 1,
    )
    assert job_in(config_text(config).encode()) == config


@pytest.mark.parametrize(
    "content",
    [
        b'algorithm = "a2c"\nsteps = 100_000\ngae_lambda = 1',
        b'\xef\xbb\xbfalgorithm = "a2c"\r\n\r\nsteps = 1e5\r\ngae_lambda = 1.0\r\n',
        b'Algorithm = "A2C"  # \xc3\xa9\rSTEPS = "1e5"\rgae-lambda = 1',
    ],
)
def test_config_files_are_read_as_people_save_them(content):
    assert job_in(content) == RunConfig(algorithm=upslope.A2C(gae_lambda=1), steps=100_000)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"algorithm = ppo", "not valid TOML.*line 1"),
        (b"lr = 1\nLR = 2", "sets lr twice"),
        (b"[ppo]\nlr = 1", "under no heading"),
        (b"env_options = 3", r"\[env_options\]"),
        (b'env_options.goal.python = "open(1)"', "not a Python literal"),
        (b"format = 5", "Upgrade Upslope"),
        (b'algorithm = "ppo"\nstep = 5', "no setting 'step'. Did you mean 'steps'"),
        ("lr = 1".encode("utf-16"), "Save it as UTF-8"),
        pytest.param(b"a = " + b"[" * 9999, "not valid TOML", id="deep"),
        pytest.param(b"#" * 2_000_000, "too large", id="large"),
    ],
)
def test_a_wrong_config_file_is_explained(content, message):
    with pytest.raises(upslope.Error, match=message):
        job_in(content)
