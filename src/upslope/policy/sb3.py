"""Converts a live Stable-Baselines3 (SB3) model into an agent that takes the same actions.

SB3's default policy is two tanh MLPs, as ours is. Only the scales differ: its Gaussian is on the
env's own scale and ours on ±1, and it has one logit for a binary choice where we have two. Nothing
of SB3 is imported, so its classes are known by their names.
"""

from typing import Any, NoReturn

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space

from upslope.arrays import Array
from upslope.errors import InputError
from upslope.policy.action_bounds import Bounds, holds_integers
from upslope.policy.distributions import LOG_STD_LIMIT, distribution_for
from upslope.policy.model import Agent, Network, architecture_for
from upslope.policy.normalization import Moments
from upslope.policy.observation_encoder import FEATURE_LIMIT, Encoder

_POLICIES = (
    "ActorCriticPolicy",
    "MultiInputActorCriticPolicy",
    "MaskableActorCriticPolicy",
    "MaskableMultiInputActorCriticPolicy",
)
_WIDEST_TANH = 0.999
"""A deviation beyond what `LOG_STD_LIMIT` allows is brought just within it."""


def is_sb3_model(candidate: Any) -> bool:
    """Say whether an object is a model of SB3's or of sb3-contrib's, without importing either."""
    return not isinstance(candidate, type) and hasattr(candidate, "get_vec_normalize_env")


def agent_from_sb3(model: Any) -> Agent:
    """Return the agent of a PPO, an A2C or a MaskablePPO. Raises `InputError` for anything else."""
    if not is_sb3_model(model):
        raise InputError(
            f"from_sb3 takes a live Stable-Baselines3 model, and was given {model!r:.100}. Upslope "
            "opens no pickles, so load a file yourself: from_sb3(PPO.load(path))."
        )
    policy = model.policy
    _check_policy(model)
    _check_spaces(policy.observation_space, policy.action_space)

    encoder = Encoder(policy.observation_space, normalize=False, images=())
    _copy_statistics(model.get_vec_normalize_env(), encoder)
    actor = _layers_of(policy.mlp_extractor.policy_net, policy.action_net)
    critic = _layers_of(policy.mlp_extractor.value_net, policy.value_net)
    actor[-1] = _on_our_scale(actor[-1], policy.action_space)
    hidden = _hidden_widths(actor)
    # Our two MLPs have one shape, and acting needs no critic.
    has_critic = _hidden_widths(critic) == hidden

    distribution = distribution_for(policy.action_space, "auto")
    network = Network(architecture_for(encoder, None, distribution, hidden, has_critic))
    for own_layer, layer in zip(network.actor + network.critic, actor + critic, strict=False):
        own_layer[:] = layer
    if isinstance(policy.action_space, Box):
        log_std = _as_array(policy.log_std) - np.log(_radius_of(policy.action_space))
        share_of_limit = np.clip(log_std / LOG_STD_LIMIT, -_WIDEST_TANH, _WIDEST_TANH)
        network.raw_log_std[:] = LOG_STD_LIMIT * np.arctanh(share_of_limit)
    return Agent(encoder=encoder, network=network, distribution=distribution)


def _refuse(what: str) -> NoReturn:
    raise InputError(
        f"from_sb3 cannot convert {what}. The model can still be a baseline for evaluate, or be "
        "imitated: upslope.train(env, init=model)."
    )


def _check_policy(model: Any) -> None:
    """Refuse a policy that is more than flattened observations and tanh layers."""
    policy = model.policy
    if _name_of(policy) not in _POLICIES:
        _refuse(
            f"the {_name_of(policy)} of a {_name_of(model)}, but only the MlpPolicy of PPO and A2C"
        )
    extractor = policy.pi_features_extractor
    if _name_of(extractor) == "CombinedExtractor":
        for part in extractor.extractors.values():
            if _name_of(part) != "Flatten":
                _refuse(f"the features extractor {_name_of(part)}")
    elif _name_of(extractor) != "FlattenExtractor":
        _refuse(f"the features extractor {_name_of(extractor)}")
    if getattr(policy, "use_sde", False):
        _refuse("a policy with use_sde")
    for layer in policy.mlp_extractor.policy_net:
        if _name_of(layer) not in ("Linear", "Tanh"):
            _refuse(f"the activation_fn {_name_of(layer)}, but only Tanh")


def _check_spaces(observation_space: Space[Any], action_space: Space[Any]) -> None:
    """Refuse the spaces that SB3 reads in another way than Upslope does."""
    leaves = [observation_space]
    if isinstance(observation_space, Dict):
        leaves = list(observation_space.spaces.values())
    for leaf in leaves:
        if isinstance(leaf, Box) and leaf.dtype == np.uint8 and len(leaf.shape) == 3:
            _refuse(f"a policy on the images {leaf!s:.200}")
    for space in [*leaves, action_space]:
        if isinstance(space, Discrete | MultiDiscrete) and np.any(space.start):
            _refuse(f"{space!s:.200}, whose start SB3 ignores")
    if isinstance(action_space, Box) and holds_integers(action_space):
        _refuse(f"the integer actions {action_space!s:.200}")


def _copy_statistics(normalizer: Any, encoder: Encoder) -> None:
    """Have the encoder standardize whatever a `VecNormalize` does, if there is one."""
    if normalizer is None or not normalizer.norm_obs:
        return
    if normalizer.clip_obs != FEATURE_LIMIT:
        _refuse(f"a VecNormalize with clip_obs={normalizer.clip_obs}, but only {FEATURE_LIMIT:g}")
    for path, part in zip(encoder.layout.leaves, encoder.parts, strict=True):
        statistics = normalizer.obs_rms.get(path[0]) if path else normalizer.obs_rms
        if statistics is not None:
            mean = np.array(statistics.mean, np.float64).ravel()
            variance = np.ravel(statistics.var) + normalizer.epsilon
            part.start_from(Moments(max(1, round(statistics.count)), mean, variance))


def _layers_of(hidden_layers: Any, last_layer: Any) -> list[Array]:
    """Return an MLP's linear layers, each as `[inputs + 1, outputs]` with its bias last."""
    layers = []
    for layer in [*hidden_layers, last_layer]:
        if _name_of(layer) == "Linear":
            layers.append(np.vstack([_as_array(layer.weight).T, _as_array(layer.bias)]))
    return layers


def _hidden_widths(layers: list[Array]) -> tuple[int, ...]:
    return tuple(layer.shape[1] for layer in layers[:-1])


def _on_our_scale(last_layer: Array, space: Space[Any]) -> Array:
    """Return the actor's last layer, with outputs that mean to our distribution what they did."""
    if isinstance(space, Box):
        centred = last_layer.copy()
        centred[-1] -= Bounds(space).centre.ravel()
        return np.asarray(centred / _radius_of(space))
    if isinstance(space, MultiBinary) and last_layer.shape[1] == np.prod(space.shape):
        pairs = np.zeros((len(last_layer), 2 * last_layer.shape[1]))
        pairs[:, 1::2] = last_layer  # softmax(0, z) gives sigmoid(z) to the second choice.
        return pairs
    return last_layer


def _radius_of(space: Box) -> Array:
    return Bounds(space).nonzero_radius.ravel()


def _as_array(tensor: Any) -> Array:
    return np.asarray(tensor.detach().cpu().numpy(), np.float64)


def _name_of(value: Any) -> str:
    return type(value).__name__
