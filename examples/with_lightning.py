"""Lightning's Trainer, with manual optimization."""

import lightning
import torch
import tyro
from toy_tasks import MultiTaskNet, batches

from gradsurgery import ReconciledOptimizer


class MultiTask(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = MultiTaskNet()
        self.automatic_optimization = False

    def configure_optimizers(self) -> ReconciledOptimizer:
        return ReconciledOptimizer(torch.optim.Adam(self.parameters(), lr=1e-2), rule="pcgrad")

    def training_step(self, batch: list[torch.Tensor]) -> None:
        opt = self.optimizers()
        losses = self.net(*batch)
        for _, loss in opt.grouped(losses):
            self.manual_backward(loss, retain_graph=True)  # the losses share a forward pass
        opt.step()
        opt.zero_grad()
        self.log_dict(losses, prog_bar=True, logger=False)


def main(steps: int = 200, accelerator: str = "auto") -> MultiTaskNet:
    torch.manual_seed(0)
    module = MultiTask()
    trainer = lightning.Trainer(
        accelerator=accelerator, devices=1, max_epochs=1, logger=False, enable_checkpointing=False
    )
    trainer.fit(module, batches(steps))
    return module.net


if __name__ == "__main__":
    tyro.cli(main)
