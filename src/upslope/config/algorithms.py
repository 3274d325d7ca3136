"""Each algorithm's settings. The descriptions here are the command's help and the docs' table."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from upslope.config.foreign_names import advise_on_foreign_name
from upslope.config.validation import AnyCase, Number, OneOrMore, Validated, Whole
from upslope.errors import InputError
from upslope.portable.wording import counted


def _setting(description: str, **limits: Any) -> Any:
    """Declare a setting's help text, and any limits on it as Pydantic's `Field` takes them."""
    return Field(description=description, **limits)


Weight = Annotated[Number, Field(ge=0, allow_inf_nan=False)]
Share = Annotated[Number, Field(ge=0, le=1)]
Limit = Annotated[Number, Field(gt=0)]
Count = Annotated[Whole, Field(ge=1, lt=2**63)]

# Settings whose default depends on the algorithm.
Envs = Annotated[Count, _setting("Parallel copies of the env. In A3C, each worker has this many.")]
Horizon = Annotated[Count, _setting("Steps that each env takes between updates.")]
Rate = Annotated[Limit, _setting("The learning rate at the start.", allow_inf_nan=False)]
Entropy = Annotated[Weight, _setting("Weight of the entropy bonus, which keeps exploration alive.")]
Minibatches = Annotated[Count, _setting("Gradient steps on each rollout, in each epoch.")]
Lambda = Annotated[
    Share | Literal["auto"],
    AnyCase,
    _setting(
        "GAE's lambda: 1 gives n-step returns, 0 one-step errors. "
        "`auto` is 0.98 for discrete actions. For a Box it is 0.9, or in GePPO 0.95."
    ),
]
Epochs = Annotated[Count, _setting("Passes over the steps of each update.", le=100_000)]
Exploration = Annotated[
    Weight | Literal["auto"],
    AnyCase,
    _setting(
        "Weight of a bonus for visiting new states, for sparse rewards. `auto` starts at 0.1, and "
        "falls to 0 once the rewards tell states apart."
    ),
]


class Algorithm(Validated):
    """The settings that every algorithm has."""

    envs: Envs
    horizon: Horizon
    minibatches: Minibatches
    lr: Rate
    lr_final: Annotated[
        Weight, _setting("The learning rate at the end. It decays linearly from `lr`.")
    ] = 0.0
    gamma: Annotated[Share, _setting("The discount factor.")] = 0.99
    entropy: Entropy
    std_floor: Annotated[
        Weight,
        _setting(
            "A Gaussian's deviation falls below this only where that clearly pays; 0 is off. The "
            "action's bounds are ±1."
        ),
    ] = 0.2
    value_weight: Annotated[Weight, _setting("Weight of the critic's squared error.")] = 0.5
    max_grad_norm: Annotated[
        Limit, _setting("The gradient's norm is clipped to this value; `inf` turns it off.")
    ] = 0.5
    hidden: Annotated[
        tuple[Count, ...],
        OneOrMore,
        _setting("Widths of the tanh layers, in the actor and in the critic.", max_length=64),
    ] = (64, 64)
    distribution: Annotated[
        Literal["auto", "categorical", "gaussian", "squashed", "circular"],
        AnyCase,
        _setting(
            "`auto` is `categorical` for discrete actions and `gaussian` for a Box, which may also "
            "be `squashed` into its bounds or, for angles, `circular`. With mixed actions, it "
            "applies to each Box."
        ),
    ] = "auto"
    frames: Annotated[
        Annotated[Count, Field(le=1024)] | Literal["auto"],
        AnyCase,
        _setting("The policy sees this many of the last observations. `auto` is 1, or 4 on Atari."),
    ] = "auto"
    recurrent: Annotated[
        bool, _setting("Give the policy a memory: an LSTM, as wide as the first hidden layer.")
    ] = False
    end_at_reward: Annotated[
        bool, _setting("Treat a nonzero reward as the end of the return, as suits Pong's rallies.")
    ] = False
    normalize_observations: Annotated[
        bool, _setting("Standardize Box observations by their running mean and deviation.")
    ] = True
    normalize_rewards: Annotated[
        bool, _setting("Divide rewards by the discounted return's running root mean square.")
    ] = True
    normalize_advantages: Annotated[
        bool, _setting("Standardize the advantages over each whole rollout.")
    ] = True
    env_workers: Annotated[
        Annotated[Whole, Field(ge=0, le=256)] | Literal["auto"],
        AnyCase,
        _setting("Worker processes for the envs; 0 is none. `auto` starts some for a slow env."),
    ] = "auto"

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        """Refuse settings that are each valid alone, but contradict each other."""
        if self.minibatches > self.envs * self.horizon:
            raise InputError(
                f"{self.minibatches} minibatches cannot be cut from {counted(self.envs, 'env')} × "
                f"{counted(self.horizon, 'step')}. Lower minibatches, or raise envs or horizon."
            )
        if self.env_workers != "auto" and self.env_workers > self.envs:
            raise InputError(
                f"{self.env_workers} env_workers cannot share {counted(self.envs, 'env')}. "
                "Lower env_workers, or raise envs."
            )
        if self.env_workers not in (0, "auto") and isinstance(self, A3C):
            raise InputError("A3C's workers step their own envs. Leave env_workers out.")
        if self.lr_final > self.lr:
            raise InputError(
                f"lr_final ({self.lr_final:g}) is above lr ({self.lr:g}). It is the rate that lr "
                "falls to: lower it, or make the two equal for a constant rate."
            )
        return self

    @classmethod
    def _explain_unknown(cls, name: str) -> str:
        """Write the message for an unknown setting. It may be another algorithm's or library's."""
        refusal = f"{cls.__name__} has no setting {name!r}."
        owners = [other.__name__ for other in ALGORITHMS.values() if name in other.model_fields]
        if len(owners) > 1:
            return f"{refusal} It belongs to {', '.join(owners[:-1])} and {owners[-1]}."
        if owners:
            return f"{refusal} It belongs to {owners[0]}."
        advice = advise_on_foreign_name(name)
        if advice:
            return refusal + advice
        return super()._explain_unknown(name)


class REINFORCE(Algorithm):
    """The policy gradient with Monte Carlo returns, and an optional learned baseline."""

    envs: Envs = 16
    horizon: Horizon = 128
    minibatches: Minibatches = 1
    lr: Rate = 3e-3
    entropy: Entropy = 0.0
    baseline: Annotated[bool, _setting("Subtract a learned value from each return.")] = True
    max_pending: Annotated[
        Count, _setting("The return of an unfinished episode is cut off after this many steps.")
    ] = 2048


class A2C(Algorithm):
    """Advantage actor-critic: one pass over each short rollout."""

    envs: Envs = 16
    horizon: Horizon = 16
    minibatches: Minibatches = 1
    lr: Rate = 1e-3
    entropy: Entropy = 0.01
    gae_lambda: Lambda = "auto"


class A3C(Algorithm):
    """Asynchronous advantage actor-critic: processes that update one model, without locks."""

    envs: Envs = 16
    horizon: Horizon = 16
    minibatches: Minibatches = 1
    lr: Rate = 1e-3
    entropy: Entropy = 0.01
    workers: Annotated[Count, _setting("Worker processes, each with its own envs.", le=256)] = 2


class PPO(Algorithm):
    """Proximal policy optimization: several passes over each rollout, with a clipped ratio."""

    envs: Envs = 16
    horizon: Horizon = 64
    minibatches: Minibatches = 4
    lr: Rate = 1e-3
    entropy: Entropy = 0.01
    gae_lambda: Lambda = "auto"
    epochs: Epochs = 6
    clip: Annotated[
        Limit, _setting("The probability ratio is clipped to 1 ± this value; `inf` turns it off.")
    ] = 0.2
    target_kl: Annotated[
        Limit, _setting("An update stops early once the approximate KL exceeds this; `inf` is off.")
    ] = 0.05
    exploration: Exploration = 0.0


class GePPO(PPO):
    """PPO that also learns from its last few rollouts, and has a matrix optimizer."""

    horizon: Horizon = 32
    minibatches: Minibatches = 2
    lr: Rate = 5e-3
    epochs: Epochs = 1
    exploration: Exploration = "auto"
    reuse: Annotated[
        Count, _setting("Rollouts that each update learns from, with the newest.", le=1024)
    ] = 8
    optimizer: Annotated[
        Literal["soap", "adam"],
        AnyCase,
        _setting("`soap` is Adam in the eigenbasis of each layer's gradients."),
    ] = "soap"
    weight_decay: Annotated[
        Share, _setting("With `soap`, each step shrinks the layers by this times `lr`.")
    ] = 0.1

    @model_validator(mode="after")
    def _check_memory(self) -> Self:
        """Refuse to reuse the rollouts of a recurrent policy, whose memories would be stale."""
        if self.recurrent and self.reuse > 1:
            raise InputError(
                "A recurrent policy cannot learn from earlier rollouts. Use PPO, or set reuse to 1."
            )
        return self


class Auto(GePPO):
    """Stands for the algorithm of a run that names none, until the set-up has chosen one.

    It only carries the settings that were given.
    """

    @model_validator(mode="after")
    def _check_memory(self) -> Self:
        """Accept `recurrent`, for which PPO will be chosen."""
        return self

    @classmethod
    def _explain_unknown(cls, name: str) -> str:
        return GePPO._explain_unknown(name)


ALGORITHMS: dict[str, type[Algorithm]] = {
    "reinforce": REINFORCE,
    "a2c": A2C,
    "a3c": A3C,
    "ppo": PPO,
    "geppo": GePPO,
}

AUTO = "auto"


def algorithm_named(name: object) -> type[Algorithm]:
    """Return the settings class for a name such as `ppo`, in any letter case."""
    try:
        return (ALGORITHMS | {AUTO: Auto})[str(name).strip().casefold()]
    except KeyError:
        raise InputError(
            f"There is no algorithm {name!r}. Choose from {', '.join(ALGORITHMS)}."
        ) from None


def name_of(algorithm: Algorithm) -> str:
    """Return the algorithm's name as commands and config files spell it, such as `ppo`."""
    return title_of(algorithm).lower()


def title_of(algorithm: Algorithm) -> str:
    """Return the algorithm's name as prose spells it, such as `GePPO`."""
    for settings_class in type(algorithm).__mro__:  # A user may have derived a class of their own.
        if settings_class in (*ALGORITHMS.values(), Auto):
            return settings_class.__name__
    raise TypeError(f"{algorithm!r} is none of Upslope's algorithms")
