"""Where a run is placed, and that it keeps its tensors there. Most of these need no GPU."""

import tomllib
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from folders import checkpoints_in, outcome, until
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from pretend_gpu import pretend_gpu
from tiny_envs import Match, Spaces

import upslope
from upslope.errors import InputError
from upslope.parallel import ranks
from upslope.policy.policy import agent_of

SMALL = upslope.PPO(envs=2, horizon=8, epochs=2, minibatches=2, hidden=(8,))
LARGE = SMALL.replace(hidden=(400, 400))
IMAGE, VECTOR = Box(0, 255, (1, 32, 32), np.uint8), Box(0, 1, (3,))

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
pytestmark = pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")


@pytest.fixture(params=[pretend_gpu, pytest.param(nullcontext, marks=needs_cuda, id="cuda")])
def gpu(request):
    """A context in which there is one."""
    return request.param


def flat(policy):
    return agent_of(policy).network.parameters


def frozen_backbone(space):
    layers = torch.nn.Linear(3, 600), torch.nn.Linear(600, 600)
    return torch.nn.Sequential(*layers).requires_grad_(False)


class Rooted(torch.nn.Module):
    """Its offset is no buffer, and so stays on the CPU."""

    def __init__(self, space):
        super().__init__()
        self.offset = torch.ones(space.shape)

    def forward(self, images):
        return (images - self.offset).flatten(1)


@pytest.mark.parametrize(
    ("space", "algorithm", "more", "device", "backend"),
    [
        (VECTOR, SMALL, {}, "cpu", "fused"),
        (VECTOR, SMALL, {"device": "cuda"}, "cuda", "autograd"),
        (VECTOR, LARGE, {}, "cuda", "autograd"),
        (VECTOR, LARGE, {"backend": "fused"}, "cpu", "fused"),
        (VECTOR, SMALL, {"network": frozen_backbone}, "cuda", "autograd"),
        (IMAGE, SMALL, {}, "cuda", "autograd"),
        (IMAGE, SMALL, {"device": "cpu"}, "cpu", "fused"),
        (IMAGE, SMALL, {"network": lambda _: torch.nn.Flatten()}, "cuda", "autograd"),
        (IMAGE, SMALL, {"network": Rooted}, "cpu", "autograd"),
    ],
)
def test_auto_takes_a_gpu_for_a_heavy_network(gpu, space, algorithm, more, device, backend):
    with gpu():
        upslope.train(partial(Spaces, space), algorithm, steps=1, out="run", **more)
    settings = tomllib.loads(Path("run/settings.toml").read_text())
    assert (settings["device"], settings["backend"]) == (device, backend)


@pytest.mark.parametrize(
    ("observations", "actions", "algorithm"),
    [
        (Dict(seen=IMAGE, felt=VECTOR), Discrete(3), SMALL),
        (VECTOR, MultiDiscrete([2, 3]), upslope.A2C(envs=2, horizon=8)),
        (VECTOR, Box(-1, 1, (2,)), upslope.REINFORCE(envs=2, horizon=8)),
        (VECTOR, Box(-1, 1, (2,)), SMALL.replace(distribution="squashed")),
        (VECTOR, Box(-1, 1, (2,)), SMALL.replace(distribution="circular")),
        (VECTOR, Dict(a=Discrete(3), b=Box(-1, 1, (2,))), SMALL.replace(recurrent=True)),
        (Dict(seen=IMAGE, felt=VECTOR), Discrete(3), SMALL.replace(recurrent=True)),
    ],
)
def test_a_gpu_learns_what_the_cpu_does(observations, actions, algorithm, monkeypatch):
    """The stand-in does the CPU's arithmetic, so any difference is a tensor gone astray."""
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # Its LSTM is for the CPU only.
    train = partial(upslope.train, partial(Spaces, observations, actions), algorithm, steps=48)
    with pretend_gpu():
        there = flat(train(device="cuda").policy)
    np.testing.assert_allclose(there, flat(train(device="cpu", backend="autograd").policy), 0, 1e-5)


def test_policies_and_runs_move_between_devices(gpu):
    algorithm = upslope.PPO(envs=8, horizon=8, epochs=2, minibatches=1, lr=0.003)
    states, right = [5, 6, 7], [-1, 0, 1]
    with gpu():
        policy = upslope.train(Match, algorithm, steps=600, device="cuda", out="run").policy
        assert policy.act(states).tolist() == right
        assert policy.probabilities(5, mask=[0, 1, 1])[0] == 0
        assert upslope.evaluate(policy, Match, episodes=5).mean == 1
        move = partial(upslope.train, Match, algorithm.replace(lr=1e-12), steps=1)
        back = move(init=move(init=policy, device="cpu").policy, device="cuda").policy
        np.testing.assert_allclose(flat(back), flat(policy), atol=1e-9)
        with pytest.warns(UserWarning, match="a GPU does not repeat"):
            upslope.resume("run", env=Match, steps=700)
    assert upslope.load("run").act(states).tolist() == right

    settings = Path("run/settings.toml")
    settings.write_text(settings.read_text().replace('"cuda"', '"cpu"'))
    with pytest.warns(UserWarning, match="device was cuda, and is now cpu"):
        assert upslope.resume("run", env=Match, steps=800).policy.act(states).tolist() == right


