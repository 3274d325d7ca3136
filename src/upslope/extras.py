"""The optional parts of an install, and the error that names the one that is missing."""

from importlib.util import find_spec

from upslope.errors import InputError

_MODULES = {
    "notebook": ["IPython"],
    "onnx": ["onnx", "onnxscript", "torch"],
    "torch": ["torch"],
    "tune": ["optuna", "sqlalchemy"],
}
"""What Upslope imports from those extras of pyproject.toml that it asks for in advance."""


class MissingExtraError(InputError):
    """What was asked for needs an extra that is not installed."""


def has_extra(extra: str) -> bool:
    """Return whether the extra's packages are installed, without importing them."""
    return all(find_spec(module) is not None for module in _MODULES[extra])


def require_extra(extra: str, purpose: str) -> None:
    """Raise `MissingExtraError` unless the extra is installed. `purpose` starts the message."""
    if not has_extra(extra):
        raise MissingExtraError(f"{purpose} needs the {extra} extra. {how_to_install(extra)}")


def how_to_install(extra: str) -> str:
    """Write the sentence that gives the commands."""
    return (
        f"Install it with: pip install 'upslope[{extra}]', or in a clone, pip install '.[{extra}]'"
    )
