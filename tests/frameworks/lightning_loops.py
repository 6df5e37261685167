"""The problem of `plain` under Lightning's Trainer and under Fabric."""

import lightning

from tests.frameworks.plain import make_loader, make_net, make_optimizer


class Module(lightning.LightningModule):
    def __init__(self, rule, accumulate=1):
        super().__init__()
        self.net, self.rule, self.accumulate = make_net(), rule, accumulate
        self.automatic_optimization = False

    def configure_optimizers(self):
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        optimizer, schedule = make_optimizer(self.net, self.rule, scaler=scaler)
        return [optimizer], [schedule]

    def training_step(self, batch, index):
        optimizer, defer = self.optimizers(), (index + 1) % self.accumulate != 0
        for _, loss in optimizer.grouped(self.net(*batch), defer=defer):
            self.manual_backward(loss / self.accumulate, retain_graph=True)
        if not defer:
            optimizer.step()
            optimizer.zero_grad()
            self.lr_schedulers().step()


def make_trainer(epochs=1, devices=1, **options):
    return lightning.Trainer(
        accelerator="cpu",
        devices=devices,
        max_epochs=epochs,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


def fabric_epoch(fabric, rule, *, accumulate=1, clip=None, loader=None, load=None, save=None):
    net = make_net()
    scaler = getattr(fabric.strategy.precision, "scaler", None)
    optimizer, schedule = make_optimizer(net, rule, scaler=scaler)
    model, optimizer = fabric.setup(net, optimizer)
    state = {"model": model, "optimizer": optimizer, "schedule": schedule}
    if load:
        fabric.load(load, state, weights_only=True)
    for number, (points,) in enumerate(fabric.setup_dataloaders(loader or make_loader()), start=1):
        defer = number % accumulate != 0
        for _, loss in optimizer.grouped(model(points), defer=defer):
            fabric.backward(loss / accumulate, retain_graph=True)
        if not defer:
            if clip:
                fabric.clip_gradients(model, optimizer, max_norm=clip)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    if save:
        fabric.save(save, state)
    return net
