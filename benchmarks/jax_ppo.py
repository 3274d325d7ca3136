"""PPO on a gymnax env, with the whole run in one compiled JAX function.

A model is a dict with an "actor" and a "critic", each a list of layers `(matrix, bias)`. Every loop
is a `jax.lax.scan`, whose body takes what it carries and one item, and returns what to carry on and
one output.
"""

from itertools import pairwise
from typing import NamedTuple

import gymnax
import jax
import jax.numpy as jnp
import optax

GAMMA = 0.99
LAMBDA = 0.95
CLIP = 0.2
SCORED_UPDATES = 16  # A run's result is the mean episode length over this many last updates.


class Batch(NamedTuple):
    """What the loss needs of each step. Arrays start with `[time, env]`, or with `[sample]`."""

    observations: jax.Array
    actions: jax.Array
    old_log_probs: jax.Array
    advantages: jax.Array
    returns: jax.Array


def initial_layers(key, widths, last_gain):
    """Return an MLP's layers, with orthogonal matrices and biases of zero."""
    gains = [2**0.5] * (len(widths) - 2) + [last_gain]
    keys = jax.random.split(key, len(gains))
    layers = []
    for layer_key, shape, gain in zip(keys, pairwise(widths), gains, strict=True):
        matrix = jax.nn.initializers.orthogonal(gain)(layer_key, shape)
        layers.append((matrix, jnp.zeros(shape[1])))
    return layers


def mlp(layers, units):
    """Pass the input through the layers, with a tanh after each but the last."""
    for matrix, bias in layers[:-1]:
        units = jnp.tanh(units @ matrix + bias)
    matrix, bias = layers[-1]
    return units @ matrix + bias


def log_probs(model, observations, actions):
    all_log_probs = jax.nn.log_softmax(mlp(model["actor"], observations))
    is_taken = jax.nn.one_hot(actions, all_log_probs.shape[-1])
    return (all_log_probs * is_taken).sum(-1)


def loss(model, batch):
    """Return ½ mean((V − R)²) − mean(min(ρ A, clip(ρ, 1 − ε, 1 + ε) A)), where ρ = π / π_old."""
    ratios = jnp.exp(log_probs(model, batch.observations, batch.actions) - batch.old_log_probs)
    clipped_ratios = ratios.clip(1 - CLIP, 1 + CLIP)
    gains = jnp.minimum(ratios * batch.advantages, clipped_ratios * batch.advantages)
    values = mlp(model["critic"], batch.observations)[:, 0]
    return 0.5 * ((values - batch.returns) ** 2).mean() - gains.mean()


def estimate_advantages(rewards, ended, values):
    """Return GAE's advantages `[time, env]`, from `values` of shape `[time + 1, env]`.

    A(t) = δ(t) + γ λ A(t + 1), where δ(t) = r(t) + γ V(t + 1) − V(t). Both stop where `ended`.
    """

    def step_back(next_advantage, step):
        delta, decay = step
        advantage = delta + decay * next_advantage
        return advantage, advantage

    deltas = rewards + GAMMA * ~ended * values[1:] - values[:-1]
    decays = GAMMA * LAMBDA * ~ended
    after_the_last = jnp.zeros(rewards.shape[1])
    _, advantages = jax.lax.scan(step_back, after_the_last, (deltas, decays), reverse=True)
    return advantages


class Trainer:
    """PPO with fixed settings, which is compiled once and can then train from any seed.

    A learner is the model with its optimizer's state. A position is the envs' latest observations
    with their states.
    """

    def __init__(self, env_name, envs, horizon, updates, epochs, minibatches, width, lr):
        self.env, _ = gymnax.make(env_name)
        self.envs = envs
        self.horizon = horizon
        self.updates = updates
        self.epochs = epochs
        self.minibatches = minibatches
        self.width = width
        self.optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(lr, eps=1e-5))
        self._compiled_run = jax.jit(self._run)

    def train(self, seed):
        """Train a new model, and return the mean length of an episode in the last updates."""
        return float(self._compiled_run(seed))

    def _run(self, seed):
        actor_key, critic_key, reset_key, train_key = jax.random.split(jax.random.PRNGKey(seed), 4)
        observations, states = jax.vmap(self.env.reset)(jax.random.split(reset_key, self.envs))
        widths = [observations.shape[1], self.width, self.width]
        model = {
            "actor": initial_layers(actor_key, [*widths, self.env.num_actions], last_gain=0.01),
            "critic": initial_layers(critic_key, [*widths, 1], last_gain=1.0),
        }
        learner = (model, self.optimizer.init(model))
        position = (observations, states)
        keys = jax.random.split(train_key, self.updates)
        _, ending_rates = jax.lax.scan(self._update, (learner, position), keys)
        return 1 / ending_rates[-SCORED_UPDATES:].mean()

    def _update(self, carried, key):
        """Play one rollout and learn from it. The output is the share of steps that were last."""
        learner, position = carried
        model, _ = learner
        play_key, shuffle_key = jax.random.split(key)
        position, (observations, actions, rewards, ended) = self._play(model, position, play_key)

        last_observations, _ = position
        all_observations = jnp.concatenate([observations, last_observations[None]])
        values = mlp(model["critic"], all_observations)[..., 0]
        advantages = estimate_advantages(rewards, ended, values)
        batch = Batch(
            observations=observations,
            actions=actions,
            advantages=(advantages - advantages.mean()) / (advantages.std() + 1e-8),
            old_log_probs=log_probs(model, observations, actions),
            returns=advantages + values[:-1],
        )
        learner = self._optimize(learner, batch, shuffle_key)
        return (learner, position), ended.mean()

    def _play(self, model, position, key):
        """Return the position after a rollout, and its observations, actions, rewards and ends."""

        def step(position, step_key):
            observations, states = position
            action_key, env_key = jax.random.split(step_key)
            actions = jax.random.categorical(action_key, mlp(model["actor"], observations))
            env_keys = jax.random.split(env_key, self.envs)
            reached, states, rewards, ended, _ = jax.vmap(self.env.step)(env_keys, states, actions)
            return (reached, states), (observations, actions, rewards, ended)

        return jax.lax.scan(step, position, jax.random.split(key, self.horizon))

    def _optimize(self, learner, batch, key):
        """Return the learner after all the epochs, each of which shuffles the batch anew."""

        def epoch(learner, epoch_key):
            order = jax.random.permutation(epoch_key, self.envs * self.horizon)
            rows = order.reshape(self.minibatches, -1)
            shuffled = [array.reshape(-1, *array.shape[2:])[rows] for array in batch]
            return jax.lax.scan(self._descend, learner, Batch(*shuffled))

        learner, _ = jax.lax.scan(epoch, learner, jax.random.split(key, self.epochs))
        return learner

    def _descend(self, learner, minibatch):
        """Take one gradient step."""
        model, optimizer_state = learner
        gradients = jax.grad(loss)(model, minibatch)
        changes, optimizer_state = self.optimizer.update(gradients, optimizer_state)
        return (optax.apply_updates(model, changes), optimizer_state), None
