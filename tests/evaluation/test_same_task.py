"""A score is of the task that was asked for."""

import json
from pathlib import Path

import gymnasium
import onnx
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import NormalizeObservation, NormalizeReward, TimeLimit, vector
from homemade import Walk

import upslope
from upslope.errors import InputError

TINY = upslope.PPO(envs=2, horizon=4)

PAY = """
import gymnasium, tiny_envs
def make(): return gymnasium.wrappers.TransformReward(tiny_envs.Ladder(), lambda r: SCALE * r)
def doubled(env): return gymnasium.wrappers.TransformReward(env, lambda r: 2 * r)
"""


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: TimeLimit(NormalizeReward(Walk()), 9), "NormalizeReward"),
        (lambda: NormalizeObservation(Walk()), "NormalizeObservation"),
        (lambda: vector.NormalizeReward(SyncVectorEnv([Walk])), "NormalizeReward"),
        (lambda: vector.NormalizeObservation(SyncVectorEnv([Walk])), "NormalizeObservation"),
        (lambda: SyncVectorEnv([lambda: NormalizeReward(Walk())]), "NormalizeReward"),
        (lambda: AsyncVectorEnv([lambda: NormalizeReward(Walk())]), "NormalizeReward"),
    ],
)
def test_a_running_normalizer_is_refused_wherever_it_stands(make, name):
    with pytest.raises(InputError, match=f"wrapped in {name}.*Leave that wrapper out"):
        upslope.train(make, TINY, steps=1, out="run")
    with pytest.raises(InputError, match=name):
        upslope.evaluate("random", make, episodes=1)
    assert list(Path().iterdir()) == []


def test_a_frozen_normalizer_is_only_a_scale():
    def make():
        env = NormalizeReward(Walk())
        env.return_rms.var, env.update_running_mean = 4.0, False
        return env

    scaled, plain = (upslope.evaluate("random", env, episodes=3).mean for env in (make, Walk))
    assert scaled == pytest.approx(plain / 2)


def test_a_policys_wrappers_are_not_dropped_in_silence(command):
    Path("pay.py").write_text(PAY.replace("SCALE", "1"))
    upslope.train("pay.py:make", TINY, steps=1, wrappers=["pay.py:doubled"], out="run")
    policy = upslope.load("run")
    with pytest.raises(InputError, match=r"pay.py:doubled.*wrappers=\[\]"):
        upslope.evaluate(policy, "pay.py:make", episodes=1)
    wrapped, bare = (
        upslope.evaluate(policy, "pay.py:make", episodes=1, wrappers=wrappers).mean
        for wrappers in (["pay.py:doubled"], ())
    )
    assert wrapped == 2 * bare != 0

    assert "pay.py:doubled" in command("export", "run", "--onnx=a.onnx")[1]
    assert [(note.key, note.value) for note in onnx.load("a.onnx").metadata_props] == [
        ("wrappers", "doubled")
    ]


def test_a_baseline_is_drawn_only_for_the_code_that_was_trained_on(command):
    Path("pay.py").write_text(PAY.replace("SCALE", "1"))
    upslope.train("pay.py:make", TINY, steps=1, wrappers=["pay.py:doubled"], out="run")
    assert "changed" not in command("eval", "run", "--baseline=random")[1]
    drawn = Path("run/baselines.json").read_text()
    Path("pay.py").write_text(PAY.replace("SCALE", "100"))
    assert "code has changed" in command("eval", "run", "--baseline=random")[1]
    assert Path("run/baselines.json").read_text() == drawn
    assert list(json.loads(drawn)) == ["random"]


class Late(Walk):
    """Its `info` is the integer 0 about half of the time."""

    def step(self, action):
        lateness = max(0, self.np_random.uniform(-0.9, 0.9))
        info = {"lateness": lateness, "inner": {"lateness": lateness or False}}
        return *super().step(action)[:2], True, False, info | {"action_mask": [1, 0]}


@pytest.mark.parametrize("mode", list(gymnasium.vector.AutoresetMode))
@pytest.mark.parametrize("as_list", [False, True])
def test_a_vector_envs_info_is_that_of_its_envs(mode, as_list):
    def make():
        envs = SyncVectorEnv([Late] * 8, autoreset_mode=mode)
        return vector.DictInfoToList(envs) if as_list else envs

    alone = upslope.evaluate("random", Late, episodes=40).info
    assert alone["lateness"] == alone["inner/lateness"] > 0.1
    assert upslope.evaluate("random", make, episodes=40).info == pytest.approx(alone)
