"""One round's communication. Ranks first agree on what they will exchange, so none hangs."""

from __future__ import annotations

import zlib
from collections.abc import Hashable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradsurgery.distributed.ddp import pause, synced_parameters
from gradsurgery.distributed.placement import Topology, is_dtensor
from gradsurgery.layout import in_layout_of

# What a rank holds for one parameter and group. The largest code wins, and sparse ones are
# their number of sparse dimensions.
_ABSENT, _DENSE = 0, 1000


class Ranks:
    """Averages replicated gradients, and adds up the Gram matrices of sharded ones.

    DDP is paused from construction until `resume_ddp`.
    """

    def __init__(
        self, topology: Topology, parameters: Sequence[Tensor], per_row: Sequence[int]
    ) -> None:
        self._group, self._placements = topology.group, topology.placements
        self._modules, self._parameters = topology.modules, parameters
        self._size = dist.get_world_size(self._group)
        self._device = torch.device("cpu")
        if "gloo" not in dist.get_backend(self._group):
            self._device = parameters[0].device
        self._any_sharded = any(placement.pieces > 1 for placement in self._placements)
        self._check_rows([parameters[index] for index in per_row], per_row)
        self._paused = pause(self._modules)

    def _check_rows(self, tensors: Sequence[Any], indices: Sequence[int]) -> None:
        spread = [getattr(tensor, "placements", ()) for tensor in tensors]
        by_row = all(how.is_replicate() or how.is_shard(0) for each in spread for how in each)
        if (
            not by_row
            or len({(each, self._placements[i]) for each, i in zip(spread, indices, strict=True)})
            > 1
        ):
            raise RuntimeError(
                "Row scope needs each row whole on one rank, but the tensors with rows are not all "
                "sharded alike along their first dimension. Use scope='tensor' or 'global'."
            )

    def resume_ddp(self) -> None:
        self._paused.close()

    def average(
        self,
        gradients: dict[Hashable, list[Tensor | None]],
        losses: dict[Hashable, Tensor | float],
        earlier: list[Tensor | None],
        setup: object,
    ) -> None:
        """Replace this rank's gradients and losses by what all ranks will reconcile."""
        ours = set(map(id, self._parameters))
        others = [
            each
            for module in self._modules
            for each in synced_parameters(module)
            if id(each) not in ours
        ]
        self._agree(gradients, list(losses), setup, others)
        for held in (*gradients.values(), earlier):
            for index, gradient in enumerate(held):
                held[index] = _placed_like(self._parameters[index], gradient)
        self._average_tables([*gradients.values(), earlier], self._parameters, self._placements)
        if others:
            # DDP was paused for the module's other parameters too.
            table = [[parameter.grad for parameter in others]]
            self._average_tables(table, others, None)
            for parameter, gradient in zip(others, table[0], strict=True):
                parameter.grad = gradient
        if losses:
            local = [float(loss) for loss in losses.values()]
            totals = self._reduced(torch.tensor(local, dtype=torch.float64), dist.ReduceOp.SUM)
            losses.update(zip(list(losses), (totals / self._size).tolist(), strict=True))

    def _agree(
        self,
        gradients: dict[Hashable, list[Tensor | None]],
        with_loss: list[Hashable],
        setup: object,
        others: Sequence[Tensor],
    ) -> None:
        shapes = [
            (placement, each.dtype, each.shape[placement.pieces > 1 :])
            for each, placement in zip(self._parameters, self._placements, strict=True)
        ]
        topics = {
            f"their groups (here {list(gradients)})": list(gradients),
            "which losses they recorded": with_loss,
            "their rule, its options, the scope or which tensors are excluded or have rows": setup,
            "their parameters' number or shapes": (shapes, [each.shape for each in others]),
        }
        codes = [zlib.crc32(repr(value).encode()) for value in topics.values()]
        unsynced = any(map(is_dtensor, self._parameters)) and any(
            all(gradient is None for gradient in held) for held in gradients.values()
        )
        message = torch.tensor([*codes, *(-code for code in codes), unsynced])
        *extremes, unsynced = self._reduced(message, dist.ReduceOp.MAX).tolist()
        for topic, highest, negated in zip(topics, extremes, extremes[len(topics) :], strict=False):
            if highest != -negated:
                raise RuntimeError(
                    f"The ranks disagree on {topic}, so the round cannot be reconciled."
                )
        if unsynced:
            raise RuntimeError(
                "A turn left no gradient on any sharded parameter. With FSDP's gradient sync off, "
                "the groups mix: leave it on, and accumulate with defer=True."
            )

    def _average_tables(
        self,
        tables: Sequence[list[Tensor | None]],
        parameters: Sequence[Tensor],
        placements: Sequence[Any] | None,
    ) -> None:
        """A gradient that only some ranks have counts as zero on the others."""
        held = torch.tensor([[_kind(gradient) for gradient in table] for table in tables])
        pending = []
        for table, kinds in zip(
            tables, self._reduced(held, dist.ReduceOp.MAX).tolist(), strict=True
        ):
            for index, (parameter, kind) in enumerate(zip(parameters, kinds, strict=True)):
                gradient = table[index]
                averaged = placements is None or placements[index].averaged
                if kind == _ABSENT or (gradient is not None and not averaged):
                    continue
                if gradient is None or gradient.is_sparse:
                    gradient = (
                        torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
                    )
                    gradient = table[index] = (
                        gradient if is_dtensor(gradient) else in_layout_of(parameter, gradient)
                    )
                work = None
                if averaged:
                    # Dividing first keeps half precision from overflowing.
                    work = dist.all_reduce(
                        gradient.div_(self._size), group=self._group, async_op=True
                    )
                pending.append((work, table, index, gradient, kind))
        for work, table, index, gradient, kind in pending:
            if work is not None:
                work.wait()
            if kind != _DENSE:
                table[index] = gradient.to_sparse(kind)

    def _reduced(self, values: Tensor, op: Any) -> Tensor:
        result = values.to(self._device, copy=True)
        dist.all_reduce(result, op, group=self._group)
        return result.to(values.device)

    def local_parts(self, column: Sequence[Any]) -> list[Tensor | None]:
        return [each.to_local().contiguous() if is_dtensor(each) else each for each in column]

    def whole(self, index: int, local: Tensor) -> Tensor:
        """The inverse of `local_parts`."""
        parameter: Any = self._parameters[index]
        if not is_dtensor(parameter):
            return local
        from torch.distributed.tensor import DTensor

        mesh, placements = parameter.device_mesh, parameter.placements
        return DTensor.from_local(
            local, mesh, placements, shape=parameter.shape, stride=parameter.stride()
        )

    def is_sharded(self, index: int) -> bool:
        return self._placements[index].pieces > 1

    def total_grams(self, grams: Tensor, indices: Sequence[int]) -> Tensor:
        """The Gram matrices of the whole parameters, given those of this rank's pieces."""
        if not self._any_sharded:
            return grams
        # Each piece counts once, however many ranks hold a copy of it.
        shares = grams.new_tensor(
            [self._placements[index].pieces / self._size for index in indices]
        )
        return self._reduced(grams * shares[:, None, None], dist.ReduceOp.SUM)

    def on_all_ranks(self, holds: bool) -> bool:
        return bool(self._reduced(torch.tensor([int(holds)]), dist.ReduceOp.MIN))


def _kind(gradient: Tensor | None) -> int:
    if gradient is None:
        return _ABSENT
    return gradient.sparse_dim() if gradient.is_sparse else _DENSE


def _placed_like(parameter: Any, gradient: Any) -> Any:
    """Tensor parallelism can leave a gradient as partial sums."""
    if is_dtensor(gradient) and gradient.placements != parameter.placements:
        return gradient.redistribute(placements=parameter.placements)
    return gradient
