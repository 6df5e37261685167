"""A small trainer with the interface of Inria's, with the how-to's diff applied line for line."""

from types import SimpleNamespace

import torch

from gradsurgery import ReconciledOptimizer
from gradsurgery_integrations.splatting import StepViews, current_optimizer
from tests.integrations.repos.small_trainers import Gaussians, MaskedAdam, loss_of


class GaussianModel(Gaussians):
    """Our small model under the names that the diff uses."""

    @property
    def get_xyz(self):
        return self.tensors["means"]

    def training_setup(self, opt):
        self.adam = MaskedAdam if opt.sparse_adam else torch.optim.Adam
        self.set_up({name: value.detach() for name, value in self.tensors.items()})

    def add_densification_stats(self, points, visible):
        self.pull[visible] += points.grad[0, visible].norm(dim=1)
        self.weight[visible] += 1


def render(camera, gaussians):
    rendered = gaussians.render(camera)
    seen = rendered["radii"] > 0
    return {**rendered, "viewspace_points": rendered["screen"], "visibility_filter": seen}


# fmt: off
def training(toy, opt):
    scene = SimpleNamespace(getTrainCameras=lambda: toy.cameras)
    gaussians = GaussianModel(toy)
    gaussians.training_setup(opt)
    surgery = ReconciledOptimizer(current_optimizer(gaussians))
    views = StepViews(scene.getTrainCameras(), points=gaussians.get_xyz)
    for iteration in range(1, opt.iterations + 1):
        for _, viewpoint_cam in surgery.grouped(views.draw()):
            render_pkg = render(viewpoint_cam, gaussians)
            views.keep(render_pkg)
            loss_of(render_pkg, viewpoint_cam).backward()
        with torch.no_grad():
            if iteration < opt.densify_until_iter:
                for viewspace_point_tensor, visibility_filter, radii in views.each("viewspace_points", "visibility_filter", "radii"):  # noqa: B007, E501
                    gaussians.add_densification_stats(viewspace_point_tensor, visibility_filter)
                if iteration % opt.densification_interval == 0:
                    gaussians.densify()
            if opt.sparse_adam:
                visible = views.visible()
                gaussians.optimizer.step(visible, len(visible))
            else:
                gaussians.optimizer.step()
            gaussians.optimizer.zero_grad(set_to_none=True)
    return gaussians, views
