"""The weights that `refresh_every` reuses between the rounds that solve for them."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, Hashable, Iterable, Sequence

from torch import Tensor

from gradsurgery._engine.batches import Gradients
from gradsurgery._engine.reconciliation import Reconciliation
from gradsurgery.rules import GramRule, Groups, LossRule, Rule
from gradsurgery.rules.weighted import Weighted


@dataclasses.dataclass
class Reused(GramRule):
    """Stands in for a rule between its refreshes. Unlike `weighted`, it leaves heads alone."""

    promises = ("scale_equivariant", "sync_free_pair")

    weights: dict[Hashable, float]

    def weigh(self, gram: Tensor, groups: Groups) -> Tensor:
        return groups.lookup(self.weights).expand(gram.shape[:2])


@dataclasses.dataclass
class Refresh:
    """Groups go by the `repr` of their names, which a checkpoint can hold whatever they are."""

    every: int
    rounds: int = 0
    weights: dict[str, float] = dataclasses.field(default_factory=dict)
    #: The group of each parameter that only one had a gradient for, by the parameter's index.
    heads: dict[int, str] = dataclasses.field(default_factory=dict)
    #: The same where other groups gave it zeros, which the graph does not show.
    hidden_heads: dict[int, str] = dataclasses.field(default_factory=dict)
    site: str = ""

    def rule_for(self, rule: Rule, names: Iterable[Hashable], site: str) -> Rule:
        """The rule itself if the round is to be an ordinary one, else one with the kept weights."""
        if self.rounds % self.every == 0 or site != self.site:
            return rule
        try:
            weights = {name: self.weights[repr(name)] for name in names}
        except KeyError:
            return rule
        return Weighted(weights) if isinstance(rule, LossRule) else Reused(weights)

    def keep(self, names: Sequence[Hashable], weights: Sequence[float], site: str) -> None:
        finite = all(map(math.isfinite, weights))
        self.weights = dict(zip(map(repr, names), weights)) if finite else {}
        self.heads, self.hidden_heads, self.site = {}, {}, site

    def learn(self, work: Reconciliation, columns: Sequence[Gradients], site: str) -> None:
        """Keep an ordinary round's weights and heads. A group that sat out gets no weight."""
        names = list(map(repr, work.round.names))
        self.keep(work.round.names, work.loss_weights, site)
        if work.loss_weights:
            return
        present = [[k for k, each in enumerate(column) if each is not None] for column in columns]
        self.heads = {index: names[who[0]] for index, who in enumerate(present) if len(who) == 1}
        meeting = {k for index in work.indices for k in present[index]}
        self.weights = {
            name: 1.0 for name in self.heads.values() if names.index(name) not in meeting
        }
        if work.gram is None or work.weights is None:
            return
        squares = work.gram.diagonal(0, 1, 2).tolist()
        weights = work.weights.expand(len(squares), -1).tolist()
        for index, own, row in zip(work.indices, squares, weights):
            reached = [k for k, square in enumerate(own) if square]
            if not math.isfinite(sum(own) + sum(row)):
                self.weights = {}
                return
            if len(reached) == 1:
                self.hidden_heads[index] = names[reached[0]]
            else:
                self.weights.update((names[k], row[k]) for k in reached)

    def state_dict(self) -> dict[str, Any]:
        return {key: value for key, value in dataclasses.asdict(self).items() if key != "every"}
