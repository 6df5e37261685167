"""Small stock trainers shaped like gsplat's and nerfstudio's, for the how-to's diffs."""

# ruff: noqa: F841

from types import SimpleNamespace

import gsplat
import torch

from gradsurgery_integrations.raster import rasterization
from tests.integrations.repos.small_trainers import MaskedAdam
from tests.integrations.repos.toy_scene import FOCAL, HEIGHT, WIDTH

INTRINSICS = torch.tensor([[[FOCAL, 0, WIDTH / 2], [0, FOCAL, HEIGHT / 2], [0, 0, 1]]])


class Photos(list):
    def __init__(self, toy):
        self.camtoworlds = torch.stack([c.world_view_transform.T.inverse() for c in toy.cameras])
        super().__init__(
            {"camtoworld": pose, "image": camera.photo.clone(), "image_id": camera.uid}
            for pose, camera in zip(self.camtoworlds, toy.cameras)
        )


class SelectiveAdam(MaskedAdam):
    def step(self, visible):
        super().step(visible, len(visible))


def create_splats(toy):
    count = len(toy.points)
    values = {"means": toy.points.clone(), "scales": torch.full((count, 3), -1.2)}
    values.update(quats=torch.ones(count, 4), opacities=torch.zeros(count), sh0=toy.colors.clone())
    return torch.nn.ParameterDict(values)


def rasterize(splats, camtoworlds):
    shapes = splats["means"], splats["quats"], splats["scales"].exp()
    looks = splats["opacities"].sigmoid(), splats["sh0"]
    return rasterization(*shapes, *looks, camtoworlds.inverse(), INTRINSICS, WIDTH, HEIGHT)


def short_strategy():
    return gsplat.DefaultStrategy(refine_start_iter=5, refine_every=20, prune_scale3d=100)


class Runner:
    def __init__(self, toy, cfg):
        self.cfg, self.trainset, self.splats = cfg, Photos(toy), create_splats(toy)
        adam = {"sparse": torch.optim.SparseAdam, "visible": SelectiveAdam}.get(cfg.adam)
        self.optimizers = {
            name: (adam or torch.optim.Adam)([value], 0.01) for name, value in self.splats.items()
        }
        print("Model initialized. Gaussians:", len(toy.points))

    def train(self):
        cfg, state, masks = self.cfg, self.cfg.strategy.initialize_state(), None
        scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizers["means"], 0.9)
        trainloader = torch.utils.data.DataLoader(self.trainset * 9, shuffle=True)
        trainloader_iter = iter(trainloader)
        for step in range(cfg.max_steps):
            data = next(trainloader_iter)
            camtoworlds = camtoworlds_gt = data["camtoworld"]
            pixels, image_ids = data["image"], data["image_id"]
            renders, _, info = rasterize(self.splats, camtoworlds)
            if masks is None:
                colors, depths = renders, None
            cfg.strategy.step_pre_backward(self.splats, self.optimizers, state, step, info)
            loss = (colors - pixels).abs().mean()
            loss.backward()
            if step == cfg.max_steps - 1:
                data = {"step": step, "splats": self.splats.state_dict()}
            if cfg.adam == "sparse":
                gaussian_ids = info["gaussian_ids"]
                for value in self.splats.values():
                    rows = gaussian_ids[None], value.grad[gaussian_ids], value.shape
                    value.grad = torch.sparse_coo_tensor(*rows, check_invariants=True)
            for optimizer in self.optimizers.values():
                if cfg.adam == "visible":
                    visibility_mask = None
                    optimizer.step(visibility_mask)
                else:
                    optimizer.step()
                optimizer.zero_grad()
            scheduler.step()
            cfg.strategy.step_post_backward(self.splats, self.optimizers, state, step, info, True)
        return data

    @torch.no_grad()
    def eval(self):
        errors = []
        for data in torch.utils.data.DataLoader(self.trainset):
            camtoworlds = data["camtoworld"]
            colors = rasterize(self.splats, camtoworlds)[0]
            colors = torch.clamp(colors, 0.0, 1.0)
            errors.append((colors - data["image"]).abs().mean().item())
        return sum(errors) / len(errors)


def evaluate(runner, ckpts):
    if ckpts:
        runner.splats = ckpts[0]["splats"]
        step = ckpts[0]["step"]
    return step, runner.eval()


class Trainer:
    def __init__(self, toy, steps, scaler):
        self.config, self.grad_scaler = SimpleNamespace(max_num_iterations=steps), scaler
        model = SimpleNamespace(gauss_params=create_splats(toy), strategy=short_strategy())
        photos = SimpleNamespace(train_dataset=Photos(toy), train_unseen_cameras=[0, 9] * steps)
        self.pipeline, self.seen = SimpleNamespace(model=model, datamanager=photos), []
        self.optimizers = self.setup_optimizers()

    def setup_optimizers(self):
        tensors = self.pipeline.model.gauss_params.items()
        return SimpleNamespace(optimizers={k: torch.optim.Adam([v], 0.01) for k, v in tensors})

    def train_iteration(self, step):
        model, photos = self.pipeline.model, self.pipeline.datamanager
        with torch.autocast("cpu", enabled=False):
            self.seen.append(photos.train_unseen_cameras.pop(0))
            data = photos.train_dataset[self.seen[-1]]
            image = rasterize(model.gauss_params, data["camtoworld"][None])[0]
            loss = (image - data["image"]).abs().mean()
        self.grad_scaler.scale(loss).backward()
        for optimizer in self.optimizers.optimizers.values():
            self.grad_scaler.step(optimizer)
            optimizer.zero_grad()
        self.grad_scaler.update()
