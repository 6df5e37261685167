"""A small stock trainer with the interface of Inria's. Tests apply the how-to's diffs to it."""

from pathlib import Path
from types import SimpleNamespace

import torch

from tests.integrations.repos.small_trainers import Gaussians, MaskedAdam


class GaussianModel(Gaussians):
    def __init__(self, toy):
        super().__init__(toy)
        self.max_radii2D = torch.zeros(1000)

    def training_setup(self, opt):
        self.adam = MaskedAdam if opt.sparse_adam else torch.optim.Adam
        self.set_up({name: value.detach() for name, value in self.tensors.items()})

    def capture(self):
        return self.tensors, self.optimizer.state_dict(), self.pull, self.weight

    def restore(self, captured, opt):
        self.tensors, state, self.pull, self.weight = captured
        self.training_setup(opt)
        self.optimizer.load_state_dict(state)

    def add_densification_stats(self, points, visible):
        self.pull[visible] += points.grad[0, visible].norm(dim=1)
        self.weight[visible] += 1

    def training_statis(self, points, opacities, visible, selected, anchors):
        assert anchors is selected
        self.add_densification_stats(points, visible)


class Scene:
    def __init__(self, toy, model_path):
        self.gaussians, self.model_path = GaussianModel(toy), str(model_path)
        self.cameras = [
            SimpleNamespace(**vars(each), original_image=each.photo.permute(2, 0, 1).clone())
            for each in toy.cameras
        ]
        self.held_out = self.cameras.pop(3)

    def getTrainCameras(self):
        return self.cameras

    def save(self, iteration):
        Path(self.model_path, "point_cloud", f"iteration_{iteration}").mkdir(0o777, True, True)


def render(camera, gaussians, visible_mask=None, use_trained_exp=False):
    drawn = gaussians.render(camera)
    return {
        "render": drawn["image"].permute(2, 0, 1),
        "viewspace_points": drawn["screen"],
        "visibility_filter": (drawn["radii"] > 0).nonzero()[:, 0],
        "radii": drawn["radii"],
        "neural_opacity": None,
        "selection_mask": visible_mask,
    }


def training_report(scene, render, iteration):
    scene.reported = render(scene.held_out, scene.gaussians)["render"]


def training(scene, opt, checkpoint=None):
    gaussians, first = scene.gaussians, 0
    gaussians.training_setup(opt)
    if checkpoint:
        captured, first = torch.load(checkpoint)
        gaussians.restore(captured, opt)
    for iteration in range(first + 1, opt.iterations + 1):
        viewpoint_cam = scene.cameras[7 * iteration % len(scene.cameras)]
        render_pkg = render(viewpoint_cam, gaussians, visible_mask=object(), **opt.render)
        viewspace_point_tensor, radii = render_pkg["viewspace_points"], render_pkg["radii"]
        visibility_filter = render_pkg["visibility_filter"]
        loss = (render_pkg["render"] - viewpoint_cam.original_image).abs().mean()
        loss.backward()
        with torch.no_grad():
            if iteration == opt.iterations:
                scene.save(iteration)
            training_report(scene, render, iteration)
            if iteration < opt.densify_until_iter:
                gaussians.max_radii2D[visibility_filter] = radii[visibility_filter]
                gaussians.add_densification_stats(viewspace_point_tensor, visibility_filter)
                if iteration % opt.densification_interval == 0:
                    gaussians.densify()
            if iteration < opt.iterations:
                if opt.sparse_adam:
                    visible = radii > 0
                    gaussians.optimizer.step(visible, len(visible))
                else:
                    gaussians.optimizer.step()
                gaussians.optimizer.zero_grad(set_to_none=True)
            if iteration == opt.checkpoint_at:
                torch.save((gaussians.capture(), iteration), Path(scene.model_path, "checkpoint"))
