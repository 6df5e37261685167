"""The two protocols a rule can follow, and what every rule declares about itself."""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from gradsurgery.rules.groups import Groups, Round

Scope = Literal["global", "tensor", "row"]
SCOPES: tuple[Scope, ...] = ("global", "tensor", "row")

Promise = Literal[
    "scale_equivariant",  # rule(s·G) = s·rule(G) for s > 0, so a loss scale does not matter
    "permutation_invariant",  # the order of the groups does not matter
    "non_conflicting",  # the result has no negative inner product with any group
    "non_conflicting_pair",  # the same, for two groups only
    "linear_when_aligned",  # without conflict, the plain sum or mean, as `output_scale` says
    "sync_free_pair",  # two groups take only element-wise ops, which never wait for a device
]


@dataclasses.dataclass
class Rule:
    """A way to reconcile gradients. Subclasses are dataclasses whose fields are the options."""

    name: ClassVar[str] = ""
    formula: ClassVar[str] = ""
    paper: ClassVar[str] = ""
    cost: ClassVar[str] = "closed form"
    default_scope: ClassVar[Scope] = "global"
    scopes: ClassVar[tuple[Scope, ...]] = SCOPES
    #: What K copies of one gradient give: K times it ("sum"), itself ("mean") or neither.
    output_scale: ClassVar[Literal["sum", "mean", "own"]] = "own"
    promises: ClassVar[tuple[Promise, ...]] = ("scale_equivariant",)
    #: Whether the rule keeps state for each unit, and so needs `Groups.unit_names`.
    remembers_units: ClassVar[bool] = False

    @property
    def state(self) -> dict[str, float]:
        """What the rule remembers between rounds. Write to it through `Round.remember`."""
        state: dict[str, float] = self.__dict__.setdefault("_state", {})
        return state

    @property
    def options(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def keeps(self, promise: Promise) -> bool:
        """Whether a promise holds under this instance's options."""
        return promise in self.promises and promise not in self.waived()

    def waived(self) -> tuple[Promise, ...]:
        """The promises that the chosen options give up."""
        return ()

    def begin(self, round: Round) -> None:
        """Called once a round, before any gradient is changed: the place to refuse it."""

    def _expect(self, holds: bool, option: str, expectation: str) -> None:
        if not holds:
            found = getattr(self, option)
            raise ValueError(f"{self.name}: expected {option} {expectation}, found {found!r}.")


class GramRule(Rule):
    """A rule whose result is a weighted sum of the gradients."""

    def weigh(self, gram: Tensor, groups: Groups) -> Tensor:
        """Map float64 Gram matrices (units, K, K) to weights (units, K).

        K is at least 2, every entry is finite and every diagonal entry is positive. Only a
        rule that promises `sync_free_pair` sees other units too; its answers there are ignored.
        """
        raise NotImplementedError


class CoordinateRule(Rule):
    """A rule that treats each coordinate on its own."""

    def combine(self, values: Tensor, groups: Groups) -> Tensor:
        """Map values (units, K, coordinates) to (units, coordinates), for K of at least 2."""
        raise NotImplementedError


class LinearRule(Rule):
    """A multiple of the plain sum, which needs only a running total."""

    cost = "running total"

    def factor(self, group_count: int) -> float:
        raise NotImplementedError


@dataclasses.dataclass
class RandomRule(Rule):
    """Mix-in for rules that draw. A draw depends only on the seed and the count of rounds."""

    seed: int = 0

    def __post_init__(self) -> None:
        self._expect(isinstance(self.seed, int), "seed", "to be an integer")

    def begin(self, round: Round) -> None:
        round.remember("rounds", self.state.get("rounds", 0) + 1)

    def generator(self, groups: Groups, device: torch.device) -> torch.Generator:
        key = (self.seed, int(self.state.get("rounds", 0)), groups.stream, groups.count)
        # Python's hash of a tuple of integers is well mixed and the same in every process.
        return torch.Generator(device).manual_seed(hash(key) % 2**63)

    def orders_of_others(self, groups: Groups) -> Tensor:
        """A (K - 1, K) table whose column i lists the groups other than i in random order."""
        cpu, count = torch.device("cpu"), groups.count
        draws = torch.rand(count, count, generator=self.generator(groups, cpu), device=cpu)
        return draws.fill_diagonal_(2).argsort(0)[:-1].to(groups.device)
