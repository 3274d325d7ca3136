"""Run folders from each release still open. The fixtures are never written again."""

from pathlib import Path

import numpy as np
import pytest

import upslope
from upslope.cli.main import main

FIRST = Path(__file__).parent / "fixtures" / "format-1"


def test_policies_act_as_they_did_when_they_were_saved():
    actions = upslope.load(FIRST / "pendulum").act([[1, 0, 0.5], [0, -1, 3]])
    np.testing.assert_allclose(actions, [[-0.05222164], [-0.05029673]], atol=1e-6)
    probabilities = upslope.load(FIRST / "lake").probabilities(9)
    np.testing.assert_allclose(probabilities, [0.2494927, 0.24883, 0.2504476, 0.2512297], atol=1e-6)


@pytest.mark.parametrize("name", ["pendulum", "lake"])
def test_folders_are_scored_repeated_and_trained_on(name):
    folder = FIRST / name
    assert main(["eval", str(folder), "--episodes=1"]) == 0
    assert main(["train", f"--config={folder / 'settings.toml'}", f"--init={folder}"]) == 0