class Anchored(torch.nn.Module):
    """It sends its input to the GPU itself."""

    def __init__(self, space):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))

    def forward(self, vectors):
        return self.layers(vectors.to("cuda"))


class Movable(Anchored):
    def forward(self, vectors):
        return self.layers(vectors)


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_a_network_that_names_the_gpu_trains_there_and_is_loaded(gpu, device):
    train = partial(upslope.train, partial(Spaces, VECTOR), SMALL, steps=48)
    observation = np.float32([0.1, 0.5, 0.9])
    with gpu():
        expected = train(network=Movable, device="cuda").policy.probabilities(observation)
        trained = train(network=Anchored, device=device, out="run").policy
        for policy in trained, upslope.load("run", network=Anchored):
            np.testing.assert_allclose(policy.probabilities(observation), expected, atol=1e-5)
        with pytest.raises(InputError, match="runs only on a GPU"):
            train(network=Anchored, device="cpu")


def test_a_network_that_fails_on_the_gpu_that_was_asked_for_is_refused(gpu):
    with gpu(), pytest.raises(InputError, match=r"failed on cuda: .*same device"):
        upslope.train(partial(Spaces, IMAGE), SMALL, network=Rooted, device="cuda", out="run")
    assert not Path("run").exists()


def test_the_trained_policy_needs_the_gpu_no_more():
    image = np.full(IMAGE.shape, 99, np.uint8)
    with pretend_gpu() as memory:
        run = upslope.train(partial(Spaces, IMAGE), SMALL, steps=32, device="cuda", out="run")
        memory.failed = True
        probabilities = run.policy.probabilities(image)
    np.testing.assert_allclose(probabilities, upslope.load("run").probabilities(image), atol=1e-6)


@pytest.mark.parametrize(
    ("device", "error"),
    [
        ("cuda", torch.OutOfMemoryError("CUDA out of memory.")),
        ("cpu", RuntimeError("DefaultCPUAllocator: can't allocate memory")),
    ],
)
def test_a_learner_that_does_not_fit_is_explained(device, error):
    with (
        pretend_gpu(),
        patch.object(torch, "zeros_like", side_effect=error),
        pytest.raises(upslope.Error, match=f"The memory ran out on {device} after 0 steps"),
    ):
        upslope.train(partial(Spaces, VECTOR), SMALL, device=device, backend="autograd")


@pytest.mark.parametrize(
    ("space", "device", "taken"),
    [(IMAGE, "auto", [1]), (VECTOR, "cuda", [1]), (VECTOR, "auto", [])],
)
def test_jobs_that_run_side_by_side_take_the_gpus_in_turn(space, device, taken, monkeypatch):
    calls = []
    monkeypatch.setenv("UPSLOPE_JOB_NUMBER", "3")
    monkeypatch.setattr(torch.cuda, "set_device", calls.append)
    with pretend_gpu(), patch.object(torch.cuda, "device_count", lambda: 2):
        upslope.train(partial(Spaces, space), SMALL, steps=1, device=device)
    assert calls == taken


def test_more_epochs_send_no_more_images_and_wait_twice_a_gradient_step():
    def traffic(epochs):
        algorithm = SMALL.replace(epochs=epochs, target_kl=np.inf)
        with pretend_gpu() as memory:
            upslope.train(partial(Spaces, IMAGE), algorithm, steps=1, device="cuda")
        return np.array([memory.bytes_sent, memory.waits])

    sent, waits = (traffic(3) - traffic(2)).tolist()
    assert 0 < sent < 32 * 32
    assert waits == 2 * SMALL.minibatches


