"""Images, in every layout that people bring."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from tiny_envs import Cue
from watching import watch

import upslope
from upslope.backends.torch.trunks import Convolutions, TorchTrunk
from upslope.policy.observation_encoder import Encoder
from upslope.policy.observation_layout import is_image

QUICK = upslope.PPO(envs=4, horizon=32, epochs=3)

# A space, and how to make one of its images from `[height, width, channel]` of 0 to 255.
LAYOUTS = {
    "channels last": (Box(0, 255, (12, 16, 3), np.uint8), lambda image: image),
    "channels first": (Box(0, 255, (3, 12, 16), np.uint8), lambda image: image.transpose(2, 0, 1)),
    "grey": (Box(0, 255, (12, 16), np.uint8), lambda image: image[:, :, 0]),
    "0 to 1": (Box(0, 1, (12, 16, 3)), lambda image: np.float32(image / 255)),
}


def picture(cue):
    """A small ball on a bright background, as in Pong."""
    image = np.full((12, 16, 3), 144, np.uint8)
    image[4 * cue : 4 * cue + 2, 14:] = 236
    return image


def shown(name):
    space, arrange = LAYOUTS[name]
    return partial(Cue, space, lambda _, cue: arrange(picture(cue)))


@pytest.mark.parametrize("name", LAYOUTS)
def test_images_are_learned_and_survive_saving(name):
    trained = upslope.train(shown(name), QUICK, steps=1500, out="run").policy
    policy, images = upslope.load("run"), [LAYOUTS[name][1](picture(cue)) for cue in range(3)]
    assert policy.act(images).tolist() == [0, 1, 2]
    singly = [trained.probabilities(image) for image in images]
    np.testing.assert_allclose(policy.probabilities(images), singly, atol=1e-5)


def test_both_channel_orders_give_the_same_policy():
    last, first = (
        upslope.train(shown(name), QUICK, steps=300).policy for name in list(LAYOUTS)[:2]
    )
    expected = last.probabilities(picture(0))
    np.testing.assert_allclose(first.probabilities(picture(0).transpose(2, 0, 1)), expected, 1e-3)


@pytest.mark.parametrize("kind", [upslope.REINFORCE, upslope.A3C])
@pytest.mark.sampled
def test_an_image_and_a_number_are_read_together(kind):
    def show(sample, cue):
        shift = int(sample["shift"])
        return {"camera": picture((cue + shift) % 3), "shift": shift}

    env = partial(Cue, Dict(camera=LAYOUTS["channels last"][0], shift=Discrete(2)), show)
    run = upslope.train(env, kind(envs=16, horizon=8, lr=2e-3, entropy=0.3), steps=32_000)
    assert upslope.evaluate(run.policy, env, episodes=50).mean > 0.8  # Either alone gets half.


def test_frames_stay_bytes_until_the_network_reads_them():
    _, batches = watch(shown("channels last"), upslope.A2C(), 1)
    assert batches[0].features.nbytes == 16 * 16 * picture(0).nbytes


def test_the_update_sees_the_pixels_that_the_actor_saw():
    rows = upslope.train(shown("grey"), upslope.A2C(envs=4), steps=600).metrics
    assert max(row["approx_kl"] for row in rows) < 1e-9


@pytest.mark.parametrize("shape", [(8, 8), (4, 42, 42), (84, 84, 3), (210, 160, 3), (2, 9, 31, 3)])
def test_the_convolutions_see_every_pixel(shape):
    network = Convolutions(shape)
    for parameter in network.parameters():
        torch.nn.init.constant_(parameter, 0.01)
    image = torch.ones(1, *shape, requires_grad=True)
    network(image).sum().backward()
    assert image.grad.min() > 0


@pytest.mark.parametrize(
    "space",
    [
        Box(0, 255, (128,), np.uint8),
        Box(0, 255, (7, 7, 3), np.uint8),
        Box(0, 1, (30, 10)),
        Box(-np.inf, np.inf, (3, 32, 32)),
    ],
)
def test_memory_small_grids_and_tables_are_not_images(space):
    assert not is_image(space)


def test_pixels_on_another_scale_are_refused():
    policy = upslope.train(shown("channels last"), QUICK, steps=1).policy
    with pytest.raises(upslope.Error, match=r"pixels from 0 to 255, but .* run to 1"):
        upslope.evaluate(policy, shown("0 to 1"), episodes=1)
    with pytest.raises(upslope.Error, match="pixels from 0 to 255"):
        upslope.train(shown("0 to 1"), init=policy)


def test_each_pixel_is_standardized_with_a_floor():
    images = np.full((100, 8, 8), 90, np.uint8)
    images[::2, 0, 0], images[0, 1, 1] = 190, 154  # A score that flickers, and a passing ball.
    encoder = Encoder(Box(0, 255, (8, 8), np.uint8), normalize=True)
    encoder.running[0].merge(*encoder.moments_of(images))
    encoder.refresh()
    expected = np.zeros((8, 8))
    expected[0, 0], expected[1, 1] = 1, 0.99 * 64 / (255 / 16)
    _, scaled = TorchTrunk(encoder).tensors(encoder.encode(images[:1]))
    np.testing.assert_allclose(scaled[0], expected, atol=1e-4)
