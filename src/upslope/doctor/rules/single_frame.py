"""Finds a policy with no memory that sees one frame of a moving scene.

An input shows motion if it is a difference of frames, or a stack of them. If it is neither, that
matters only where things have *inertia*: where the way that they moved in one step foretells the
way that they move in the next. A *transition* is the indices of two successive steps of an episode.
"""

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.graph import ancestors
from upslope.doctor.analysis.trace import Array
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule, Skip

_USUAL_STACK_SIZES = range(2, 9)
_TRANSITIONS_TESTED_FOR_A_STACK = 50


def check(facts: Facts) -> Result:
    """Check that a policy on images can see how things move, if their motion carries on."""
    images = _images_by_step(facts)
    transitions = _find_transitions(facts, images)
    if len(transitions) < thresholds.MIN_FRAMES:
        return Skip("too few images were seen", applies=bool(images))
    if facts.graph.recurrent_layers(facts.acting):
        return Skip("the policy is recurrent", applies=False)

    changes = []  # Each is an image and the next one, where the two differ.
    for index, next_index in transitions:
        if not np.array_equal(images[index], images[next_index]):
            changes.append((images[index], images[next_index]))
    if not changes:
        return Skip("the images never change")
    if motion_cue := _name_motion_cue(changes):
        return Pass(
            measured=f"{len(changes):,} changing inputs hold {motion_cue}",
            evidence={"inputs": len(changes)},
        )

    inertia = _measure_inertia(images, transitions)
    if inertia is None or inertia <= thresholds.INERTIA:
        return Skip("the input holds one frame, but no motion was seen to carry on")
    first_index, _ = transitions[0]
    first_image, _ = changes[0]
    return _single_frame_fault(facts, facts.steps[first_index].row, first_image.shape, inertia)


def _images_by_step(facts: Facts) -> dict[int, Array]:
    """Return the policy's inputs that are large enough to be images, by the index of their step."""
    images = {}
    for index, policy_input in enumerate(facts.inputs):
        if policy_input is not None and policy_input.size >= thresholds.MIN_PIXELS:
            images[index] = policy_input
    return images


def _find_transitions(facts: Facts, images: dict[int, Array]) -> list[tuple[int, int]]:
    """Return the transitions in which both steps have an image."""
    transitions = []
    for index in images:
        next_index = facts.steps[index].following
        # A step of age 0 begins a new episode.
        if next_index in images and facts.steps[next_index].age > 0:
            transitions.append((index, next_index))
    return transitions


def _name_motion_cue(changes: list[tuple[Array, Array]]) -> str | None:
    """Say what shows motion in these pairs of an input and the next, or None if nothing does."""
    is_difference = [_is_frame_difference(new) for _, new in changes]
    if np.mean(is_difference) > 0.5:
        return "a difference of frames"
    is_stack = [_is_frame_stack(old, new) for old, new in changes[:_TRANSITIONS_TESTED_FOR_A_STACK]]
    if np.mean(is_stack) > thresholds.NEARLY_ALL:
        return "earlier frames"
    has_history = [_has_moved_a_channel(old, new) for old, new in changes]
    if np.mean(has_history) > 0.5:
        return "earlier frames in some channels"
    return None


def _has_moved_a_channel(old: Array, new: Array) -> bool:
    """Tell whether a channel has changed, and what it showed before is now in the next channel."""
    if old.ndim < 3:
        return False
    for channel in range(len(old) - 1):
        for source, target in (channel, channel + 1), (channel + 1, channel):
            has_changed = old[source].any() and not np.array_equal(old[source], new[source])
            if has_changed and np.array_equal(old[source], new[target]):
                return True
    return False


def _is_frame_difference(image: Array) -> bool:
    """Tell whether an image is mostly zero and in part negative, as one frame minus another is."""
    return bool((image < 0).any() and np.median(image) == 0)


def _is_frame_stack(old: Array, new: Array) -> bool:
    """Tell whether the new input is the old one moved on by a frame, on its first or last axis."""
    stack_sizes = list(_USUAL_STACK_SIZES)
    if old.ndim > 2 and len(old) > 1:
        stack_sizes.append(len(old))  # The first axis may count the frames, however many there are.
    for size in stack_sizes:
        if old.size % size:
            continue
        if _is_moved_by_one(old.reshape(size, -1), new.reshape(size, -1)):
            return True
        if _is_moved_by_one(old.reshape(-1, size).T, new.reshape(-1, size).T):
            return True
    return _is_sliding_window(old.ravel(), new.ravel())


