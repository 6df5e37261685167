"""The `preference` option that several rules share."""

from __future__ import annotations

from dataclasses import dataclass

from gradsurgery.rules.base import GramRule, Promise
from gradsurgery.rules.groups import PerGroup, Round, checked_per_group


@dataclass
class PreferenceRule(GramRule):
    """A rule that can favour some groups. Only the ratios of the preferences matter."""

    preference: PerGroup | None = None

    def __post_init__(self) -> None:
        if self.preference is not None:
            self.preference = checked_per_group(self.preference, "preference", positive=True)

    def waived(self) -> tuple[Promise, ...]:
        return (
            ("permutation_invariant", "linear_when_aligned") if self.preference is not None else ()
        )

    def begin(self, round: Round) -> None:
        if self.preference is not None:
            round.in_order(self.preference)