def test_ranks_do_not_share_a_gpu(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    train = partial(upslope.train, partial(Spaces, IMAGE), SMALL, steps=1)
    with pretend_gpu() as memory:
        train()
        assert memory.bytes_sent == 0
        with pytest.raises(upslope.Error, match=r"2 ranks cannot share 1 GPU\."):
            train(device="cuda")


class Recurrent(torch.nn.Module):
    def __init__(self, space):
        super().__init__()
        self.cells = torch.nn.GRU(1, 4, batch_first=True)

    def forward(self, vectors):
        assert not torch.backends.cudnn.enabled
        return self.cells(vectors[..., None])[0][:, -1]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_recurrent_layers_are_kept_from_cudnn_and_train(device):
    train = partial(upslope.train, partial(Spaces, VECTOR), SMALL, network=Recurrent, device=device)
    early, late = (flat(train(steps=steps).policy)[-4:] for steps in (16, 48))
    assert (early != late).any()


def test_after_a_cuda_error_the_last_update_is_saved_from_the_cpus_copy():
    def network(space):
        frozen = torch.nn.Linear(3, 5).requires_grad_(False)
        return torch.nn.Sequential(frozen, torch.nn.BatchNorm1d(5), torch.nn.Linear(5, 4))

    def fail(row):
        memory.failed = row["step"] == 48

    train = partial(upslope.train, partial(Spaces, VECTOR), SMALL, network=network, device="cuda")
    with pretend_gpu() as memory:
        train(out="whole", on_update=until(48))
        with pytest.raises(upslope.Error, match="The GPU failed after"):
            train(out="run", on_update=fail)
    assert outcome("run") == outcome("whole")
    assert checkpoints_in("run")[-1].stem.endswith("048")


def test_a_programs_own_cudnn_precision_is_left_alone():
    convolutions = torch.backends.cudnn.conv
    before, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
    try:
        upslope.train(partial(Spaces, VECTOR), SMALL, network=Recurrent, steps=1)
        assert convolutions.fp32_precision == "ieee"
    finally:
        convolutions.fp32_precision = before
    assert torch.backends.cudnn.enabled


@pytest.mark.parametrize(
    ("observations", "actions", "more"),
    [
        (VECTOR, Discrete(3), {}),
        (VECTOR, Box(-1, 1, (2,)), {"backend": "autograd"}),
        (Dict(seen=IMAGE, felt=VECTOR), MultiDiscrete([2, 3]), {}),
        (VECTOR, Discrete(3), {"network": lambda _: torch.nn.Linear(3, 4)}),
    ],
)
def test_a_programs_default_device_changes_nothing_and_still_holds_for_it(
    observations, actions, more
):
    env, seen = partial(Spaces, observations, actions), set()
    again = {"network": more.get("network")}
    train = partial(upslope.train, env, SMALL, steps=64, device="cpu", **more)
    train(out="whole")
    torch.set_default_device("meta")
    try:
        train(out="run", on_update=until(32))
        upslope.resume("run", env=env, on_update=lambda _: seen.add(torch.ones(1).device), **again)
        assert upslope.evaluate(upslope.load("run", **again), env, episodes=2).mean == 1
    finally:
        torch.set_default_device(None)
    assert outcome("run") == outcome("whole")
    assert seen == {torch.device("meta")}


@pytest.fixture
def two_gpus(monkeypatch):
    """This process as the second of two ranks. Returns what it has set up, in order."""
    calls, distributed = [], torch.distributed
    for name, value in {"MASTER_ADDR": "127.0.0.1", "WORLD_SIZE": "2", "LOCAL_RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", calls.append)
    monkeypatch.setattr(distributed, "is_nccl_available", lambda: True)
    monkeypatch.setattr(distributed, "init_process_group", calls.append)
    monkeypatch.setattr(distributed, "new_group", lambda backend: calls.append(backend))
    monkeypatch.setattr(distributed, "get_rank", lambda: 1)
    monkeypatch.setattr(distributed, "get_world_size", lambda: 2)
    for name in "all_reduce", "broadcast":
        monkeypatch.setattr(distributed, name, lambda *_, **__: None)
    monkeypatch.setattr(ranks.Ranks, "gather", lambda self, own: [own, own])
    yield calls
    ranks._end_groups()


@pytest.mark.parametrize("device", ["cpu", "auto"])
def test_ranks_on_the_cpu_set_up_neither_cuda_nor_nccl(two_gpus, device):
    upslope.train(partial(Spaces, VECTOR), SMALL, steps=1, device=device)
    assert two_gpus == ["gloo"]


def test_ranks_that_name_one_gpu_are_refused(two_gpus):
    with pytest.raises(upslope.Error, match="With device cuda:0, several ranks would share"):
        upslope.train(partial(Spaces, VECTOR), SMALL, steps=1, device="cuda:0")


@pytest.mark.parametrize(("device", "index"), [("cuda", 1), ("cuda:0", 0)])
def test_each_rank_takes_its_own_gpu_and_starts_nccl_once(two_gpus, device, index, monkeypatch):
    monkeypatch.setattr(ranks.Ranks, "gather", lambda self, own: [own])
    with pretend_gpu(), patch.object(torch.cuda, "device_count", lambda: 2):
        upslope.train(partial(Spaces, VECTOR), SMALL, steps=1, device=device)
    assert two_gpus == ["gloo", index, "nccl"]
