"""What a rule may know of the groups besides their inner products."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence

import torch
from torch import Tensor

#: One number for each group, by name or in the round's order.
PerGroup = Mapping[Hashable, float] | Sequence[float]


@dataclasses.dataclass
class Round:
    """One reconciliation: its groups' names and, where recorded, their losses."""

    names: Sequence[Hashable]
    losses: Mapping[Hashable, Tensor | float] = dataclasses.field(default_factory=dict)
    #: The factor by which a GradScaler has multiplied every gradient.
    loss_scale: Tensor | None = None
    staged: dict[str, float] = dataclasses.field(default_factory=dict)

    def remember(self, key: str, value: float) -> None:
        """Set `rule.state[key]` when the round ends, unless a gradient was not finite."""
        self.staged[key] = value

    def in_order(self, values: PerGroup) -> list[float]:
        if isinstance(values, Mapping):
            if missing := [name for name in self.names if name not in values]:
                raise ValueError(f"No weight for the groups {missing}; found {list(values)}.")
            return [values[name] for name in self.names]
        if len(values) != len(self.names):
            raise ValueError(
                f"Expected one weight for each of the groups {list(self.names)}, found "
                f"{len(values)}. Give weights by name if groups come and go."
            )
        return list(values)

    def loss_values(self, needed_by: str) -> list[float]:
        if missing := [name for name in self.names if name not in self.losses]:
            raise ValueError(
                f"{needed_by} needs each group's loss, and has none for {missing}. Call "
                "record_loss(loss) in each turn of grouped(), or pass losses= to reconcile()."
            )
        losses = [float(self.losses[name]) for name in self.names]
        if any(loss < 0 for loss in losses):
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
        return len(self.round.names) if self.members is None else self.members.shape[1]

    def lookup(self, values: PerGroup) -> Tensor:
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
