"""Words and rounds the advice that several rules give about a script's settings."""

from upslope.doctor.analysis.trace import OptimizerStep


def round_to_one_digit(number: float) -> float:
    """Round a suggested number to one significant digit: 0.0347 becomes 0.03, and 270 is 300."""
    return float(f"{number:.1g}")


def with_rate(step: OptimizerStep | None, measured: str) -> str:
    """Put the optimizer and its rate, if known, before a measurement: "with Adam at 0.1, ..."."""
    if step is None:
        return measured
    return f"with {step.name} at {step.rate:g}, {measured}"
