"""How each parameter is spread over the ranks, found without communicating."""

from __future__ import annotations

import dataclasses
import functools
import operator
from typing import Any, Sequence

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gradsurgery._distributed import ddp
from gradsurgery._torch_compat import is_dtensor, ranks_of

_DECLARATIONS = (None, "replicated", "sharded", "local")
_UNDECLARED = (
    "torch.distributed is running, but some parameters are neither in a DDP module nor DTensors. "
    "Say what they are: distributed='sharded' if each rank holds a part (as gsplat does), "
    "'replicated' if each holds a copy, or 'local' if the ranks train on their own."
)


@dataclasses.dataclass(frozen=True)
class Placement:
    #: How many different pieces the ranks hold: one if each has it all.
    pieces: int
    #: Whether it falls to us to average the ranks' gradients.
    averaged: bool


@dataclasses.dataclass
class Topology:
    group: Any
    placements: list[Placement]
    modules: list[DistributedDataParallel]


class Distribution:
    """What the user declared of the parameters that are neither in DDP nor DTensors."""

    def __init__(self, declared: str | nn.Module | None, group: Any) -> None:
        if isinstance(declared, nn.Module):
            found = [o for o in declared.modules() if isinstance(o, DistributedDataParallel)]
            if not found:
                raise ValueError(f"distributed: {type(declared).__name__} holds no DDP module.")
            ddp.MODULES.update(found)
            declared = None
        if declared not in _DECLARATIONS:
            raise ValueError(
                f"Expected distributed to be a module or in {_DECLARATIONS}, found {declared!r}."
            )
        self.declared, self.group = declared, group

    def topology(self, parameters: Sequence[Tensor], *, needs_whole: bool) -> Topology | None:
        """None if this rank is on its own. `needs_whole` is False for the linear rules."""
        if self.declared == "local":
            return None
        if not (dist.is_available() and dist.is_initialized()):
            if self.group is not None:
                raise RuntimeError(
                    "A process_group was given, but torch.distributed is not set up."
                )
            return None
        modules, in_ddp = _ddp_modules(parameters)
        if dist.get_world_size() == 1:
            # Even alone, DDP must be paused: it refuses a second pass over the same parameters.
            if not (modules or any(map(is_dtensor, parameters))):
                return None
        elif self.declared is None and _any_unplaced(parameters, in_ddp):
            if needs_whole:
                raise RuntimeError(_UNDECLARED)
            if not modules:
                return None
        ddp.check_not_static(modules)
        group = self._group_of(modules)
        size = dist.get_world_size(group)
        placements = [self._place(each, id(each) in in_ddp, size) for each in parameters]
        return Topology(group, placements, modules)

    def _place(self, parameter: Any, in_ddp: bool, size: int) -> Placement:
        if not is_dtensor(parameter):
            sharded = self.declared == "sharded" and not in_ddp
            return Placement(size if sharded else 1, in_ddp or self.declared == "replicated")
        mesh = parameter.device_mesh
        if size % mesh.size() or (mesh.size() != size and self.group is None):
            raise RuntimeError(
                f"A parameter's device mesh has {mesh.size()} of the {size} ranks. Pass the ranks "
                "that share these parameters as process_group=."
            )
        split = [
            mesh.size(i) for i, how in enumerate(parameter.placements) if not how.is_replicate()
        ]
        return Placement(functools.reduce(operator.mul, split, 1), averaged=False)

    def _group_of(self, modules: Sequence[DistributedDataParallel]) -> Any:
        groups = [module.process_group for module in modules]
        if self.group is not None:
            groups.append(self.group)
        if len({ranks_of(group) for group in groups}) > 1:
            raise RuntimeError(
                "The parameters belong to different process groups. Wrap them apart."
            )
        return groups[0] if groups else None


def _ddp_modules(parameters: Sequence[Tensor]) -> tuple[list[DistributedDataParallel], set[int]]:
    """The modules that hold any of the parameters, and the ids of all that they hold."""
    ours = {id(parameter): index for index, parameter in enumerate(parameters)}
    held = [(module, list(map(id, ddp.synced_parameters(module)))) for module in ddp.MODULES]
    held = [(module, keys) for module, keys in held if not ours.keys().isdisjoint(keys)]
    # Every rank must meet the modules in the same order.
    held.sort(key=lambda entry: min(ours[key] for key in entry[1] if key in ours))
    return [module for module, _ in held], {key for _, keys in held for key in keys}


def _any_unplaced(parameters: Sequence[Tensor], in_ddp: set[int]) -> bool:
    return any(p.requires_grad and id(p) not in in_ddp and not is_dtensor(p) for p in parameters)
