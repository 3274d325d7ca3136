"""The repair of an env whose `reset` leaves some state behind.

The experiment that finds this fault, and its explanation, are in `env_experiments/rules/`.
"""

from upslope.doctor.edits.edit import Edits
from upslope.doctor.edits.env_reset import reset_attributes
from upslope.doctor.rules.rule import Fault


def offer_edits(fault: Fault) -> Edits:
    """Offer edits that make `reset` set the attributes that were seen to survive it."""
    return reset_attributes(fault.sites, fault.evidence.get("attributes", ()))
