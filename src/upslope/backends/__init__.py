"""The two learners: `fused` is in numba/, and `autograd` in torch/.

Each is imported on first use, so that an MLP never loads torch.
"""

from upslope.extras import require_extra
from upslope.policy.model import MakeNetwork, Trunk
from upslope.policy.observation_encoder import Encoder


def make_trunk(encoder: Encoder, make_network: MakeNetwork | None) -> Trunk | None:
    """Build the torch module that stands in front of the actor and the critic.

    That is the user's own network if there is one, and otherwise convolutions for the images. A
    policy with neither needs no trunk, and gets None.
    """
    if make_network is None and not encoder.images:
        return None
    require_extra("torch", "A policy that reads images or has a network of your own")
    from upslope.backends.torch.trunks import build_trunk

    return build_trunk(encoder, make_network)
