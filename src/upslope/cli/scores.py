"""The lines in which `upslope eval` describes a policy's scores."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from upslope.config.goal import INFO
from upslope.portable.wording import counted
from upslope.text import figure

if TYPE_CHECKING:
    from upslope.envs.info import Episode
    from upslope.evaluation.episodes import Evaluation
    from upslope.stats import Difference


def describe_evaluation(
    evaluation: "Evaluation", episodes: Sequence["Episode"], env_label: str, is_stochastic: bool
) -> list[str]:
    """Write a line on the mean return, and one on the mean of each number in the env's `info`."""
    from upslope.envs.info import values_of

    played = f"{counted(len(episodes), 'episode')} of {env_label}"
    if is_stochastic:
        played += ", with sampled actions"
    mean_return = f"{_spell_return(evaluation.mean)} ± {_spell_return(evaluation.std)}"
    lines = [f"Mean return over {played}: {mean_return}"]

    for key, mean in evaluation.info.items():
        line = f"  {INFO}{key}: {figure(mean)}"
        given_count = sum(not math.isnan(value) for value in values_of(key, episodes))
        if given_count < len(episodes):
            line += f", in the {counted(given_count, 'episode')} that gave it"
        lines.append(line)
    return lines


def describe_comparison(
    baseline_name: str, differences: dict[str, "Difference"], episode_count: int
) -> list[str]:
    """Write a line for each metric that compares the policy with a baseline, and then a verdict.

    The policy and the baseline played the same seeds, so their episodes are compared in pairs. A
    metric has fewer pairs than `episode_count` if some episodes did not report it, or if the env
    repeated an episode exactly.
    """
    lines = [f"Against the baseline {baseline_name}, on the same seeds:"]
    for key, difference in differences.items():
        scores = f"{figure(difference.policy)} against {figure(difference.baseline)}"
        if difference.pairs < episode_count:
            scores += f" ({counted(difference.pairs, 'pair')})"
        lines.append(f"  {key}: {scores}: {difference}")

    gain = differences.get("return")
    if gain is not None and 1 < gain.pairs < episode_count:
        lines.append(
            f"The env repeats itself, so the {episode_count:,} episodes count as {gain.pairs:,}."
        )
    lines.append(_verdict(baseline_name, gain, episode_count))
    return lines


def _verdict(baseline_name: str, gain: "Difference | None", episode_count: int) -> str:
    """Say whether the policy's gain in return shows that it is better or worse than a baseline."""
    if gain is not None and gain.pairs == 1 and episode_count > 1:
        return (
            f"All {episode_count:,} episodes are the same one, which cannot tell skill from luck. "
            "For a verdict, let reset draw its episode from self.np_random."
        )
    if gain is not None and gain.is_above_zero:
        return f"The policy earns more than {baseline_name}."
    if gain is not None and gain.is_below_zero:
        return f"The policy earns less than {baseline_name}."
    return "These episodes show no clear difference in return."


def _spell_return(value: float) -> str:
    """Write a return with two decimals, or with three digits if it is between −1 and 1."""
    if value == 0:  # Also −0.0, which would print with its sign.
        return "0.00"
    if abs(value) >= 1:
        return f"{value:.2f}"
    return f"{value:#.3g}"
