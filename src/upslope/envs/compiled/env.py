"""`upslope.compiled`, and the Gymnasium env that it makes.

Each of the user's functions has a *role*: `reset`, `step`, `mask` or `render`. Its parameters after
the required ones are the env's *options*. Numba is imported only once an env is made.
"""

import inspect
import math
from collections.abc import Callable
from copy import deepcopy
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import gymnasium
import numpy as np
from gymnasium.spaces import Discrete, Space
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from upslope.arrays import Array
from upslope.config.run import CompiledConfig
from upslope.envs.compiled.definition import (
    MASK,
    RESET,
    RESULTS,
    REWARD,
    STEP,
    TERMINATED,
    Definition,
    holds_floats,
)
from upslope.envs.interface import Envs
from upslope.envs.old_gym import OldGymWrapper, modern_space
from upslope.envs.sync import SyncEnvs
from upslope.errors import InputError, did_you_mean
from upslope.policy.masks import Choices, mask_leaves
from upslope.policy.observation_layout import Layout, is_image, nest, value_at

if TYPE_CHECKING:
    from upslope.envs.compiled.compiler import MachineCode
    from upslope.envs.compiled.registry import Compilation

Function = Callable[..., Any]
Parameters = dict[str, inspect.Parameter]

_REQUIRED_PARAMETERS = {
    "reset": ("state", "rng"),
    "step": ("state", "action", "rng"),
    "mask": ("state",),
    "render": ("state",),
}
_VARIADIC_KINDS = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)

_KERNEL_WRAPPERS = (TimeLimit, OrderEnforcing, PassiveEnvChecker, OldGymWrapper)
"""The wrappers that the rollout kernel may bypass. It enforces time limits itself, and the other
three do not change how a compiled env behaves."""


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
    functions = {"reset": _without_jit(reset), "step": _without_jit(step)}
    if mask is not None:
        functions["mask"] = _without_jit(mask)
    if render is not None:
        functions["render"] = _without_jit(render)

    options_by_role: dict[str, Parameters] = {}
    known_options: Parameters = {}
    for role, function in functions.items():
        options_by_role[role] = _option_parameters(role, function)
        known_options |= options_by_role[role]
    config = CompiledConfig.model_validate({"state_size": state_size, "max_steps": max_steps})
    spaces = (
        _as_gymnasium_space(observation_space, "observation_space"),
        _as_gymnasium_space(action_space, "action_space"),
    )

    def factory(render_mode: str | None = None, **options: Any) -> gymnasium.Env[Any, Any]:
        _refuse_unknown_options(options, known_options)
        values_by_role = {}
        for role, parameters in options_by_role.items():
            values_by_role[role] = _option_values(parameters, options)
        definition = Definition(functions, values_by_role, config.state_size, *spaces)
        env = CompiledEnv(definition, render_mode)
        if config.max_steps is None:
            return env
        return TimeLimit(env, config.max_steps)

    # Messages call an env by its factory's name, and read its options from the signature.
    factory.__name__ = CompiledEnv.__name__
    vars(factory).update(__signature__=inspect.Signature(list(known_options.values())))
    return factory


def _without_jit(function: Function) -> Function:
    """Take off Numba's own decorator, which is allowed but not needed."""
    return getattr(function, "py_func", function)


def _as_gymnasium_space(space: Any, argument_name: str) -> Space[Any]:
    """Convert a space of the old Gym, and refuse anything that is no space."""
    converted = modern_space(space)
    if not isinstance(converted, Space):
        raise InputError(f"{argument_name} should be a Gymnasium space, and not {converted!r:.80}.")
    return converted


def _option_parameters(role: str, function: Function) -> Parameters:
    """Check that a function's signature fits its role, and return its options by name.

    For `step(state, action, rng, gravity=9.8)`, the only option is the parameter `gravity`. Each is
    made keyword-only, since that is how the env's factory takes it.
    """
    required = _REQUIRED_PARAMETERS[role]
    form = f"{role}({', '.join(required)})"
    if not inspect.isfunction(function):
        raise InputError(f"{role} should be a plain function, {form}, and not {function!r:.80}.")
    signature = inspect.signature(function, follow_wrapped=False)
    parameters = list(signature.parameters.values())
    if function.__code__.co_argcount < len(required) or _has_misfit(parameters, required):
        raise InputError(
            f"{role} takes {signature}, but should be {form}, followed by any options, each with "
            "its own name."
        )
    options = {}
    for option in parameters[len(required) :]:
        options[option.name] = option.replace(kind=option.KEYWORD_ONLY)
    return options


