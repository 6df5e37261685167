"""One round's communication. Ranks first agree on what they will exchange, so none hangs."""

from __future__ import annotations

import contextlib
import zlib
from typing import Any, Callable, Collection, Hashable, Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from gradsurgery._distributed import ddp
from gradsurgery._distributed.placement import Placement, Topology
from gradsurgery._torch_compat import arm_reducer, is_dtensor

# What a rank holds for one parameter and group. The largest code wins, and sparse ones are
# their number of sparse dimensions.
_ABSENT, _DENSE = 0, 1000


class Ranks:
    """Averages replicated gradients, and adds up the Gram matrices of sharded ones."""

    def __init__(self, topology: Topology, parameters: Sequence[Tensor]) -> None:
        self._group, self._placements = topology.group, topology.placements
        self._modules, self._parameters = topology.modules, parameters
        self.size = dist.get_world_size(self._group)
        self._device = torch.device("cpu")
        if "gloo" not in dist.get_backend(self._group):
            self._device = parameters[0].device
        self._any_sharded = any(placement.pieces > 1 for placement in self._placements)
        self._paused: contextlib.ExitStack | None = None
        self._synced = [ddp.synced_parameters(module) for module in self._modules]
        synced = {id(each): each for own in self._synced for each in own}
        self._twice_wrapped = len(synced) < sum(map(len, self._synced))
        #: The indices of the parameters that a DDP module holds.
        self.in_ddp = {
            i for i, each in enumerate(parameters) if synced.pop(id(each), None) is not None
        }
        #: The modules' other parameters, which are paused with ours.
        self._others = list(synced.values())

    def for_samples(self, tensors: Sequence[Tensor]) -> Ranks:
        """The same ranks, for tensors of which each holds its own samples."""
        if any(map(is_dtensor, tensors)):
            raise ValueError("Expected features to be plain tensors, found a DTensor.")
        placements = [Placement(self.size, averaged=False)] * len(tensors)
        return Ranks(Topology(self._group, placements, []), tensors)

    def check_rows(self, indices: Sequence[int]) -> None:
        tensors = [self._parameters[index] for index in indices]
        spread = [getattr(tensor, "placements", ()) for tensor in tensors]
        by_row = all(how.is_replicate() or how.is_shard(0) for each in spread for how in each)
        if not by_row or len({(each, self._placements[i]) for each, i in zip(spread, indices)}) > 1:
            raise RuntimeError(
                "Row scope needs each row whole on one rank, but the tensors with rows are not all "
                "sharded alike along their first dimension. Use scope='tensor' or 'global'."
            )

    def pause_ddp(self) -> None:
        if self._paused is None:
            self._paused = contextlib.ExitStack()
            ddp.pause(self._modules, self._paused)

    def resume_ddp(self) -> None:
        if self._paused is not None:
            self._paused.close()
        self._paused = None

    def leave_to_ddp(
        self, losses: Sequence[Tensor], reached: Callable[[], Collection[int]], able: bool
    ) -> bool:
        """Have DDP average the next backward pass as it runs, if it can on every rank.

        It would wait for ever for a parameter whose id is not among those `reached`.
        """
        if not self._modules:
            return False
        able = able and not self._twice_wrapped
        for module, synced in zip(self._modules, self._synced):
            if able:
                found = reached()
                hits = [id(each) in found for each in synced if each.requires_grad]
                able = any(hits) if module.find_unused_parameters else all(hits)
        if self.on_any_rank([not able])[0]:
            return False
        for module in self._modules:
            arm_reducer(module, losses)
        return True

    def agree(
        self, names: dict[Hashable, bool], losses: dict[Hashable, Tensor | float], setup: object
    ) -> None:
        """Mark the names that take part on any rank, and average the losses, both in place."""
        shapes = [
            (placement, each.dtype, each.shape[placement.pieces > 1 :])
            for each, placement in zip(self._parameters, self._placements)
        ]
        with_loss = [name for name, present in names.items() if name in losses or not present]
        topics = {
            f"their groups (here {list(names)})": list(names),
            "which losses they recorded": with_loss,
            "their rule, its options, the scope or which tensors are excluded or have rows": setup,
            "their parameters' number or shapes": (shapes, [each.shape for each in self._others]),
        }
        codes = [zlib.crc32(repr(value).encode()) for value in topics.values()]
        message = torch.tensor([*codes, *(-code for code in codes)], device="cpu")
        extremes = self._reduced(message, dist.ReduceOp.MAX).tolist()
        for topic, highest, negated in zip(topics, extremes, extremes[len(topics) :]):
            if highest != -negated:
                raise RuntimeError(
                    f"The ranks disagree on {topic}, so the round cannot be reconciled."
                )
        if not with_loss:
            return
        local = [(names[name], float(losses.get(name, 0))) for name in with_loss]
        message = torch.tensor(local, dtype=torch.float64, device="cpu")
        for name, (count, total) in zip(
            with_loss, self._reduced(message, dist.ReduceOp.SUM).tolist()
        ):
            if 0 < count < self.size and any(map(is_dtensor, self._parameters)):
                raise RuntimeError(
                    f"The loss {name!r} is a constant on some ranks only, and FSDP needs the same "
                    "graph on all. Give it a graph there, such as `0 * output.sum()`."
                )
            names[name], losses[name] = count > 0, total / self.size

    def check_synced(self, groups: Iterable[Sequence[Tensor | None]]) -> None:
        if any(map(is_dtensor, self._parameters)):
            empty = any(all(gradient is None for gradient in group) for group in groups)
            if self.on_any_rank([empty])[0]:
                raise RuntimeError(
                    "A turn left no gradient on any sharded parameter. With FSDP's gradient sync "
                    "off, the groups mix: leave it on, and accumulate with defer=True."
                )

    def average(
        self, tables: Sequence[list[Tensor | None]], *, with_ddp: bool = True, others: bool = True
    ) -> None:
        """Replace this rank's gradients by the ranks' average, in place.

        Without `with_ddp`, what DDP holds has been averaged by it. Without `others`, only its
        parameters outside the optimizer have.
        """
        for table in tables:
            table[:] = map(_placed_like, self._parameters, table)
        averaged = [
            placement.averaged and (with_ddp or index not in self.in_ddp)
            for index, placement in enumerate(self._placements)
        ]
        if with_ddp or any(averaged):
            self._average_tables(tables, self._parameters, averaged)
        if with_ddp and others and self._others:
            table = [None if each.grad is None else each.grad.clone() for each in self._others]
            self._average_tables([table], self._others, [True] * len(table))
            for parameter, gradient in zip(self._others, table):
                parameter.grad = gradient

    def _average_tables(
        self,
        tables: Sequence[list[Tensor | None]],
        parameters: Sequence[Tensor],
        is_averaged: Sequence[bool],
    ) -> None:
        """A gradient that only some ranks have counts as zero on the others."""
        held = torch.tensor([[_kind(gradient) for gradient in table] for table in tables])
        pending = []
        for table, kinds in zip(tables, self._reduced(held, dist.ReduceOp.MAX).tolist()):
            for index, (parameter, kind) in enumerate(zip(parameters, kinds)):
                gradient = table[index]
                averaged = is_averaged[index]
                if kind == _ABSENT or (gradient is not None and not averaged):
                    continue
                if gradient is None or gradient.is_sparse:
                    dense = torch.zeros_like(parameter)
                    gradient = table[index] = dense if gradient is None else dense.add_(gradient)
                work = None
                if averaged:
                    # Dividing first keeps half precision from overflowing.
                    work = dist.all_reduce(
                        gradient.div_(self.size), group=self._group, async_op=True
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
        shares = grams.new_tensor([self._placements[index].pieces / self.size for index in indices])
        return self._reduced(grams * shares[:, None, None], dist.ReduceOp.SUM)

    def on_any_rank(self, facts: Sequence[bool]) -> list[bool]:
        message = torch.tensor(facts, dtype=torch.long, device="cpu")
        return list(map(bool, self._reduced(message, dist.ReduceOp.MAX).tolist()))


def _kind(gradient: Tensor | None) -> int:
    if gradient is None:
        return _ABSENT
    return gradient.sparse_dim() if gradient.is_sparse else _DENSE


def _placed_like(parameter: Any, gradient: Any) -> Any:
    """Tensor parallelism can leave a gradient as partial sums."""
    if is_dtensor(gradient) and gradient.placements != parameter.placements:
        return gradient.redistribute(placements=parameter.placements)
    return gradient
