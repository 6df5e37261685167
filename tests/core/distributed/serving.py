"""A rank that runs one scenario after another. A scenario fails by raising."""

import datetime
import functools
import os
import sys
import traceback

import torch
import torch.distributed as dist


class Scenarios(dict):
    def __call__(self, **variants):
        def register(function):
            for name, options in (variants or {"": {}}).items():
                self[f"{function.__name__} {name}".strip()] = functools.partial(function, **options)
            return function

        return register


def assert_same_on_all_ranks(tensors):
    flat = torch.cat([tensor.detach().flatten() for tensor in tensors])
    gathered = [torch.empty_like(flat) for _ in range(dist.get_world_size())]
    dist.all_gather(gathered, flat)
    assert all(torch.equal(flat, each) for each in gathered)


def serve(rank, size, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=size, rank=rank)
    while True:
        run = pipe.recv()
        try:
            run(rank)
        except BaseException:
            pipe.send(traceback.format_exc())
        else:
            pipe.send(None)