def _has_misfit(parameters: list[inspect.Parameter], required: tuple[str, ...]) -> bool:
    """Say whether there is a `*args` or a `**kwargs`, or a required name in the wrong place."""
    for position, parameter in enumerate(parameters):
        is_misplaced = parameter.name in required and required.index(parameter.name) != position
        if is_misplaced or parameter.kind in _VARIADIC_KINDS:
            return True
    return False


def _refuse_unknown_options(options: dict[str, Any], known_options: Parameters) -> None:
    for name in options:
        if name not in known_options:
            advice = did_you_mean(name, known_options) or " Add it as a parameter of reset or step."
            raise InputError(f"The compiled env has no option {name!r}.{advice}")


def _option_values(parameters: Parameters, options: dict[str, Any]) -> dict[str, Any]:
    """Return the value of each of a function's options: the given one, or else its default."""
    values = {}
    for name, parameter in parameters.items():
        if name not in options and parameter.default is parameter.empty:
            raise InputError(f"The env option {name!r} has no default. Give it a value.")
        values[name] = options.get(name, parameter.default)
    return values


class CompiledEnv(gymnasium.Env[Any, Any]):
    """One copy of a compiled env, with Gymnasium's interface.

    It calls the same machine code as the rollout kernel does, so the two agree to the last bit.
    """

    def __init__(self, definition: Definition, render_mode: str | None) -> None:
        from upslope.envs.compiled.registry import compile_env

        self._definition = definition
        self.key = compile_env(definition)
        """Names the machine code. Envs with the same key share it."""
        self.observation_space = deepcopy(definition.observation_space)
        self.action_space = deepcopy(definition.action_space)
        self.state = np.zeros(definition.state_size)
        self.render_mode = render_mode
        if "render" in definition.functions:
            self.metadata = {"render_modes": ["rgb_array"], "render_fps": 30}
        if "mask" in definition.functions:
            self.action_masks = self._masks

    @property
    def compilation(self) -> "Compilation":
        """The env's machine code and its trial, which are made again in a process that lacks them.

        They are kept outside the env, so that it can be copied, pickled and saved.
        """
        from upslope.envs.compiled.registry import COMPILATIONS, compile_env

        if self.key not in COMPILATIONS:
            self.key = compile_env(self._definition)
        return COMPILATIONS[self.key]

    @property
    def code(self) -> "MachineCode":
        return self.compilation.code

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        return self._observation_in(self._call(RESET)), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Take a step in machine code.

        Now and then, a few random steps are also played from a copy of the new state, to check that
        the machine code still agrees with plain Python.
        """
        results = self._call(STEP, self.code.pack_action(action))
        terminated = bool(results[TERMINATED])
        if not terminated:
            self.compilation.trial.play_on_if_due(self.state)
        return self._observation_in(results), float(results[REWARD]), terminated, False, {}

    def render(self) -> Any:
        if "render" not in self._definition.functions:
            raise NotImplementedError
        return self._definition.call("render", self.state.copy())

    def _masks(self) -> Array:
        """Return true for each choice that is legal in the current state."""
        choices = self.code.choices
        mask = self._call(MASK)[: choices.size]
        return choices.legal(mask[None]).ravel()  # `legal` takes a batch of masks.

    def _observation_in(self, results: Array) -> Any:
        """Cut a call's flat results into the parts of an observation, and nest them."""
        parts: list[Array | int] = []
        start = RESULTS  # The observation comes after the reward and `terminated`.
        for space in self.code.observation_leaves.values():
            shape = space.shape or ()
            stop = start + math.prod(shape)
            part = results[start:stop].reshape(shape).astype(space.dtype)
            parts.append(int(part) if isinstance(space, Discrete) else part)
            start = stop
        return nest(self.observation_space, iter(parts))

    def _call(self, operation: int, action: Array | None = None) -> Array:
        """Run the machine code and return its results. If it fails, `state` stays as it was."""
        code = self.code
        rng = self.np_random
        new_state = np.array(self.state, np.float64)
        if new_state.shape != (self._definition.state_size,):
            raise InputError(f"The state should be {self._definition.state_size} numbers.")
        rng_state = rng.bit_generator.state
        results = code.run(operation, new_state, action, rng)
        if results is None:
            # The call failed, and is repeated in Python to find out why. The generator is put back
            # first, so that Python draws the same random numbers.
            rng.bit_generator.state = rng_state
            self._raise_cause_of_failure(operation, action)
        self.state[:] = new_state
        return results

    def _raise_cause_of_failure(self, operation: int, action: Array | None) -> NoReturn:
        """Repeat a failed call in plain Python, to raise an error that says where and why.

        The machine code reports only that it failed. Either the user's function raised an error,
        which it will now raise again, or it returned a mask or an observation that does not fit.
        """
        in_python = self.compilation.trial.cross_check.plain
        state = self.state.copy()
        with np.errstate(divide="raise", invalid="raise"):
            if operation == MASK:
                # `read` raises a more exact error than the one below, if it finds the mask wrong.
                self.code.choices.read(in_python.call("mask", state))
                raise InputError(
                    "mask should return one flat array, with an entry for each choice."
                )
            if action is None:  # Only a step has an action.
                observation = in_python.call("reset", np.zeros_like(state), self.np_random)
            else:
                unpacked = self.code.unpack_action(action)
                step_result = in_python.call("step", state, unpacked, self.np_random)
                observation = step_result[0]
        # Python did not raise, so the machine code may have refused the observation.
        for path, space in self.code.observation_leaves.items():
            _require_fit(np.asarray(value_at(observation, path)), space)
        raise InputError(
            "The compiled code raised an error, which the same code in Python does not. Look for "
            "an integer that outgrows 64 bits."
        )


