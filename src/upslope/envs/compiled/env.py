"""`upslope.compiled`, and the Gymnasium env that it makes."""

import inspect
import math
from collections.abc import Callable
from copy import deepcopy
from typing import Any, NamedTuple, NoReturn

import gymnasium
import numpy as np
from gymnasium.spaces import Discrete, Space
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from upslope.arrays import Array
from upslope.config.run import CompiledConfig
from upslope.envs.compiled.definition import MASK, RESET, RESULTS, STEP, Definition, holds_floats
from upslope.envs.interface import Envs
from upslope.envs.old_gym import OldGymWrapper, modern_space
from upslope.envs.sync import SyncEnvs
from upslope.errors import InputError, did_you_mean
from upslope.policy.masks import Choices, mask_leaves
from upslope.policy.observation_layout import Layout, at, is_image, nest

Function = Callable[..., Any]

_ARGUMENTS = {
    "reset": ("state", "rng"),
    "step": ("state", "action", "rng"),
    "mask": ("state",),
    "render": ("state",),
}


def compiled(
    reset: Function,
    step: Function,
    *,
    state_size: int,
    observation_space: Space[Any],
    action_space: Space[Any],
    max_steps: int | float | None = None,
    mask: Function | None = None,
    render: Function | None = None,
) -> Callable[..., gymnasium.Env[Any, Any]]:
    """Turn plain functions into a factory of Gymnasium envs, which `train` runs inside its kernel.

    Numba compiles them, and the functions that they call. Any further parameters that they have are
    the env's options, which the factory takes by name.

    Args:
        reset: `reset(state, rng)` fills the float64 vector `state`, and returns an observation.
            `rng` is a NumPy `Generator`.
        step: `step(state, action, rng)` changes the state in place, and returns
            `(observation, reward, terminated)`.
        state_size: The numbers in `state`.
        observation_space: A Gymnasium space, as is `action_space`.
        max_steps: A time limit.
        mask: `mask(state)` returns true for each legal action.
        render: `render(state)` returns a picture, `[height, width, 3]`. It is not compiled.
    """
    given = {"reset": reset, "step": step, "mask": mask, "render": render}
    functions: dict[str, Any] = {
        role: getattr(function, "py_func", function)  # Numba's own decorator is not needed.
        for role, function in given.items()
        if function is not None or role in ("reset", "step")
    }
    own_options = {role: _options_of(role, function) for role, function in functions.items()}
    known = {each.name: each for options in own_options.values() for each in options}
    config = CompiledConfig.model_validate({"state_size": state_size, "max_steps": max_steps})
    spaces = modern_space(observation_space), modern_space(action_space)
    for name, space in zip(("observation_space", "action_space"), spaces, strict=True):
        if not isinstance(space, Space):
            raise InputError(f"{name} should be a Gymnasium space, and not {space!r:.80}.")

    def factory(render_mode: str | None = None, **options: Any) -> gymnasium.Env[Any, Any]:
        for name in options.keys() - known.keys():
            advice = did_you_mean(name, known) or " Add it as a parameter of reset or step."
            raise InputError(f"The compiled env has no option {name!r}.{advice}")
        values = {role: _values(own, options) for role, own in own_options.items()}
        definition = Definition(functions, values, config.state_size, *spaces)
        env = CompiledEnv(definition, render_mode)
        return env if config.max_steps is None else TimeLimit(env, config.max_steps)

    factory.__name__ = CompiledEnv.__name__
    vars(factory).update(__signature__=inspect.Signature(list(known.values())))
    return factory


def _options_of(role: str, function: Any) -> list[inspect.Parameter]:
    needed = _ARGUMENTS[role]
    form = f"{role}({', '.join(needed)})"
    if not inspect.isfunction(function):
        raise InputError(f"{role} should be a plain function, {form}, and not {function!r:.80}.")
    parameters = list(inspect.signature(function, follow_wrapped=False).parameters.values())
    names = [each.name for each in parameters]
    is_misplaced = any(name in needed and needed.index(name) != i for i, name in enumerate(names))
    is_variadic = any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters)
    if function.__code__.co_argcount < len(needed) or is_misplaced or is_variadic:
        raise InputError(
            f"{role} takes {inspect.signature(function, follow_wrapped=False)}, but should be "
            f"{form}, followed by any options, each with its own name."
        )
    return [each.replace(kind=each.KEYWORD_ONLY) for each in parameters[len(needed) :]]


def _values(parameters: list[inspect.Parameter], options: dict[str, Any]) -> dict[str, Any]:
    for each in parameters:
        if each.default is each.empty and each.name not in options:
            raise InputError(f"The env option {each.name!r} has no default. Give it a value.")
    return {each.name: options.get(each.name, each.default) for each in parameters}


