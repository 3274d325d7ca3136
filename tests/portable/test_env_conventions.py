import gymnasium
from tiny_envs import Match

import upslope
from upslope.portable.env_conventions import layers_of


class Counter:
    def reset(self):
        return [0.0]

    def step(self, action):
        return [0.0], 1.0, True


def test_the_object_inside_an_adapter_is_the_last_layer():
    env = upslope.adapt(Counter, actions=2, max_steps=5)()
    assert isinstance(layers_of(env, gymnasium.Wrapper)[-1], Counter)


def test_an_envs_own_attribute_named_plain_is_no_layer():
    env = Match()
    env.plain = Counter()
    assert layers_of(env, gymnasium.Wrapper) == [env]