def _require_fit(value: Array, space: Any) -> None:
    """Raise an error if a part of an observation has the wrong shape, or does not fit its dtype."""
    shaped = value
    if value.size == 1 and math.prod(space.shape) == 1:
        shaped = value.reshape(space.shape)  # A single number is accepted in any shape.
    # Only the error of `pack` is wanted here: it raises a `ValueError` if the shape is wrong.
    Layout(space).pack(shaped)

    if holds_floats(space):
        return
    is_changed_by_cast = value.astype(space.dtype) != value  # As 0.5 is, or 300 in a uint8.
    if is_changed_by_cast.any():
        raise InputError(f"The observation {value!s:.80} is not in {space!s:.200}.")


class CompiledCopy(NamedTuple):
    """One of a run's compiled envs, and the time limits around it."""

    core: CompiledEnv
    time_limits: list[TimeLimit[Any, Any]]


def compiled_copies(envs: Envs) -> list[CompiledCopy]:
    """List the envs for the rollout kernel to run, or return an empty list if it cannot run them.

    The kernel calls the machine code directly. So the envs must all be copies of one compiled env,
    with no wrappers but `_KERNEL_WRAPPERS`. Their observations must hold no images and no masks.
    """
    if not isinstance(envs, SyncEnvs):
        return []
    copies = []
    for *wrappers, core in envs.layers:
        if type(core) is not CompiledEnv:
            return []
        time_limits = []
        for wrapper in wrappers:
            if type(wrapper) not in _KERNEL_WRAPPERS:
                return []
            if type(wrapper) is TimeLimit:
                time_limits.append(wrapper)
        copies.append(CompiledCopy(core, time_limits))

    distinct_keys = {copy.core.key for copy in copies}
    if len(distinct_keys) != 1:
        return []
    layout = Layout(envs.observation_space)
    has_images = any(is_image(space) for space in layout.leaves.values())
    if has_images or mask_leaves(layout, Choices(envs.action_space)):
        return []
    return copies
