"""What a rule may know of the groups besides their inner products."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, Hashable, Mapping, Sequence, Union

import torch
from torch import Tensor

#: One number for each group, by name or in the round's order.
PerGroup = Union[Mapping[Hashable, float], Sequence[float]]


@dataclasses.dataclass
class Round:
    """One reconciliation: its groups' names and, where recorded, their losses."""

    names: Sequence[Hashable]
    losses: Mapping[Hashable, Tensor | float] = dataclasses.field(default_factory=dict)
    #: The factor by which a GradScaler has multiplied every gradient.
    loss_scale: Tensor | None = None
    #: The names as the caller listed them, with those that sit the round out. By default, `names`.
    listed: Sequence[Hashable] = ()
    staged: dict[str, float] = dataclasses.field(default_factory=dict)

    def remember(self, key: str, value: float) -> None:
        """Set `rule.state[key]` when the round ends, unless a gradient was not finite."""
        self.staged[key] = value

    def in_order(self, values: PerGroup | Mapping[Hashable, Any]) -> list[float]:
        """The value of each of `names`."""
        if not isinstance(values, Mapping):
            listed = self.listed or self.names
            if len(values) != len(listed):
                raise ValueError(
                    f"Expected one weight for each of the groups {list(listed)}, found "
                    f"{len(values)}. Give weights by name if groups come and go."
                )
            values = dict(zip(listed, values))
        missing = [name for name in self.names if name not in values]
        if missing:
            raise ValueError(f"No weight for the groups {missing}; found {list(values)}.")
        return [values[name] for name in self.names]

    def loss_values(self, needed_by: str, *, signed: bool = False) -> list[float]:
        """The loss of each of `names`."""
        missing = [name for name in self.names if name not in self.losses]
        if missing:
            raise ValueError(
                f"{needed_by} needs each group's loss, and has none for {missing}. Call "
                "record_loss(loss) in each turn of grouped(), or pass losses= to reconcile()."
            )
        given = [self.losses[name] for name in self.names]
        losses = [float(each.detach() if isinstance(each, Tensor) else each) for each in given]
        self.losses = {**self.losses, **dict(zip(self.names, losses))}  # A GPU is asked once.
        if not signed and any(loss < 0 for loss in losses):
            raise ValueError(f"{needed_by} needs losses that are not negative, found {losses}.")
        return losses


@dataclasses.dataclass
class Groups:
    """The groups that take part in each unit of a batch; the others sit out."""

    round: Round
    device: torch.device
    #: Tells apart the batches of one round, so that each gets its own random draws.
    stream: int = 0
    #: A name for each unit that outlasts densification. Rows have none.
    unit_names: Sequence[str] = ()
    #: (units, K) positions in `round.names`, or None where every group takes part.
    members: Tensor | None = None

    @property
    def count(self) -> int:
        """How many groups take part in each unit."""
        return len(self.round.names) if self.members is None else self.members.shape[1]

    def lookup(self, values: PerGroup | Mapping[Hashable, Any]) -> Tensor:
        """Each taking-part group's value, as float64 (units or 1, K)."""
        on_host = torch.tensor([self.round.in_order(values)], dtype=torch.float64, device="cpu")
        table = on_host.to(self.device, non_blocking=True)
        return table if self.members is None else table[0, self.members]

    def shares(self, preference: PerGroup | None) -> Tensor:
        """Like `lookup`, but summing to one in each unit; equal shares for None."""
        if preference is None:
            size = (1, self.count)
            return torch.full(size, 1 / self.count, dtype=torch.float64, device=self.device)
        values = self.lookup(preference)
        return values / values.sum(-1, keepdim=True)


def softmax(values: Sequence[float]) -> list[float]:
    largest = max(values)
    powers = [math.exp(value - largest) for value in values]
    total = sum(powers)
    return [power / total for power in powers]


def checked_per_group(values: PerGroup, option: str, *, positive: bool) -> PerGroup:
    """A copy in plain floats, which a checkpoint can hold."""
    try:
        plain: PerGroup = (
            {name: float(value) for name, value in values.items()}
            if isinstance(values, Mapping)
            else [float(value) for value in values]
        )
    except (TypeError, ValueError):
        raise ValueError(
            f"Expected {option} to be a mapping or sequence of numbers, found {values!r}."
        ) from None
    numbers = plain.values() if isinstance(plain, Mapping) else plain
    if not all(math.isfinite(number) and (number > 0 or not positive) for number in numbers):
        kind = "positive" if positive else "finite"
        raise ValueError(f"Expected {option} to hold {kind} numbers, found {values!r}.")
    return plain
