"""One rank of `test_two_processes`. It trains under each framework and saves the weights."""

import os
import sys
from pathlib import Path

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from lightning import Fabric

from tests.frameworks.accelerate_loop import accelerate_epoch
from tests.frameworks.lightning_loops import Module, fabric_epoch, make_trainer
from tests.frameworks.plain import make_loader


def main(folder):
    rank = int(os.environ["RANK"])
    store = (folder / "store").as_uri()
    torch.distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    sampler = torch.utils.data.DistributedSampler(make_loader().dataset, shuffle=False)
    half_batches = torch.utils.data.DataLoader(sampler.dataset, batch_size=8, sampler=sampler)
    nets = {}

    module = Module("pcgrad", accumulate=2)
    make_trainer(devices=2, strategy="ddp").fit(module, half_batches)
    nets["trainer"] = module.net

    fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    nets["fabric"] = fabric_epoch(fabric, "pcgrad", accumulate=2, loader=half_batches)

    halves = DataLoaderConfiguration(split_batches=True)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, dataloader_config=halves)
    assert accelerator.num_processes == 2
    nets["accelerate"] = accelerate_epoch(accelerator, "pcgrad")

    torch.save({name: net.state_dict() for name, net in nets.items()}, folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
