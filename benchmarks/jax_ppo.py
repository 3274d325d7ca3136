"""PPO on a gymnax env, with the whole run in one compiled JAX function."""

from collections.abc import Callable
from itertools import pairwise

import gymnax
import jax
import jax.numpy as jnp
import optax

GAMMA, LAMBDA, CLIP = 0.99, 0.95, 0.2


def layers(key, widths, last_gain):
    gains = [2**0.5] * (len(widths) - 2) + [last_gain]
    each = zip(jax.random.split(key, len(gains)), pairwise(widths), gains, strict=True)
    orthogonal = jax.nn.initializers.orthogonal
    return [(orthogonal(gain)(own, shape), jnp.zeros(shape[1])) for own, shape, gain in each]


def mlp(weights, units):
    for matrix, bias in weights[:-1]:
        units = jnp.tanh(units @ matrix + bias)
    return units @ weights[-1][0] + weights[-1][1]


def log_probs(model, observations, actions):
    logs = jax.nn.log_softmax(mlp(model["actor"], observations))
    return (logs * jax.nn.one_hot(actions, logs.shape[-1])).sum(-1)


def loss(model, observations, actions, old_log_probs, advantages, returns):
    ratios = jnp.exp(log_probs(model, observations, actions) - old_log_probs)
    gains = jnp.minimum(ratios * advantages, ratios.clip(1 - CLIP, 1 + CLIP) * advantages)
    return 0.5 * ((mlp(model["critic"], observations)[:, 0] - returns) ** 2).mean() - gains.mean()


def trainer(
    name: str, envs: int, horizon: int, updates: int, epochs: int, parts: int, width: int, lr: float
) -> Callable[[int], float]:
    """A function that trains from a seed, and returns the last updates' mean episode length."""
    env, _ = gymnax.make(name)
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(lr, eps=1e-5))

    def collect(model, position, key):
        def step(position, key):
            (seen, state), (to_act, to_step) = position, jax.random.split(key)
            actions = jax.random.categorical(to_act, mlp(model["actor"], seen))
            keys = jax.random.split(to_step, envs)
            *position, rewards, ended, _ = jax.vmap(env.step)(keys, state, actions)
            return tuple(position), (seen, actions, rewards, ended)

        return jax.lax.scan(step, position, jax.random.split(key, horizon))

    def descend(learner, batch):
        model, moments = learner
        changes, moments = optimizer.update(jax.grad(loss)(model, *batch), moments)
        return (optax.apply_updates(model, changes), moments), None

    def update(carried, key):
        (learner, position), (to_play, to_shuffle) = carried, jax.random.split(key)
        model = learner[0]
        position, (seen, actions, rewards, ended) = collect(model, position, to_play)
        values = mlp(model["critic"], jnp.concatenate([seen, position[0][None]]))[..., 0]
        deltas = rewards + GAMMA * ~ended * values[1:] - values[:-1]
        _, advantages = jax.lax.scan(
            lambda later, now: (now[0] + now[1] * later,) * 2,
            jnp.zeros(envs),
            (deltas, GAMMA * LAMBDA * ~ended),
            reverse=True,
        )
        standardized = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        old = log_probs(model, seen, actions)
        batch = seen, actions, old, standardized, advantages + values[:-1]

        def epoch(learner, key):
            rows = jax.random.permutation(key, envs * horizon).reshape(parts, -1)
            shuffled = [array.reshape(-1, *array.shape[2:])[rows] for array in batch]
            return jax.lax.scan(descend, learner, shuffled)

        learner, _ = jax.lax.scan(epoch, learner, jax.random.split(to_shuffle, epochs))
        return (learner, position), ended.mean()

    @jax.jit
    def train(seed):
        for_actor, for_critic, to_reset, to_train = jax.random.split(jax.random.PRNGKey(seed), 4)
        position = jax.vmap(env.reset)(jax.random.split(to_reset, envs))
        widths = position[0].shape[1], width, width
        model = {
            "actor": layers(for_actor, (*widths, env.num_actions), 0.01),
            "critic": layers(for_critic, (*widths, 1), 1.0),
        }
        start = (model, optimizer.init(model)), position
        _, ends = jax.lax.scan(update, start, jax.random.split(to_train, updates))
        return 1 / ends[-16:].mean()

    return lambda seed: float(train(seed))