class CompiledEnv(gymnasium.Env[Any, Any]):
    """It calls the same machine code as the rollout kernel, so the two agree to the last bit."""

    def __init__(self, definition: Definition, render_mode: str | None) -> None:
        from upslope.envs.compiled.registry import compile_env

        self._definition, self.key = definition, compile_env(definition)
        self.observation_space = deepcopy(definition.observation_space)
        self.action_space = deepcopy(definition.action_space)
        self.state = np.zeros(definition.state_size)
        self.render_mode = render_mode
        if "render" in definition.functions:
            self.metadata = {"render_modes": ["rgb_array"], "render_fps": 30}
        if "mask" in definition.functions:
            self.action_masks = self._masks

    @property
    def compilation(self) -> Any:
        """Kept outside the env, which can then be copied, pickled and saved."""
        from upslope.envs.compiled.registry import COMPILATIONS, compile_env

        if self.key not in COMPILATIONS:
            self.key = compile_env(self._definition)
        return COMPILATIONS[self.key]

    @property
    def code(self) -> Any:
        return self.compilation.code

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        return self._observation(self._call(RESET)), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        results = self._call(STEP, self.code.packed(action))
        if not results[1]:
            self.compilation.trial.play_on_if_due(self.state)
        return self._observation(results), float(results[0]), bool(results[1]), False, {}

    def render(self) -> Any:
        if "render" not in self._definition.functions:
            raise NotImplementedError
        return self._definition.call("render", self.state.copy())

    def _masks(self) -> Array:
        choices: Choices = self.code.choices
        return choices.legal(self._call(MASK)[None, : choices.size]).ravel()

    def _observation(self, results: Array) -> Any:
        start, leaves = RESULTS, []
        for leaf in self.code.observations.values():
            values = results[start:][: math.prod(leaf.shape)].reshape(leaf.shape).astype(leaf.dtype)
            start += values.size
            leaves.append(int(values) if isinstance(leaf, Discrete) else values)
        return nest(self.observation_space, iter(leaves))

    def _call(self, operation: int, action: Array | None = None) -> Array:
        code, bits = self.code, self.np_random.bit_generator
        state, before = np.array(self.state, np.float64), bits.state
        if state.shape != (self._definition.state_size,):
            raise InputError(f"The state should be {self._definition.state_size} numbers.")
        results: Array | None = code.run(operation, state, action, self.np_random)
        if results is None:
            bits.state = before
            self._explain(operation, action)
        self.state[:] = state
        return results

    def _explain(self, operation: int, action: Array | None) -> NoReturn:
        """Machine code only says that it failed. The same call in Python says where, and why."""
        definition = self.compilation.trial.plain
        state, rng = self.state.copy(), self.np_random
        with np.errstate(divide="raise", invalid="raise"):
            if operation == MASK:
                self.code.choices.read(definition.call("mask", state))
                raise InputError(
                    "mask should return one flat array, with an entry for each choice."
                )
            if action is None:
                observation = definition.call("reset", np.zeros_like(state), rng)
            else:
                observation, *_ = definition.call("step", state, self.code.unpacked(action), rng)
        for path, leaf in self.code.observations.items():
            value = np.asarray(at(observation, path))
            Layout(leaf).pack(
                value.reshape(leaf.shape) if value.size == np.prod(leaf.shape) == 1 else value
            )
            if not holds_floats(leaf) and (value.astype(leaf.dtype) != value).any():
                raise InputError(f"The observation {value!s:.80} is not in {leaf!s:.200}.")
        raise InputError(
            "The compiled code raised an error, which the same code in Python does not. Look for "
            "an integer that outgrows 64 bits."
        )


class Copy(NamedTuple):
    core: CompiledEnv
    time_limits: list[TimeLimit[Any, Any]]


_KNOWN_WRAPPERS = TimeLimit, OrderEnforcing, PassiveEnvChecker, OldGymWrapper


def compiled_copies(envs: Envs) -> list[Copy]:
    """Empty, unless the rollout kernel can run these envs: copies of one compiled env, with no
    wrapper that it would miss, and with neither images nor masks in their observations."""
    copies: list[Copy] = []
    for *wrappers, core in envs.layers if isinstance(envs, SyncEnvs) else ():
        if type(core) is not CompiledEnv or not {*map(type, wrappers)} <= {*_KNOWN_WRAPPERS}:
            return []
        copies.append(Copy(core, [each for each in wrappers if type(each) is TimeLimit]))
    if len({copy.core.key for copy in copies}) != 1:
        return []
    layout, choices = Layout(envs.observation_space), Choices(envs.action_space)
    has_images = any(map(is_image, layout.leaves.values()))
    return [] if has_images or mask_leaves(layout, choices) else copies
