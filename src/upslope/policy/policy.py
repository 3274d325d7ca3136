"""The trained policy, as users hold it.

Most of this file reads what users pass, and explains what is wrong with it. A *leaf* is a plain
space within a Dict or a Tuple. A *memory* is a recurrent policy's LSTM state.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from copy import deepcopy
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from upslope.arrays import Array, require_finite
from upslope.errors import InputError
from upslope.files import make_parent
from upslope.policy.action_layout import ActionLayout
from upslope.policy.distributions import Categorical, parts_of
from upslope.policy.episode_state import StateLayout
from upslope.policy.file import store, write_stored
from upslope.policy.masks import Choices, mask_in, mask_leaves
from upslope.policy.model import Agent
from upslope.policy.observation_layout import Layout, columns, nest, value_at
from upslope.portable.wording import counted


class _Observations(NamedTuple):
    """What a user passed as `obs`, packed into a batch."""

    batch: Array
    is_single: bool
    """Whether it was one observation, so that the answer should not be a batch either."""


class Policy:
    """Raw observations in, env actions out. It owns its observation statistics and action scaling.

    Each method takes one observation or a batch. No row's answer depends on the other rows. A
    `mask`, for discrete actions, has a true entry for each legal action, counted from zero; a batch
    may share one. An `action_mask` in a Dict observation applies too.
    """

    def __init__(
        self, agent: Agent, seed: np.random.SeedSequence | np.random.Generator | None = None
    ) -> None:
        self._agent = agent
        self._rng = np.random.default_rng(seed)
        self._action_layout = ActionLayout(agent.distribution.space)
        self._choices = Choices(agent.distribution.space)
        self._state_layout = StateLayout(agent)
        self._mask_leaves = mask_leaves(agent.encoder.layout, self._choices, agent.origin.frames)

    def __repr__(self) -> str:
        return f"Policy({self._agent.encoder.space} -> {self._agent.distribution.space})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Policy":
        """Return a copy with its own random generator. The weights never change, and are shared."""
        return Policy(self._agent, deepcopy(self._rng, memo))

    def act(self, obs: Any, mask: Any = None, deterministic: bool = True) -> Any:
        """Return the likeliest action, or a random one from the policy if not `deterministic`."""
        self._refuse_if_recurrent("act")
        agent = self._agent
        with _reading_user_input():
            observations = _read_observations(obs, agent.encoder.layout, agent.origin.frames)
            memory = agent.initial_memory(len(observations.batch))
            action, _ = self._act(observations, mask, memory, deterministic)
        return action

    def initial_state(self) -> Array:
        """Return the state for an episode's first `step`: a vector of zeros, which may be empty."""
        return np.zeros(self._state_layout.size, self._state_layout.dtype)

    def step(
        self, obs: Any, state: Any, mask: Any = None, deterministic: bool = True
    ) -> tuple[Any, Array]:
        """Return the action as `act` does, and the state for the next step. It suits any policy.

        The state holds the recurrent memory and any stacked frames, so `obs` is the env's own
        observation. A batch has a row of `state` for each. The given state is left as it is.
        """
        layout = self._state_layout
        with _reading_user_input():
            observations = _read_observations(obs, layout.observations)
            states = _read_states(state, layout, observations)
            stacks = []
            if layout.has_frames:
                stacks = layout.stacked(states, columns(observations.batch), np)
                observations = observations._replace(batch=self._pack_stacks(stacks))
            memory = states[:, : layout.memory_size].astype(np.float32)
            action, next_memory = self._act(observations, mask, memory, deterministic)
        next_states = layout.next_states(states, next_memory, stacks, np)
        if observations.is_single:
            return action, next_states[0]
        return action, next_states

    def probabilities(self, obs: Any, mask: Any = None) -> Array:
        """Return each discrete action's probability.

        They are laid out like a mask: `[actions]`, or `[batch, actions]`.
        """
        self._refuse_if_recurrent("probabilities")
        discrete = self._require_discrete("Probabilities")
        agent = self._agent
        with _reading_user_input():
            batch, is_single = _read_observations(obs, agent.encoder.layout, agent.origin.frames)
            masks = self._legal_actions(batch, mask)
            outputs, _ = agent.outputs(batch, masks, agent.initial_memory(len(batch)))
        logits = outputs[:, : discrete.size].astype(np.float64)
        probabilities = discrete.probabilities(logits)
        if is_single:
            return probabilities[0, :]
        return probabilities

    def save(self, path: str | PathLike[str]) -> None:
        """Write one file, which `upslope.load` opens without the env."""
        path = Path(path).expanduser()
        if path.is_dir():
            raise InputError(f"{path} is a folder. Name a file, such as policy.safetensors.")
        write_stored(store(self._agent), make_parent(path))

    def _act(
        self, observations: _Observations, mask: Any, memory: Array, deterministic: bool
    ) -> tuple[Any, Array]:
        """Return the action, or batch of actions, in the form an env takes, and the next memory."""
        masks = self._legal_actions(observations.batch, mask)
        rng = None if deterministic else self._rng
        actions, next_memory = self._agent.act(observations.batch, masks, memory, rng)
        if observations.is_single:
            return self._action_layout.per_env(actions)[0], next_memory
        return self._action_layout.batched(actions), next_memory

    def _pack_stacks(self, stacks: list[Array]) -> Array:
        """Join each leaf's stacks of frames, `[batch, frame, ...]`, into a batch for the agent."""
        layout = self._agent.encoder.layout
        count = len(stacks[0])
        batch = np.empty(count, layout.dtype)
        batch[...] = layout.pack(nest(layout.space, iter(stacks)), (count,))
        return batch

    def _legal_actions(self, batch: Array, mask: Any) -> Array:
        """Return `[batch, choice]`, which is true for each legal choice.

        A choice is legal if the user's `mask` allows it, and so does any mask that is part of the
        observations in `batch`. Raises `InputError` if a policy with no discrete actions gets a
        mask.
        """
        choices = self._choices
        masks = np.ones((len(batch), choices.size), bool)
        if mask is None and choices.size == 0:
            return masks
        self._require_discrete("Masks")
        if self._mask_leaves:
            masks &= choices.legal(mask_in(batch, self._mask_leaves, self._agent.origin.frames))
        if mask is not None:
            masks &= _read_masks(mask, choices, len(batch))
        # Check again, since two masks that each have a legal choice may have none in common.
        return choices.legal(masks)

    def _require_discrete(self, subject: str) -> Categorical:
        """Return the distribution of the discrete actions, or raise an error about `subject`."""
        discrete, _ = parts_of(self._agent.distribution)
        if discrete is None:
            raise InputError(
                f"{subject} are for Discrete actions, and this policy acts in "
                f"{self._agent.distribution.space}. Use act(obs)."
            )
        return discrete

    def _refuse_if_recurrent(self, method: str) -> None:
        """Raise `InputError` if the policy is recurrent, since `method` takes no state for it."""
        if self._agent.network.lstm:
            raise InputError(
                f"This policy is recurrent, and {method} would give it no memory. Start each "
                "episode with state = policy.initial_state(), and then call "
                "action, state = policy.step(obs, state)."
            )


