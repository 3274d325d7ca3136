"""Both kinds of page in headless Chromium, with names that would be markup."""

import io
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from folders import invented
from gymnasium.envs.classic_control import CartPoleEnv
from PIL import Image
from playwright.sync_api import sync_playwright

import upslope

NAMES = ["<img src=x onerror=alert(1)>", "[bold]x"]
FIRST_COLOUR = (0x2F, 0x7E, 0xD8)


@pytest.fixture
def visit():
    """Opens a page, and holds that it loads nothing, logs nothing and fits the window."""
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
    if program is None:
        pytest.skip("Chromium is not on the PATH, so no page was opened in a browser")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program) as browser,
    ):

        def visit(file, width):
            page, heard = browser.new_page(viewport={"width": width, "height": 800}), []
            for kind in "console", "pageerror", "dialog", "request":
                page.on(kind, lambda event: heard.append(getattr(event, "url", event)))
            page.goto(address := Path(file).resolve().as_uri())
            assert heard == [address]
            assert page.evaluate("document.documentElement.scrollWidth") == width
            return page

        yield visit


def drawn(page):
    """For each plot, whether the first line's colour runs across most of it."""
    plots = [Image.open(io.BytesIO(plot.screenshot())) for plot in page.locator("svg.plot").all()]
    distances = [abs(np.asarray(plot.convert("RGB"), int) - FIRST_COLOUR).sum(-1) for plot in plots]
    return [(distance < 90).any(axis=0).mean() > 0.7 for distance in distances]


def train_under(name, command):
    env = type(name, (CartPoleEnv,), {})
    upslope.train(lambda: gymnasium.wrappers.TimeLimit(env(), 500), steps=8000, out=name)
    gif = f"--gif={name}/{name}.gif"
    status, out, _ = command("eval", name, "--env=CartPole-v1", "--episodes=1", gif)
    assert (status, out.splitlines()[-1]) == (0, f"Report: {name}/report.html")


def test_a_runs_page(visit, command):
    train_under(name := NAMES[0], command)
    for width in 1280, 360:
        page = visit(f"{name}/report.html", width)
        assert drawn(page) == [True] * 7
        assert page.title() == f"{name} · Upslope"
        assert page.inner_text("h1") == f"GePPO on {name}"
        assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [400]


def test_a_comparison(visit, command):
    for name in NAMES:
        for seed in range(3):
            returns = [float(seed * index) for index in range(20)]
            invented(f"{name}/{seed}", returns, seed=seed, env=NAMES[0], env_options={name: name})
    assert command("report", *NAMES)[0] == 0
    for width in 1280, 360:
        page = visit("comparison.html", width)
        assert [plot.locator("polygon").count() for plot in page.locator("svg.plot").all()] == [
            2,
            2,
        ]
        page.evaluate("document.querySelectorAll('polyline:last-of-type').forEach(x => x.remove())")
        assert drawn(page) == [True] * 2
        assert page.inner_text("h2") == NAMES[0]
        assert all(f"{name}={name}" in page.inner_text("table") for name in NAMES)
        assert page.locator("img").count() == 0


def test_keys_from_info_and_a_baseline(visit, command):
    Path("own.py").write_text(
        "from tiny_envs import Ladder\n"
        "class Own(Ladder):\n"
        "    def step(self, action):\n"
        f"        return *super().step(action)[:4], dict.fromkeys({NAMES!r}, action)\n"
        f"globals()[{NAMES[0]!r}] = lambda observation: 1\n"
    )
    assert command("train", "ppo", "own.py:Own", "--steps=5000", "--out=run")[0] == 0
    assert command("eval", "run", f"--baseline=own.py:{NAMES[0]}")[0] == 0
    assert command("report", "run", "run")[0] == 0
    for file in "comparison.html", "run/report.html":
        page = visit(file, 360)
        assert all(f"info/{name}" in page.inner_text("main") for name in NAMES)
        assert page.locator("img").count() == 0
    assert f"Against {NAMES[0]}" in page.inner_text("main")


@pytest.mark.parametrize("name", NAMES)
def test_names_stay_text_in_a_terminal(name, command, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TTY_INTERACTIVE", "1")
    Path("own.py").write_text(f"from tiny_envs import Ladder\nglobals()[{name!r}] = Ladder")
    status, out, err = command("train", "ppo", f"own.py:{name}", "--steps=1", "--out", name)
    assert (status, f"Report: {name}/report.html" in out) == (0, True)
    assert f"Training PPO on {name} with the fused learner, into {name}\n" in err
    assert f"own.py:{name}: return 3 over 1 seed" in command("report", name, name)[1]
