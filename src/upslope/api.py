"""The public functions. The command line calls them too."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from upslope.config.algorithms import Algorithm, Auto
from upslope.config.run import EvalConfig, RunConfig, Wrapper, read_wrappers
from upslope.envs.info import Episode
from upslope.envs.lookup import EnvLike, check_options
from upslope.envs.recipe import Recipe
from upslope.errors import InputError
from upslope.evaluation.episodes import Evaluation, evaluation_of, play
from upslope.evaluation.players import Player, player_for
from upslope.files import restoring_directory
from upslope.parallel.ranks import process_group
from upslope.policy.model import MakeNetwork, Origin
from upslope.policy.policy import Policy, agent_of
from upslope.policy.sb3 import agent_from_sb3
from upslope.report.progress import cell_html
from upslope.run.callbacks import OnUpdate
from upslope.run.resume import Overrides, set_up_resumed
from upslope.run.setup import Setup
from upslope.run.start import set_up_new
from upslope.run.trainer import run_training
from upslope.run.warm_start import PathOrText, load_agent
from upslope.signals import interruptible
from upslope.storage.folder import RunFolder, existing_folder, new_folder
from upslope.storage.logs import Row

__all__ = ["Evaluation", "Policy", "Run", "evaluate", "from_sb3", "load", "resume", "train"]


class _NotGiven(tuple[Wrapper, ...]):
    """The default of `wrappers`. It is empty, but distinct from a user's `wrappers=[]`."""


_NOT_GIVEN = _NotGiven()


@dataclass(frozen=True)
class Run:
    """The trained policy, one row of metrics for each update, and the run folder, if any."""

    policy: Policy
    metrics: list[Row] = field(repr=False)
    path: Path | None

    def _repr_html_(self) -> str:
        """Return the learning curve, which a notebook shows for this object."""
        return cell_html(self.metrics)


def train(
    env: EnvLike,
    algorithm: Algorithm | None = None,
    *,
    steps: int | float = 100_000,
    seed: int = 0,
    out: PathOrText | None = None,
    env_options: Mapping[str, Any] | None = None,
    wrappers: Sequence[Wrapper] = (),
    device: str = "auto",
    backend: str = "auto",
    network: MakeNetwork | str | None = None,
    init: Any = None,
    on_update: OnUpdate | None = None,
    eval_env: EnvLike | None = None,
    eval_env_options: Mapping[str, Any] | None = None,
    eval_every: int | float = 0,
    eval_episodes: int = 10,
    metric: str = "return",
    stop_at: float | None = None,
) -> Run:
    """Train a policy.

    Args:
        env: A Gymnasium id, `"module:name"`, `"file.py:name"`, an env class or a factory.
        algorithm: `GePPO(...)`, `PPO(...)`, `A2C(...)`, `A3C(...)` or `REINFORCE(...)`. With None,
            it is GePPO or PPO, whichever measured best for such spaces and such a network.
        steps: Total env steps. The last rollout may go a little past it.
        seed: On the CPU, the same seed and settings give the same weights, A3C aside.
        out: The run folder to write. With None, nothing is written.
        env_options: Keyword arguments for the env. Each copy of the env gets its own copy of any
            dict or list among them. Keys and passwords are never stored.
        wrappers: Classes or functions that wrap each copy of the env, or their names, as for
            `env`. They are applied in order, so the first is the innermost.
        device: `"cpu"`, `"cuda"` or `"cuda:N"`. `"auto"` takes a GPU, if there is one, for images
            or a network of 250,000 weights or more.
        backend: `"fused"` or `"autograd"`. `"auto"` is fused wherever that applies.
        network: Takes the observation space, and builds a `torch.nn.Module` that returns
            `[batch, features]`, which the actor and the critic share. Or it returns the actor's
            outputs and the value, and no layers are added.
        init: A policy to start from, or its file or run folder. It is left as it is. Or a baseline,
            as `evaluate` takes one, which the policy first learns to imitate.
        on_update: Gets each row of metrics. If it returns False, the run stops and is saved. If it
            has a parameter named `training`, that gets a `Training`, with which to steer the run.
        eval_env: The env that evaluations play, in the place of `env`.
        eval_env_options: Its keyword arguments, in the place of `env_options`.
        eval_every: Steps between evaluations, which then choose the run folder's best policy.
            With 0, the recent training episodes choose it, unless one of the last two is given.
            There are then ten evaluations.
        eval_episodes: Episodes in each evaluation.
        metric: The row's key that chooses the best policy, such as `"info/fill_rate"`. A leading
            `-` means that lower is better.
        stop_at: The run stops once the metric reaches this value.

    Raises:
        upslope.Error: With the cause and the repair.
    """
    config = RunConfig.model_validate(
        {
            "algorithm": Auto() if algorithm is None else algorithm,
            "env_options": env_options or {},
            "eval_env_options": eval_env_options,
            "wrappers": wrappers,
            "steps": steps,
            "seed": seed,
            "device": device,
            "backend": backend,
            "eval_every": eval_every,
            "eval_episodes": eval_episodes,
            "metric": metric,
            "stop_at": stop_at,
        }
    )
    _check_on_update(on_update)
    recipe = Recipe(
        env=env,
        options=config.env_options,
        wrappers=read_wrappers(wrappers),
        network=network,
        eval_env=eval_env,
        eval_options=config.eval_env_options,
    )
    config = recipe.recorded_in(config, init).with_evaluations()
    path = None if out is None else Path(out).expanduser()
    with ExitStack() as stack:
        stack.enter_context(restoring_directory())
        ranks = stack.enter_context(process_group())
        folder = None
        # Under torchrun, only the first process writes the run folder.
        if path is not None and ranks.is_first:
            folder = stack.enter_context(new_folder(path, config))
        stack.enter_context(interruptible())
        setup = stack.enter_context(
            set_up_new(config, recipe, ranks=ranks, init=init, on_update=on_update)
        )
        rows = run_training(setup, folder, on_update)
        return _finished_run(setup, rows, folder)


