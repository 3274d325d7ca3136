"""The search for the user's code, for the parts of the trainer that import it from here."""

from upslope.portable.reachable_code import UserCode, operands

__all__ = ["UserCode", "operands"]
