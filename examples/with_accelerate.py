"""Hugging Face accelerate, reconciling once per accumulated step."""

import torch
import tyro
from accelerate import Accelerator
from toy_tasks import MultiTaskNet, batches

from gradsurgery import ReconciledOptimizer


def main(steps: int = 200, accumulate: int = 2, cpu: bool = False) -> MultiTaskNet:
    accelerator = Accelerator(gradient_accumulation_steps=accumulate, cpu=cpu)
    torch.manual_seed(0)
    net = MultiTaskNet()
    surgery = ReconciledOptimizer(
        torch.optim.Adam(net.parameters(), lr=1e-2), rule="pcgrad", scaler=accelerator.scaler
    )
    # accelerate's own wrapper has no grouped(), so keep both.
    model, opt, loader = accelerator.prepare(net, surgery, batches(steps * accumulate))

    for (points,) in loader:
        with accelerator.accumulate(model):
            losses = model(points)
            for _, loss in surgery.grouped(losses, defer=not accelerator.sync_gradients):
                accelerator.backward(loss, retain_graph=True)  # the losses share a forward pass
            opt.step()
            opt.zero_grad()
    accelerator.print({task: round(loss.item(), 3) for task, loss in losses.items()})
    return net


if __name__ == "__main__":
    tyro.cli(main)