def agent_of(policy: Policy) -> Agent:
    """Return the agent inside a policy. It is for the rest of the package, and is not public."""
    if not isinstance(policy, Policy):
        raise InputError(f"{policy!r:.100} is not a policy. Use run.policy or upslope.load(path).")
    return policy._agent


def generator_of(policy: Policy) -> np.random.Generator:
    """Return the generator with which a policy samples its actions. It is not public either."""
    return policy._rng


@contextmanager
def _reading_user_input() -> Iterator[None]:
    """Turn a failure to read the input into an error for the user.

    If the user has imported torch, its gradients are off within, so NumPy can read any CPU tensor.
    """
    torch = sys.modules.get("torch")
    without_gradients = torch.no_grad() if torch else nullcontext()
    try:
        with without_gradients:
            yield
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"The policy cannot act on this: {error}.") from error


def _read_observations(obs: Any, layout: Layout, frames: int = 1) -> _Observations:
    """Pack one observation, or a batch of them, into a batch. Raises `ValueError` if it is neither.

    A batch of Dict or Tuple observations is a list of them, or one whose leaves are batches, as
    vector envs give. `frames` serves only to explain a wrong shape.
    """
    if _is_result_of_reset(obs, layout):
        raise ValueError("it is a pair. env.reset() returns (observation, info)")
    if layout.nested and isinstance(obs, list | np.ndarray):
        with suppress(ValueError):  # It may also be one Tuple observation, written as a list.
            packed = [layout.pack(observation) for observation in obs]
            return _Observations(np.array(packed, layout.dtype), is_single=False)

    # The first leaf tells whether there is a batch axis.
    path, leaf = next(iter(layout.leaves.items()))
    leaf_shape = leaf.shape or ()
    given_shape = np.shape(value_at(obs, path))
    if given_shape == leaf_shape:
        batch = np.empty(1, layout.dtype)
        batch[...] = layout.pack(obs)
        return _Observations(batch, is_single=True)
    if given_shape and given_shape[1:] == leaf_shape:
        count = given_shape[0]
        batch = np.empty(count, layout.dtype)
        batch[...] = layout.pack(obs, (count,))
        return _Observations(batch, is_single=False)
    raise ValueError(_explain_shape(given_shape, leaf_shape, frames))


