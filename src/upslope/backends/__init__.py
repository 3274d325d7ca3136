"""The two learners. Each is imported on first use, so that an MLP never loads torch."""

from upslope.algorithm.learner import Adam, Learner
from upslope.config.algorithms import PPO
from upslope.policy.agent import Agent
from upslope.policy.encoder import Encoder
from upslope.policy.network import MakeNetwork, Trunk


def make_learner(backend: str, device: str, agent: Agent, adam: Adam, settings: PPO) -> Learner:
    if backend == "fused":
        from upslope.backends.numba.learner import FusedLearner

        return FusedLearner(agent, adam, settings)
    from upslope.backends.torch.learner import AutogradLearner

    return AutogradLearner(agent, adam, settings, device)


def make_trunk(encoder: Encoder, make_network: MakeNetwork | None) -> Trunk | None:
    if make_network is None and not encoder.images:
        return None
    from upslope.backends.torch.trunks import build_trunk

    return build_trunk(encoder, make_network)
