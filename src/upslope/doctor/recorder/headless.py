"""Lets a script run with no screen."""

from __future__ import annotations

import functools
from typing import Any

from ...portable.import_hooks import after_import


def install() -> None:
    after_import("matplotlib.pyplot", _no_plot_windows)
    after_import("cv2", _no_image_windows)
    for name in ("gymnasium", "gym"):
        after_import(name, _no_env_windows)


def _nothing(*_: Any, **__: Any) -> None:
    return None


def _no_plot_windows(pyplot: Any) -> None:
    switch = pyplot.switch_backend
    pyplot.switch_backend = functools.wraps(switch)(lambda _: switch("agg"))
    pyplot.matplotlib.rcParams["backend"] = "agg"
    pyplot.show = pyplot.pause = _nothing


def _no_image_windows(cv2: Any) -> None:
    cv2.imshow = cv2.namedWindow = cv2.destroyAllWindows = _nothing
    cv2.waitKey = lambda *_: -1


def _no_env_windows(gym: Any) -> None:
    make = gym.make

    @functools.wraps(make)
    def make_unseen(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("render_mode") == "human":
            del kwargs["render_mode"]
        return make(*args, **kwargs)

    gym.make = make_unseen
