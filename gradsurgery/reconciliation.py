"""From each group's gradients to one gradient per parameter, for the wrapper and `reconcile`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from gradsurgery.buckets import Buckets
from gradsurgery.diagnostics import RoundDiagnostics
from gradsurgery.distributed import Ranks
from gradsurgery.layout import Gradients, add_into
from gradsurgery.participation import check_group_count
from gradsurgery.rules import LinearRule, Round, Rule, Scope
from gradsurgery.units import reconcile_rows, weigh_whole, write_whole


@dataclasses.dataclass
class Reconciliation:
    """One pass of a rule that is not linear. Parameters go by their index in each group."""

    rule: Rule
    scope: Scope
    round: Round
    #: Whether the result may be written over the groups' gradients.
    in_place: bool
    per_row: Sequence[int] = ()
    excluded: Collection[int] = ()
    #: Needed only for diagnostics and by rules that remember units.
    labels: Sequence[str] = ()
    ranks: Ranks | None = None
    diagnostics: RoundDiagnostics | None = None

    def run(self, columns: Sequence[Gradients]) -> list[Tensor | None]:
        """A refusal comes before anything is written."""
        check_group_count(len(self.round.names))
        self.rule.begin(self.round)
        whole, rows = self._sort(columns)
        gram = self._measure(whole, rows)
        evidence: list[Tensor | None] = [gram]
        weights = None
        if gram is not None:
            gram, names = self._whole_units(gram, whole)
            weights = weigh_whole(self.rule, gram, self.round, names)

        def watch_rows(row_gram: Tensor, row_weights: Tensor | None) -> None:
            if self.round.staged:
                evidence.append(row_gram.sum())
            if self.diagnostics is not None:
                self.diagnostics.see_rows(row_gram, row_weights)

        reconcile_rows(self.rule, rows, self.round, watch_rows)
        if gram is not None:
            write_whole(self.rule, whole, gram, weights, self.round)
        if self.diagnostics is not None and weights is not None:
            self.diagnostics.see_weights(weights)

        reconciled = whole.results() | rows.results()
        results: list[Tensor | None] = []
        for index, column in enumerate(columns):
            if (result := reconciled.get(index)) is None:
                evidence.append(result := self._sum(column))
            elif self.ranks is not None:
                result = self.ranks.whole(index, result)
            results.append(result)
        self._commit_state(evidence)
        return results

    def only_measure(self, columns: Sequence[Gradients], rule: LinearRule) -> None:
        """Diagnostics for a linear rule, which needs no Gram matrix itself."""
        self._measure(*self._sort(columns))
        if self.diagnostics is not None:
            count = len(self.round.names)
            self.diagnostics.see_weights(
                torch.full((1, count), rule.factor(count), dtype=torch.float64)
            )

    def _sort(self, columns: Sequence[Gradients]) -> tuple[Buckets, Buckets]:
        """The columns that at least two groups reach: whole tensors, and those taken by row."""
        shared = {
            index: column if self.ranks is None else self.ranks.local_parts(column)
            for index, column in enumerate(columns)
            if _is_shared(column) and index not in self.excluded
        }
        by_row = [index for index in self.per_row if index in shared]
        whole = sorted(shared.keys() - by_row) if by_row else list(shared)
        is_sharded = None if self.ranks is None else self.ranks.is_sharded
        return (
            Buckets(shared, whole, by_row=False, in_place=self.in_place, is_sharded=is_sharded),
            Buckets(shared, by_row, by_row=True, in_place=self.in_place, is_sharded=is_sharded),
        )

    def _measure(self, whole: Buckets, rows: Buckets) -> Tensor | None:
        gram = self._gram(whole)
        if self.diagnostics is not None:
            labels = [self.labels[index] for index in (*whole.indices, *rows.indices)]
            self.diagnostics.see_tensors(labels, gram, self._gram(rows))
        return gram

    def _gram(self, tensors: Buckets) -> Tensor | None:
        if not tensors.indices:
            return None
        gram = tensors.gram(len(self.round.names))
        return gram if self.ranks is None else self.ranks.total_grams(gram, tensors.indices)

    def _whole_units(self, gram: Tensor, whole: Buckets) -> tuple[Tensor, list[str]]:
        if self.scope == "global":
            return gram.sum(0, keepdim=True), ["all"]
        return gram, [self.labels[index] if self.labels else "" for index in whole.indices]

    def _sum(self, column: Gradients) -> Tensor | None:
        own = [each if self.in_place else each.clone() for each in column if each is not None]
        return functools.reduce(add_into, own, None)

    def _commit_state(self, evidence: Gradients) -> None:
        """Let the rule remember this round, unless some gradient in it was not finite."""
        if not self.round.staged:
            return
        local = evidence if self.ranks is None else self.ranks.local_parts(evidence)
        values = [each._values() if each.is_sparse else each for each in local if each is not None]
        finite = all((each - each).sum().item() == 0 for each in values)
        if finite if self.ranks is None else self.ranks.on_all_ranks(finite):
            self.rule.state.update(self.round.staged)


def _is_shared(column: Gradients) -> bool:
    reached = False
    for gradient in column:
        if gradient is not None:
            if reached:
                return True
            reached = True
    return False
