"""Lightning Fabric."""

import torch
import tyro
from lightning import Fabric
from toy_tasks import MultiTaskNet, batches

from gradsurgery import ReconciledOptimizer


def main(steps: int = 200, accelerator: str = "auto") -> MultiTaskNet:
    fabric = Fabric(accelerator=accelerator, devices=1)
    torch.manual_seed(0)
    net = MultiTaskNet()
    opt = ReconciledOptimizer(torch.optim.Adam(net.parameters(), lr=1e-2), rule="pcgrad")
    model, opt = fabric.setup(net, opt)

    for (points,) in fabric.setup_dataloaders(batches(steps)):
        losses = model(points)
        for _, loss in opt.grouped(losses):
            fabric.backward(loss, retain_graph=True)  # the losses share a forward pass
        opt.step()
        opt.zero_grad()
    fabric.print({task: round(loss.item(), 3) for task, loss in losses.items()})
    return net


if __name__ == "__main__":
    tyro.cli(main)