def _is_sliding_window(old: Array, new: Array) -> bool:
    """Tell whether most numbers change, and do so by moving on a row, as in a window of prices.

    The other columns may hold the present state, such as a trader's cash.
    """
    if np.mean(old == new) > 0.5:
        return False
    for width in range(1, old.size // 2 + 1):
        if old.size % width == 0 and np.mean(old[width:] == new[:-width]) > 0.5:
            return True
    return False


def _is_moved_by_one(old: Array, new: Array) -> bool:
    """Tell whether two stacks, `[frame, pixel]`, are the same but for a frame added at one end."""
    return np.array_equal(old[1:], new[:-1]) or np.array_equal(old[:-1], new[1:])


def _measure_inertia(images: dict[int, Array], transitions: list[tuple[int, int]]) -> float | None:
    """Return how well one step's direction of motion foretells the next's, or None if unknown.

    With d_t the sign of the motion at step t, it is cov(d_t, d_t+1) / var(d_t), along whichever
    axis of the image gives more.
    """
    motions = {}
    for index, next_index in transitions:
        motions[index] = _motion_between(images[index], images[next_index])
    successive_motions = []
    for index, next_index in transitions:
        if next_index in motions:
            successive_motions.append((motions[index], motions[next_index]))

    samples = np.reshape(successive_motions, (-1, 2, 2))  # [sample, this step or the next, axis]
    samples = samples[np.isfinite(samples).all(axis=(1, 2))]
    if len(samples) < thresholds.MIN_FRAMES:
        return None
    directions = np.sign(samples.round(3))  # The rounding gives a negligible motion the sign 0.
    directions -= directions.mean(axis=0)
    this_direction = directions[:, 0]
    next_direction = directions[:, 1]
    covariances = (this_direction * next_direction).mean(axis=0)
    variances = this_direction.var(axis=0)
    return float(np.nan_to_num(covariances / variances).max())


def _motion_between(old: Array, new: Array) -> list[float]:
    """Return the way from the centre of what grew darker to that of what grew brighter, `[axis]`.

    It is NaN unless something grew darker and something grew brighter.
    """
    change = np.atleast_2d(new - old)
    height, width = change.shape[-2:]
    change = change.reshape(-1, height, width).sum(axis=0)  # This adds up any channels.
    brighter = change.clip(min=0)
    darker = (-change).clip(min=0)
    motion = []
    for positions in np.indices(change.shape):  # Each pixel's y, and then each pixel's x.
        brighter_centre = (positions * brighter).sum() / brighter.sum()
        darker_centre = (positions * darker).sum() / darker.sum()
        motion.append(float(brighter_centre - darker_centre))
    return motion


def _single_frame_fault(facts: Facts, row: int, shape: tuple[int, ...], inertia: float) -> Fault:
    """Build the fault, pointing to the lines that made the network's input number `row`."""
    first_layer_call = facts.graph.passes[facts.graph.pass_of[row]]
    network_input = first_layer_call.parents[:1]
    sites = [first_layer_call.site]
    for op in ancestors(network_input):
        sites.append(op.site)
    return Fault(
        message="the policy sees one frame, so it cannot tell which way things move",
        measured=f"its input of shape {shape} holds no earlier frame, and motion carries on from "
        f"step to step (correlation {inertia:.2f})",
        evidence={"shape": shape, "inertia": inertia},
        sites=sites,
        severity="warning",
    )


RULE = Rule(
    name="single-frame",
    family="Numerics",
    tier="env",
    needs=(needs.env,),
    summary="A memoryless policy sees one frame of a moving scene",
    verified="the policy can see how things move",
    measures="Whether an image input holds earlier frames or a difference of frames, and whether "
    "things in it keep moving the way that they were going.",
    why="One picture shows where a ball is, but not where it is going. The right action depends "
    "on both, so no policy on single frames can play well.",
    fix="Stack the last four frames, or give the policy the difference of two.",
    bad="env = gym.wrappers.AtariPreprocessing(env)",
    good="env = gym.wrappers.FrameStackObservation(gym.wrappers.AtariPreprocessing(env), 4)",
    check=check,
    lies_in="env",
)
