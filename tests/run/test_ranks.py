"""Several processes under `torchrun`."""

import json
import pickle
import socket
import subprocess
import sys
from contextlib import ExitStack, chdir
from pathlib import Path

import numpy as np
import on_ranks
import psutil
import pytest
from folders import checkpoints_in, rows_in
from processes import has_rows, launched, wait_for

import upslope
from upslope.config.run import RunConfig
from upslope.errors import InputError
from upslope.parallel.ranks import ALONE, Ranks, resolve_ranks

TORCHRUN = ["-m", "torch.distributed.run"]
TWO = [*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    subprocess.run([sys.executable, *TWO, on_ranks.__file__], cwd=folder, check=True, timeout=300)
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(2)]


@pytest.mark.parametrize("index", range(len(on_ranks.HEADS)))
def test_two_ranks_take_the_step_of_one_process_on_the_joined_batch(found, backend, index):
    alone = on_ranks.steps("autograd", on_ranks.HEADS[index], lambda x: x, lambda batch, _: batch)
    np.testing.assert_array_equal(found[0][backend, index], found[1][backend, index])
    np.testing.assert_allclose(found[0][backend, index], alone, atol=1e-5)


@pytest.mark.parametrize("name", ["ppo", "reinforce", "geppo"])
def test_ranks_share_a_policy_with_mixed_actions_and_a_memory_or_reuse(found, name):
    first, second = (each[name] for each in found)
    assert (first["weights"], first["rows"]) == (second["weights"], second["rows"])
    assert first["rows"][-1]["step"] >= 200


def test_a_request_of_any_rank_is_carried_out_once_on_all(found):
    first, second = (each["steered"] for each in found)
    assert first["levels"] == second["levels"] == [[2] * 4, [3] * 4, [4] * 4]
    assert first["weights"] == second["weights"]
    assert second["rows"][-1]["lr"] == 1e-5


def test_ranks_start_from_one_imitation(found):
    first, second = (each["imitated"] for each in found)
    assert first["weights"] == second["weights"]
    assert first["rows"][0]["entropy"] < 0.2


def test_advantages_are_standardized_over_the_joined_batch(found):
    advantages, explained = on_ranks.estimated(ALONE, slice(None))
    shares, explained_by_each = zip(*(each["estimated"] for each in found), strict=True)
    np.testing.assert_allclose(np.hstack(shares), advantages, atol=1e-6)
    np.testing.assert_allclose(explained_by_each, explained, atol=1e-6)


def test_ranks_play_their_own_episodes_and_share_all_else(found, backend):
    first, second = (each[backend] for each in found)
    assert (first["weights"], first["rows"]) == (second["weights"], second["rows"])
    assert min(row["gradient_steps"] for row in first["rows"]) < 24  # They stopped early together.
    assert first["rows"][-1]["info/rank 0"] == first["rows"][-1]["info/rank 1"] == 0.5
    assert not set(first["acted on"]) & set(second["acted on"])
    seen, last = first["acted on"] + second["acted on"], first["rows"][-1]
    assert last["step"] == len(seen) == 600
    assert last["episodes"] == first["episodes"] + second["episodes"]
    for moments in first["moments"], second["moments"]:
        np.testing.assert_allclose(
            [*moments.mean, *moments.variance], [np.mean(seen), np.var(seen)]
        )


def test_a_rank_may_have_nothing_to_learn_from(found):
    assert found[0]["uneven"] == found[1]["uneven"]
    assert 3 < found[0]["uneven"]["rows"][-1]["length"] < 11


def test_any_rank_stops_them_all(found):
    assert [each["stopped"]["rows"][-1]["step"] for each in found] == [96, 96]


def test_ranks_that_differ_are_refused(found):
    assert all("seed is 0 on rank 0, and 1 on rank 1" in each["refusal"] for each in found)


def test_a3c_is_refused_and_another_count_of_ranks_is_pointed_out():
    with pytest.raises(InputError, match="without torchrun"):
        resolve_ranks(RunConfig(algorithm=upslope.A3C()), Ranks(0, 2))
    with pytest.warns(UserWarning, match="a run of 4 ranks, and this one has 1"):
        assert resolve_ranks(RunConfig(algorithm=upslope.PPO(), ranks=4), ALONE).ranks is None


WITH_A_GROUP_OF_ITS_OWN = """
import pathlib
import torch.distributed as distributed
import upslope

distributed.init_process_group("cuda:gloo")  # Like NCCL's, it carries no CPU tensors.
rank = distributed.get_rank()
try:
    upslope.train("CartPole-v1", seed=rank)
except upslope.Error as error:
    assert "seed is 0 on rank 0" in str(error), error
run = upslope.train("CartPole-v1", steps=1)
pathlib.Path(str(rank)).write_text(f"{run.metrics[0]['step']} {distributed.get_backend()}")
distributed.destroy_process_group()
"""


@pytest.mark.long
def test_a_programs_own_group_is_neither_used_nor_ended():
    Path("script.py").write_text(WITH_A_GROUP_OF_ITS_OWN)
    subprocess.run([sys.executable, *TWO, "script.py"], check=True, timeout=300)
    assert Path("0").read_text() == Path("1").read_text()
    steps, backend = Path("0").read_text().split()
    assert (1024 < int(steps) <= 2048, backend) == (True, "cuda:gloo")


def on_two_nodes(stack, *words):
    """Each has a folder of its own, as if they shared no disk."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = [
            "--nnodes=2",
            "--master-addr=127.0.0.1",
            f"--master-port={free.getsockname()[1]}",
        ]
    nodes = []
    for rank in "01":
        Path(rank).mkdir(exist_ok=True)
        with chdir(rank):
            command = [*TORCHRUN, *meeting, f"--node-rank={rank}", "-m", "upslope", *words]
            nodes.append(stack.enter_context(launched(*command)))
    return nodes


@pytest.mark.long
def test_two_nodes_lose_a_rank_resume_and_learn_cartpole():
    with ExitStack() as stack:
        nodes = on_two_nodes(stack, "train", "ppo", "CartPole-v1", "--steps=1.5e5", "--out=run")
        wait_for(has_rows("0/run", 5), nodes[0])
        psutil.Process(nodes[1].pid).children()[0].kill()
        err = nodes[0].communicate(timeout=120)[1]
    assert "error: Another rank has stopped" in err
    assert "To go on: upslope resume run" in err
    saved = rows_in("0/run")
    assert int(checkpoints_in("0/run")[-1].stem[5:]) == saved[-1]["step"] < 150_000

    with ExitStack() as stack:
        nodes = on_two_nodes(stack, "resume", "run", "--json")
        (out, err), (silence, _) = (node.communicate(timeout=300) for node in nodes)
    assert [node.returncode for node in nodes] == [0, 0]
    assert "not exact: the envs of several ranks" in err
    assert 150_000 <= json.loads(out)["step"] < 150_000 + 2 * 1024
    assert rows_in("0/run")[: len(saved)] == saved
    assert (silence, list(Path("1").iterdir())) == ("", [])
    assert "ranks = 2" in Path("0/run/settings.toml").read_text()
    assert upslope.evaluate(upslope.load("0/run"), "CartPole-v1", episodes=20).mean >= 475