def _is_result_of_reset(obs: Any, layout: Layout) -> bool:
    """Say whether the user passed the whole `(observation, info)` that `env.reset()` returns."""
    if not (isinstance(obs, tuple) and len(obs) == 2 and isinstance(obs[1], dict)):
        return False
    # In a space such as `Tuple([Box, Dict])`, a pair that ends in a dict is a proper observation.
    # The paths of that Dict's leaves start with the index 1.
    second_item_is_nested = any(len(path) > 1 and path[0] == 1 for path in layout.leaves)
    return not second_item_is_nested


def _explain_shape(given: tuple[int, ...], expected: tuple[int, ...], frames: int) -> str:
    """Return the reason why an observation of the given shape is refused."""
    frame_shape = expected[1:]
    # The user gave one frame, or a batch of single frames, where the policy takes a stack.
    is_unstacked = frames > 1 and frame_shape in (given, given[1:])
    if is_unstacked:
        return (
            f"it was trained with frames={frames}, so it takes the last {frames} observations "
            f"as one stack of shape {expected}, oldest first, and was given shape {given}. "
            f"gymnasium.wrappers.FrameStackObservation(env, {frames}) makes such stacks. Or "
            "call step, which takes single observations"
        )
    return (
        f"it takes an observation of shape {expected}, or a batch of them, and was given "
        f"shape {given}"
    )


def _read_states(state: Any, layout: StateLayout, observations: _Observations) -> Array:
    """Return the user's `state` as `[batch, size]`. Raises `ValueError` if it does not fit.

    A batch of observations needs a state for each observation. A single state is not repeated for
    it, since the "batch" may really be one stack of frames that the user passed by mistake.
    """
    count = len(observations.batch)
    states = np.asarray(state, layout.dtype)
    if state is None or states.shape[-1:] != (layout.size,):
        raise ValueError(
            f"the state should be {counted(layout.size, 'number')}, from initial_state() or from "
            f"this policy's last step, and is {state!r:.80}"
        )
    expected_shape = (layout.size,) if observations.is_single else (count, layout.size)
    if layout.size and states.shape != expected_shape:
        given = "one observation"
        if not observations.is_single:
            given = f"a batch of {counted(count, 'observation')}"
        raise ValueError(
            f"it was given {given}, and a state of shape {states.shape}. Give one observation, not "
            "a stack of frames, with one state; or a batch with np.stack of a state for each"
        )
    return require_finite(np.broadcast_to(states, (count, layout.size)), "the state")


def _read_masks(mask: Any, choices: Choices, count: int) -> Array:
    """Return the user's `mask` for `count` observations as truth values.

    If `mask` can be read as one mask for each observation, the result is `[count, choice]`.
    Otherwise it is read as a single mask that they all share, and the result is `[1, choice]`.
    """
    masks = None
    with suppress(TypeError, ValueError):
        rows = choices.by_row(mask)
        if len(rows) == count:
            masks = [choices.read(row) for row in rows]
    if masks is None:
        masks = [choices.read(mask)]
    numbers = np.array(masks, float).reshape(-1, choices.size)
    require_finite(numbers, "the mask")
    # Any positive entry counts as 1. A negative entry is kept, so that `legal` refuses it. It comes
    # from a mask that is meant to be added to logits, in which 0 means legal, the opposite of here.
    return choices.legal(np.where(numbers > 0, 1, numbers))
