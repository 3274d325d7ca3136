"""A finished env is stepped, an action is out of range, or autoreset filler is trained on."""

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.sites import action_sites
from upslope.doctor.analysis.steps import Step
from upslope.doctor.edits import env_loop
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule, Skip
from upslope.text import counted


def check(facts: Facts) -> Result:
    weighted = np.concatenate(
        [[-1], *(b.steps[b.certain & (b.advantages != 0)] for b in facts.batches)]
    )
    trained = facts.trained_steps if facts.replay else np.unique(weighted)[1:]
    steps = [facts.steps[index] for index in trained]
    overruns = [step for step in steps if step.overrun]
    # An env that resets itself starts a new episode of some length. A finished one stays finished.
    if len(overruns) >= thresholds.MIN_REPEATS and (
        _stays_finished(overruns) or facts.trace.env_steps[0].is_gym
    ):
        return Fault(
            "the env is stepped after its episode has ended",
            f"{len(overruns):,} of the {len(steps):,} steps trained on came after an end, with no "
            "reset",
            {"steps_after_end": len(overruns), "steps": len(steps)},
            [overruns[0].site],
            edits=[env_loop.end_on_both_flags(overruns[0].site)],
            fix="End the episode, and reset, when `terminated or truncated`.",
            around=True,
        )
    late = [step for step in steps if step.past_limit]
    if len(late) >= thresholds.MIN_REPEATS:
        return Fault(
            "the env is stepped past its time limit",
            f"{len(late):,} of the {len(steps):,} steps trained on came after `truncated`, with no "
            "reset",
            {"steps_after_limit": len(late), "steps": len(steps)},
            [late[0].site],
            edits=[env_loop.end_on_both_flags(late[0].site)],
            severity="warning",
            fix="End the episode when `terminated or truncated`. For longer episodes, pass "
            "`max_episode_steps` to `gym.make`.",
            around=True,
        )
    for peer in facts.peers or [facts]:
        for over in peer.trace.overshoots:
            if over.changes_outcome:
                return Fault(
                    "the env gets actions outside its space, and does not clip them",
                    f"it got {over.value:.3g} where it declares {over.low:g} to {over.high:g}, "
                    "and the outcome differs from the clipped action's",
                    {"action": over.value, "low": over.low, "high": over.high},
                    [facts.steps[0].site, *action_sites(facts)],
                    edits=[env_loop.clip_action(facts.steps[0].site)],
                    severity="warning",
                    fix="Clip the action that goes to the env, and keep the unclipped sample for "
                    "the loss.",
                )
    fillers = [step for step in steps if step.filler]
    if len(fillers) >= thresholds.MIN_REPEATS:
        return Fault(
            "the steps that a vector env spends on resets are trained on",
            f"{len(fillers):,} of the {len(steps):,} steps trained on were such filler",
            {"filler_steps": len(fillers), "steps": len(steps)},
            [fillers[0].site],
            severity="warning",
            fix="Mask the step after each episode's end, or build the env with "
            "`autoreset_mode=AutoresetMode.SAME_STEP`.",
            around=True,
        )
    ends = sum(step.done for step in facts.steps)
    if not steps or not ends:
        return Skip("no episode ended" if steps else "no env step was seen to be trained on")
    if overruns or fillers or late:
        return Skip("some steps followed an episode's end, but the env may reset itself")
    return Pass(
        f"none of {len(steps):,} trained steps came after one of {counted(ends, 'end')}",
        {"steps": len(steps), "episodes": ends},
    )


def _stays_finished(overruns: list[Step]) -> bool:
    return sum(step.done for step in overruns) > len(overruns) / 2


RULE = Rule(
    name="env-contract",
    family="Data",
    tier="env",
    needs=(needs.env,),
    summary="A finished env is stepped, an action is out of range, or autoreset filler is trained "
    "on",
    verified="no step after an episode's end is trained on",
    measures="The order of steps and resets, and each action against the env's space. For an "
    "action out of range, two copies of the env take one step, with it and with its clipped form, "
    "to see whether the env clips.",
    why="An env promises nothing after its episode's end, or for an action outside its space, and "
    "the agent learns from whatever it then does. A vector env's step after an episode's end only "
    "resets it: the action is ignored and the reward is zero.",
    fix="Reset when `terminated or truncated`, clip actions to the space, and leave a vector "
    "env's reset steps out of the loss.",
    bad="env.step(action.numpy())",
    good="env.step(np.clip(action.numpy(), env.action_space.low, env.action_space.high))",
    check=check,
)
