"""Features that stay on the network's device for a whole update."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from upslope.arrays import Array
from upslope.policy.observations import columns


@dataclass(frozen=True)
class Held:
    """It is sliced and shuffled like the array that it came from, but only row numbers move."""

    columns: list[Tensor]
    rows: Array

    @classmethod
    def of(cls, features: Array, device: torch.device) -> "Held":
        return cls(columns_on(features, device), np.arange(len(features)))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: slice) -> "Held":
        return Held(self.columns, self.rows[rows])

    def take(self, rows: Any, **options: Any) -> "Held":
        return Held(self.columns, self.rows.take(rows, **options))


Features = Array | Held


def columns_on(features: Features, device: torch.device) -> list[Tensor]:
    """The vector, and then each image."""
    if isinstance(features, Held):
        rows = torch.from_numpy(features.rows).to(device)
        return [column.index_select(0, rows) for column in features.columns]
    return [torch.from_numpy(column).to(device) for column in columns(features)]
