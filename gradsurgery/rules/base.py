"""The kinds of rule, and what every rule declares about itself."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from gradsurgery.rules.groups import Groups, PerGroup, Round, checked_per_group

if TYPE_CHECKING:
    from typing import Literal

    Scope = Literal["global", "param_group", "tensor", "row"]
    Promise = Literal[
        "scale_equivariant",  # rule(s·G) = s·rule(G) for s > 0, so a loss scale does not matter
        "permutation_invariant",  # the order of the groups does not matter
        "non_conflicting",  # the result has no negative inner product with any group
        "non_conflicting_pair",  # the same, for two groups only
        "linear_when_aligned",  # without conflict, the plain sum or mean, as `output_scale` says
        "sync_free_pair",  # two groups take only element-wise ops, which never wait for a device
    ]
else:
    #: The type of a name in `SCOPES`.
    Scope = Promise = str

#: The names of the scopes, from the widest unit to the narrowest.
SCOPES: tuple[Scope, ...] = ("global", "param_group", "tensor", "row")


@dataclasses.dataclass
class Rule:
    """A way to reconcile gradients. Subclasses are dataclasses whose fields are the options.

    Subclass `GramRule`, `LossRule` or `CoordinateRule`, and name the class with `register_rule`.
    To keep state, read `self.state` and write with `round.remember(key, number)` in `begin`.

    >>> from gradsurgery import register_rule
    >>> from gradsurgery.testing import check_rule
    >>> @register_rule("soft_balance")
    ... @dataclasses.dataclass
    ... class SoftBalance(GramRule):
    ...     promises = ("scale_equivariant", "permutation_invariant")
    ...     power: float = 0.5
    ...
    ...     def weigh(self, gram, groups):
    ...         norms = gram.diagonal(dim1=-2, dim2=-1).sqrt()
    ...         return (norms.mean(-1, keepdim=True) / norms) ** self.power
    >>> check_rule("soft_balance", power=0.3)
    """

    name: ClassVar[str] = ""
    formula: ClassVar[str] = ""
    paper: ClassVar[str] = ""
    cost: ClassVar[str] = "closed form"
    #: The scope that applies when none is asked for.
    default_scope: ClassVar[Scope] = "global"
    #: The scopes that the rule accepts.
    scopes: ClassVar[tuple[Scope, ...]] = SCOPES
    #: What K copies of one gradient give: K times it ("sum"), itself ("mean") or neither.
    output_scale: ClassVar[Literal["sum", "mean", "own"]] = "own"
    #: What `check_rule` holds the rule to: "scale_equivariant", which lets it run under a
    #: GradScaler without `scaler`, "permutation_invariant", "non_conflicting",
    #: "non_conflicting_pair", "linear_when_aligned" and "sync_free_pair".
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
        """The options by name."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @property
    def minds_scaled_losses(self) -> bool:
        """Whether the result changes if the losses that the rule is given carry a loss scale."""
        return False

    def keeps(self, promise: Promise) -> bool:
        """Whether a promise holds under this instance's options."""
        return promise in self.promises and promise not in self.waived()

    def waived(self) -> tuple[Promise, ...]:
        """The promises that the chosen options give up."""
        return ()

    def begin(self, round: Round) -> None:
        """Called once a round, before any gradient is changed: the place to refuse it."""

    def _latest(self, round: Round, key: str, default: float) -> float:
        """An entry of the state, as this round has left it so far."""
        return round.staged.get(key, self.state.get(key, default))

    def _expect(self, holds: bool, option: str, expectation: str) -> None:
        if not holds:
            found = getattr(self, option)
            raise ValueError(f"{self.name}: expected {option} {expectation}, found {found!r}.")


class GramRule(Rule):
    """A rule whose result is a weighted sum of the gradients.

    It sees float64 Gram matrices whatever the gradients' dtype, and gets every scope, device and
    fast path. In the built-in rules, gradients within about 1e-7 radians of being dependent count
    as dependent.
    """

    def weigh(self, gram: Tensor, groups: Groups) -> Tensor:
        """Map float64 Gram matrices (units, K, K) to weights (units, K).

        K is at least 2, every entry is finite and every diagonal entry is positive. Only a
        rule that promises `sync_free_pair` sees other units too; its answers there are ignored.
        """
        raise NotImplementedError


