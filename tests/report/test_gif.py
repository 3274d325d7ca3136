"""`upslope eval --gif`."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageSequence

import upslope
from upslope.report.frames import picture
from upslope.report.gif import MAX_FRAMES

ENVS = """
import io, gymnasium, numpy as np, upslope

class Fade(gymnasium.Env):
    '''Its picture is white for the share of the episode that has passed.'''
    observation_space = action_space = gymnasium.spaces.Discrete(2)
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, length=4, render_mode=None):
        self.length, self.render_mode = length, render_mode

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return 0, {}

    def step(self, action):
        self.time += 1
        return 0, 1, self.time == self.length, False, {}

    def render(self):
        return self.pixels(self.time) if self.render_mode == "rgb_array" else None

    def pixels(self, time):
        return np.arange(1600).reshape(40, 40) < 1600 * time / self.length

class Modeless(Fade):
    def __init__(self):
        super().__init__()

class Old(Modeless):
    def render(self, mode="human"):
        return {"rgb_array": self.pixels(self.time)}[mode]

class Typed(Modeless):
    metadata = {"render.modes": ["human", "ansi"]}

    def render(self, mode="human"):
        return {"ansi": io.StringIO("#" * self.time + "\\x1b[41m@\\x1b[0m\\n")}[mode]

class Plain:
    def reset(self):
        return 0

    def step(self, state, action):
        return state + 1, 1, state == 3

    def render(self, state):
        return Fade().pixels(state)

class Blind(Fade):
    render = gymnasium.Env.render

class Printing(Fade):
    def render(self):
        print("#")

class Needy(Fade):
    def render(self):
        import paint_box.brushes

adapted = upslope.adapt(Plain, actions=2, max_steps=9)
gymnasium.registry.pop("Old-v0", None)
gymnasium.register("Old-v0", Old, disable_env_checker=True)

def vector(render_mode=None):
    return gymnasium.vector.SyncVectorEnv([lambda: Fade(render_mode=render_mode)] * 2)
"""


@pytest.fixture
def filmed(command):
    Path("envs.py").write_text(ENVS)

    def filmed(env, *flags):
        assert command("train", "ppo", env, "--steps=1", "--horizon=2", "--out=run")[0] == 0
        return command("eval", "run", "--gif=run/play.gif", "--episodes=1", *flags)

    return filmed


def frames():
    with Image.open("run/play.gif") as gif:
        return [
            (np.array(x.convert("RGB")), x.info["duration"]) for x in ImageSequence.Iterator(gif)
        ]


def whiteness():
    return [(pixels > 128).mean() for pixels, _ in frames()]


@pytest.mark.parametrize("name", ["Fade", "Modeless", "Old", "Old-v0", "adapted", "vector"])
def test_every_step_is_filmed_from_the_first_state_to_the_last(filmed, name):
    assert filmed(f"envs.py:{name}")[0] == 0
    assert whiteness() == [0, 0.25, 0.5, 0.75, 1]
    assert [duration for _, duration in frames()] == [100, 100, 100, 100, 700]


def test_short_episodes_follow_one_another_and_the_report_shows_them(filmed):
    result = json.loads(filmed("envs.py:Fade", "--episodes=50", "--json")[1])
    assert whiteness() == [0, 0.25, 0.5, 0.75, 1] * 8
    assert (result["returns"], result["gif"]) == ([4] * 50, "run/play.gif")
    assert "data:image/gif;base64,R0lGOD" in Path(result["report"]).read_text()


def test_a_long_episode_is_thinned_evenly(filmed):
    assert filmed("envs.py:Fade", "--env-option=length=1600")[0] == 0
    assert 1600 / 4 < MAX_FRAMES < 1600 / 2
    np.testing.assert_allclose(whiteness(), np.linspace(0, 1, 401))


def test_text_is_drawn_with_its_marks(filmed):
    assert filmed("envs.py:Typed")[0] == 0
    gold = [((x[..., 0] > 200) & (x[..., 2] < 50)).any(axis=0).argmax() for x, _ in frames()]
    assert np.diff(gold).tolist() == [11] * 4


@pytest.mark.parametrize("env", ["upslope/Routing-v0", "upslope/Rotation-v0", "Pendulum-v1"])
def test_registered_envs_move_and_score_the_same_as_unfilmed(filmed, command, env):
    out = filmed(env)[1]
    assert out.startswith(command("eval", "run", "--episodes=1")[1])
    assert len(frames()) > 1


def test_atari_is_filmed_in_colour_at_the_screens_size(command):
    options = {"img_height": 20, "img_width": 20, "max_num_frames_per_episode": 200}
    settings = upslope.PPO(envs=1, horizon=4)
    upslope.train("ALE/Pong-v5", settings, steps=1, env_options=options, out="run")
    assert command("eval", "run", "--gif=run/play.gif", "--episodes=1")[0] == 0
    assert len(frames()) > 20
    assert frames()[-1][0].shape == (210, 160, 3)
    np.testing.assert_allclose(frames()[-1][0][100, 3], [144, 72, 17], atol=4)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("envs.py:Blind", "Blind cannot be filmed: it does not render"),
        ("envs.py:Printing", "should return a [height, width, 3] array or text, not None"),
        ("envs.py:Needy", "pip install paint_box"),
        ("CartPole-v1", "pip install pygame-ce"),
    ],
)
def test_an_env_that_cannot_render_gets_an_error_and_its_score(filmed, env, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "pygame", None)
    status, out, err = filmed(env)
    assert out.startswith("Mean return over 1 episode of")
    assert (status, message in err, Path("run/play.gif").exists()) == (2, True, False)


@pytest.mark.parametrize(
    "frame", [np.full((8, 8, 3), 0.5), np.full((8, 8, 4), 127.0), np.full((800, 800, 1), 127)]
)
def test_pictures_of_any_kind_come_to_one_size_and_scale(frame):
    assert np.array_equal(picture(frame), np.full((400, 400, 3), 127))
