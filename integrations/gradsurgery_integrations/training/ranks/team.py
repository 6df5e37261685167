"""The processes of a run, and the messages and tensors that pass between them."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Parcel = dict[tuple[str, int | str], Tensor]
_PATIENCE = timedelta(days=7)  # structure from motion alone can take hours


class RankLostError(ConnectionError):
    """Another rank has ended or cannot be reached."""


class Team:
    """Messages go through gloo, which notices a dead rank at once. On GPUs, tensors take NCCL."""

    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._patient = dist.new_group(backend="gloo", timeout=_PATIENCE)
        self._device, self._for_tensors = torch.device("cpu"), None

    def own_device(self, name: str) -> str:
        """What a `--device` means on this rank."""
        if name.startswith("cuda:"):
            raise ValueError(
                f"--device {name} would put every rank on one GPU: leave it out, and choose the "
                "GPUs with CUDA_VISIBLE_DEVICES"
            )
        if name != "cuda" and not (name == "auto" and torch.cuda.is_available()):
            return name
        ranks, found = int(os.environ["LOCAL_WORLD_SIZE"]), torch.cuda.device_count()
        if ranks > found:
            raise ValueError(
                f"{ranks} ranks need a GPU each, and torch finds {found}: "
                "lower --nproc-per-node, or pass --device cpu"
            )
        index = int(os.environ["LOCAL_RANK"])
        torch.cuda.set_device(index)
        return f"cuda:{index}"

    def connect(self, device: torch.device) -> None:
        """Get ready to share tensors on `device`."""
        self._device = device
        with _noticing_loss():
            if device.type == "cuda":
                self._for_tensors = dist.new_group(backend="nccl")
            # NCCL connects at its first use, which should not count as training.
            dist.broadcast(torch.zeros(1, device=device), 0, self._for_tensors)

    def announce(self, message: Any = None) -> Any:
        """Rank 0's message, on every rank, however long it takes to come."""
        box = [message]
        with _noticing_loss():
            dist.broadcast_object_list(box, 0, self._patient)
        return box[0]

    def gather(self, message: Any, *, patiently: bool = False) -> list[Any]:
        """Every rank's message, on every rank."""
        messages = [None] * self.size
        with _noticing_loss():
            dist.all_gather_object(messages, message, self._patient if patiently else None)
        return messages

    def share(self, own: Mapping[int, Parcel]) -> dict[int, Parcel]:
        """Every rank's numbered parcels, on every rank. No two may have the same number."""
        contents = [
            (number, key, tuple(tensor.shape), tensor.dtype)
            for number, parcel in own.items()
            for key, tensor in parcel.items()
        ]
        parcels: dict[int, Parcel] = {}
        transfers = []
        # A rank that failed in rendering is missed here, before NCCL can wait for it.
        for sender, listed in enumerate(self.gather(contents)):
            for number, key, shape, dtype in listed:
                if sender == self.rank:
                    tensor = own[number][key].contiguous()
                else:
                    tensor = torch.empty(shape, dtype=dtype, device=self._device)
                parcels.setdefault(number, {})[key] = tensor
                transfers.append((tensor, sender))
        with _noticing_loss():
            pending = [
                dist.broadcast(tensor, sender, self._for_tensors, async_op=True)
                for tensor, sender in transfers
                if tensor.numel()
            ]
            for transfer in pending:
                transfer.wait()
        return parcels

    def disband(self) -> None:
        dist.destroy_process_group()


@cache
def joined_team() -> Team:
    """The team that torchrun's environment describes."""
    dist.init_process_group("gloo")
    return Team()


@contextmanager
def _noticing_loss() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = str(error).partition("\n")[0].rpartition("] ")[2].partition(". ")[0]
        raise RankLostError(
            f"another rank has stopped or cannot be reached ({cause}). "
            "What was saved before is intact: add --resume to continue"
        ) from error
