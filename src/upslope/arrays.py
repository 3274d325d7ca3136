"""The array type that the package's signatures use. Docstrings give each array's shape."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
