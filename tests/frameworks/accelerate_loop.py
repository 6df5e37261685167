"""The problem of `plain` under accelerate."""

from tests.frameworks.plain import make_loader, make_net, make_optimizer


def accelerate_epoch(accelerator, rule, *, clip=None, load=None, save=None):
    net = make_net()
    surgery, schedule = make_optimizer(net, rule, scaler=accelerator.scaler)
    model, optimizer, schedule, loader = accelerator.prepare(net, surgery, schedule, make_loader())
    if load:
        accelerator.load_state(load)
    for (points,) in loader:
        with accelerator.accumulate(model):
            for _, loss in surgery.grouped(model(points), defer=not accelerator.sync_gradients):
                accelerator.backward(loss, retain_graph=True)
            if clip and accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    if save:
        accelerator.save_state(save)
    return net
