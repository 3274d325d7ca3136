"""The two learners: `fused` is in numba/, and `autograd` in torch/.

Each is imported on first use, so that an MLP never loads torch.
"""

from upslope.policy.model import MakeNetwork, Trunk
from upslope.policy.observation_encoder import Encoder


def make_trunk(encoder: Encoder, make_network: MakeNetwork | None) -> Trunk | None:
    if make_network is None and not encoder.images:
        return None
    from upslope.backends.torch.trunks import build_trunk

    return build_trunk(encoder, make_network)
