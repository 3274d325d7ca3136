"""Which code counts as the user's own, for the trainer, for `check` and in error messages."""

import importlib
import json
import sys
from pathlib import Path

import numpy as np
import pytest

import upslope
from upslope.env_experiments.snapshot import EnvSnapshot
from upslope.envs.state.fingerprint import fingerprint
from upslope.errors import describe
from upslope.portable.ownership import is_users_file

HELPER = """\
class Wallet:
    def __init__(self):
        self.coins = 0

def fail():
    raise KeyError("goal")
"""

ENV = """\
import shop_helper

class Shop:
    def __init__(self):
        self.wallet = shop_helper.Wallet()

    def step(self, action):
        shop_helper.fail()
"""


@pytest.fixture
def load_shop(tmp_path, monkeypatch):
    """Give a function that imports an env whose helper module lies in a folder of some name."""

    def load(folder_name, record=None):
        folder = tmp_path / folder_name
        folder.mkdir()
        (folder / "shop_helper.py").write_text(HELPER)
        if record is not None:
            (folder / "shop_helper-1.0.dist-info").mkdir()
            (folder / "shop_helper-1.0.dist-info/RECORD").write_text(record)
        (tmp_path / "shop.py").write_text(ENV)
        monkeypatch.syspath_prepend(folder)
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module("shop")

    yield load
    for name in "shop", "shop_helper":
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("folder_name", "record", "is_users"),
    [
        ("helpers", None, True),
        ("my-packages", None, True),
        ("site-packages", None, False),
        ("dist-packages", None, False),
        ("pip-target", "shop_helper.py,sha256=abc,99\nshop_helper-1.0.dist-info/RECORD,,\n", False),
        ("editable", "__editable__.shop_helper-1.0.pth,sha256=abc,30\n", True),
    ],
)
def test_every_part_agrees_on_whose_a_helper_module_is(load_shop, folder_name, record, is_users):
    shop = load_shop(folder_name, record)
    helper = shop.shop_helper
    assert is_users_file(helper.__file__) == is_users

    env = shop.Shop()
    snapshot = EnvSnapshot(env)
    env.wallet.coins = 5
    snapshot.restore()
    assert (env.wallet.coins == 0) == is_users

    with pytest.raises(KeyError) as raised:
        env.step(0)
    assert ("shop_helper.py" in describe(raised.value)) == is_users

    before = fingerprint(shop.Shop)
    Path(helper.__file__).write_text(HELPER + "PRICE = 3\n")
    importlib.reload(helper)
    assert (fingerprint(shop.Shop) != before) == is_users


@pytest.mark.parametrize("module", [json, np, upslope])
def test_python_and_libraries_are_not_the_users(module):
    assert not is_users_file(module.__file__)


def test_code_with_no_file_is_the_users_unless_it_is_pythons():
    assert is_users_file("<string>")
    assert not is_users_file("<frozen importlib._bootstrap>")