@dataclasses.dataclass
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


class CoordinateRule(Rule):
    """A rule that treats each coordinate on its own."""

    def combine(self, values: Tensor, groups: Groups) -> Tensor:
        """Map values (units, K, coordinates) to (units, coordinates), for K of at least 2."""
        raise NotImplementedError


class LossRule(GramRule):
    """A rule that does not look at gradients. It weights the losses, and with them the heads.

    So it takes one backward pass. Set `minds_scaled_losses` if the weights would change under a
    loss scale, as these do not:

    >>> from gradsurgery import reconcile, register_rule
    >>> @register_rule("worst")
    ... class Worst(LossRule):
    ...     def loss_weights(self, round):
    ...         losses = round.loss_values(self.name)
    ...         return [float(loss == max(losses)) for loss in losses]
    >>> reconcile(torch.eye(2), "worst", losses=[1, 3])
    tensor([0., 1.])
    """

    cost = "one backward pass"
    scopes: ClassVar[tuple[Scope, ...]] = ("global",)
    #: Whether the ratios of the weights are the same whatever this round's losses, and whichever
    #: groups join it later. Micro-batches can then be weighted as they come.
    weighs_ahead: ClassVar[bool] = False
    #: Whether a group whose gradient is all zeros is left out before the weights are chosen.
    skips_zero_groups: ClassVar[bool] = False

    def loss_weights(self, round: Round) -> list[float]:
        """One weight for each of `round.names`. State is updated in `begin`, not here."""
        raise NotImplementedError

    def weigh(self, gram: Tensor, groups: Groups) -> Tensor:
        weights = dict(zip(groups.round.names, self.loss_weights(groups.round)))
        return groups.lookup(weights).expand(gram.shape[:2])

    def _adam_step(self, round: Round, key: str, gradient: float, lr: float) -> None:
        """Move `state[key]`, which starts at zero, as `torch.optim.Adam` would."""
        steps = self._latest(round, f"steps of {key}", 0) + 1
        mean = 0.9 * self._latest(round, f"mean of {key}", 0) + 0.1 * gradient
        square = 0.999 * self._latest(round, f"square of {key}", 0) + 0.001 * gradient * gradient
        change = mean / (1 - 0.9**steps) / (math.sqrt(square / (1 - 0.999**steps)) + 1e-8)
        round.remember(key, self._latest(round, key, 0) - lr * change)
        for name, value in (("steps", steps), ("mean", mean), ("square", square)):
            round.remember(f"{name} of {key}", value)


class LinearRule(LossRule):
    """A multiple of the plain sum, which is the same in every scope."""

    scopes = SCOPES
    weighs_ahead = True

    def factor(self, group_count: int) -> float:
        """What the sum of so many groups is multiplied by."""
        raise NotImplementedError

    def loss_weights(self, round: Round) -> list[float]:
        return [self.factor(len(round.names))] * len(round.names)


@dataclasses.dataclass
class RandomRule(Rule):
    """Mix-in for rules that draw. A draw depends only on the seed and the count of rounds."""

    seed: int = 0

    def __post_init__(self) -> None:
        self._expect(isinstance(self.seed, int), "seed", "to be an integer")

    def begin(self, round: Round) -> None:
        round.remember("rounds", self.state.get("rounds", 0) + 1)

    def generator(self, groups: Groups, device: torch.device) -> torch.Generator:
        """A generator for this round and batch of units. The global one is left alone."""
        return torch.Generator(device).manual_seed(self._key(groups.stream, groups.count))

    def _key(self, *stream: int) -> int:
        # Python's hash of a tuple of integers is well mixed and the same in every process.
        return hash((self.seed, int(self.state.get("rounds", 0)), *stream)) % 2**63

    def orders_of_others(self, groups: Groups) -> Tensor:
        """A (K - 1, K) table whose column i lists the groups other than i in random order."""
        cpu, count = torch.device("cpu"), groups.count
        draws = torch.rand(count, count, generator=self.generator(groups, cpu), device=cpu)
        return draws.fill_diagonal_(2).argsort(0)[:-1].to(groups.device)