def resume(
    path: PathOrText,
    *,
    steps: int | float | None = None,
    env: EnvLike | None = None,
    network: MakeNetwork | str | None = None,
    env_options: Mapping[str, Any] | None = None,
    wrappers: Sequence[Wrapper] | None = None,
    eval_env: EnvLike | None = None,
    eval_env_options: Mapping[str, Any] | None = None,
    on_update: OnUpdate | None = None,
) -> Run:
    """Continue the run in a folder from its newest intact checkpoint.

    It ends as if it had never stopped, or else warns that it is not exact. The result holds the
    whole run's metrics.

    Args:
        path: The run folder. The env and the network that it names are imported, if you have
            trained with them. Otherwise, give them yourself.
        steps: A new total. The learning rate's decay is recomputed for it, which raises the rate.
        env: Needed if the run's env was a Python object. It gets the run's `env_options`.
        network: Needed if the run's network was a Python object.
        env_options: Replaces the run's. Needed if one of those was a secret, or no Python literal.
        wrappers: Replaces the run's. Needed if one of those has no name to import it by.
        eval_env: Needed if the run's evaluation env was a Python object.
        eval_env_options: Replaces the run's, as `env_options` does.
        on_update: As for `train`. It gets only the new rows.
    """
    _check_on_update(on_update)
    if wrappers is not None:
        wrappers = read_wrappers(wrappers)
    overrides = Overrides(
        steps=steps,
        env=env,
        env_options=env_options,
        wrappers=wrappers,
        network=network,
        eval_env=eval_env,
        eval_env_options=eval_env_options,
    )
    with ExitStack() as stack:
        stack.enter_context(restoring_directory())
        ranks = stack.enter_context(process_group())
        folder = None
        # Under torchrun, only the first process opens the run folder.
        if ranks.is_first:
            folder = stack.enter_context(existing_folder(Path(path).expanduser()))
        stack.enter_context(interruptible())
        setup, saved = stack.enter_context(set_up_resumed(folder, ranks, overrides))
        rows = run_training(setup, folder, on_update, saved)
        return _finished_run(setup, rows, folder)


def evaluate(
    policy: Any,
    env: EnvLike,
    *,
    episodes: int,
    seed: int = 0,
    deterministic: bool = True,
    env_options: Mapping[str, Any] | None = None,
    wrappers: Sequence[Wrapper] = _NOT_GIVEN,
) -> Evaluation:
    """Play whole episodes, and score them in the env's own reward.

    Args:
        policy: A `Policy`, or a baseline: `"random"`, a function of the observation, an object
            with such an `act` method, or a Stable-Baselines3 model.
        env: As for `train`.
        episodes: How many to play.
        seed: Episode `i` starts from `reset(seed=seed + i)`.
        deterministic: Whether a policy or a model takes its likeliest actions, or samples them.
        env_options: As for `train`.
        wrappers: As for `train`. A policy that was trained with wrappers needs them again, or
            `wrappers=[]` to play without.
    """
    eval_config = EvalConfig(episodes=episodes, seed=seed)
    player = player_for(policy, deterministic)
    origin = agent_of(policy).origin if isinstance(policy, Policy) else Origin()
    if origin.wrappers and wrappers is _NOT_GIVEN:
        raise InputError(
            f"The policy was trained with the wrappers {list(origin.wrappers)}, and without them "
            "it would play another task. Give them again as wrappers. To play the env just as you "
            "gave it, pass wrappers=[]."
        )
    recipe = Recipe(env, dict(env_options or {}), read_wrappers(wrappers))
    return evaluation_of(play_episodes(player, origin, recipe, eval_config))


def play_episodes(
    player: Player, origin: Origin, recipe: Recipe, eval_config: EvalConfig
) -> list[Episode]:
    """Play an evaluation on the env that `recipe` describes, and return the list of its episodes.

    `evaluate` sums these episodes up. The command line needs the list itself, to compare each
    episode of a policy with the matching episode of a baseline.

    `origin` is the record of the env options and the preprocessing that the policy was trained
    with. For such a comparison, give the policy's `origin` with the baseline too, so that both play
    the same env.
    """
    with restoring_directory():
        check_options(recipe.env, recipe.options, trained_with=origin.env_options)
        env_source = recipe.scoring_source(origin.preprocessing)
        return play(player, env_source, eval_config)


def load(path: PathOrText, *, network: MakeNetwork | str | None = None) -> Policy:
    """Open a run folder's policy, or a policy file.

    It needs no env, and runs no stored code: a policy that was trained with a `network` of your own
    needs that again.
    """
    with restoring_directory():
        return Policy(load_agent(path, network))


def from_sb3(model: Any) -> Policy:
    """Convert a Stable-Baselines3 PPO, A2C or MaskablePPO with the default MLP policy.

    The policy takes raw observations. It gets the statistics of the model's `VecNormalize`, so load
    a model that was trained with one together with it: `PPO.load(path, env=normalized_env)`.

    Raises:
        upslope.Error: With the name of whatever cannot be converted.
    """
    return Policy(agent_from_sb3(model))


def _finished_run(setup: Setup, rows: list[Row], folder: RunFolder | None) -> Run:
    path = None if folder is None else folder.name
    return Run(Policy(setup.state.agent), rows, path)


def _check_on_update(on_update: object) -> None:
    """Refuse an `on_update` that cannot be called, before any work is done."""
    if on_update is not None and not callable(on_update):
        raise InputError("on_update should be a function that takes one row of metrics.")
