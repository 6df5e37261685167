"""Small models that treat their optimizer as the Inria family's trainers do."""

import torch
from torch import nn

from tests.integrations.repos.toy_scene import splat


def initial_values(scene):
    count = len(scene.points)
    return {
        "means": scene.points.clone(),
        "sizes": torch.full((count, 1), -1.2),
        "opacities": torch.zeros(count, 1),
        "colors": scene.colors.clone(),
    }


def loss_of(rendered, camera):
    return (rendered["image"] - camera.photo).abs().mean()


class MaskedAdam(torch.optim.Adam):
    def step(self, visible, count):
        assert visible.shape == (count,)
        stepped = [p for g in self.param_groups for p in g["params"] if p.grad is not None]
        hidden = [parameter.detach()[~visible] for parameter in stepped]
        super().step()
        for parameter, rows in zip(stepped, hidden):
            parameter.data[~visible] = rows


class Gaussians:
    """One Adam with named groups, whose tensors are replaced and whose `state` is re-keyed."""

    def __init__(self, scene, adam=torch.optim.Adam, by_pixels=False):
        self.adam, self.by_pixels = adam, by_pixels
        self.exposure = nn.Parameter(torch.ones(len(scene.cameras)))
        self.exposure_optimizer = torch.optim.Adam([self.exposure])
        self.set_up(initial_values(scene))
        self.clear_statistics()

    def set_up(self, values):
        self.tensors = {name: nn.Parameter(value.clone()) for name, value in values.items()}
        groups = [{"name": name, "params": [value]} for name, value in self.tensors.items()]
        self.optimizer = self.adam(groups + self.other_groups(), lr=0.01, eps=1e-15)

    def other_groups(self):
        return []

    def clear_statistics(self):
        self.pull, self.weight = torch.zeros(2, len(self.tensors["means"]))

    def restore_from_checkpoint(self):
        saved = self.optimizer.state_dict()
        self.set_up({name: value.detach() for name, value in self.tensors.items()})
        self.optimizer.load_state_dict(saved)

    def update_learning_rate(self, step):
        for group in self.optimizer.param_groups:
            if group["name"] == "means":
                group["lr"] = 0.05 * 0.8**step

    def render(self, camera):
        rendered = splat(camera, **self.tensors)
        return {
            **rendered,
            "image": rendered["image"] * self.exposure[camera.uid],
            "chosen": torch.ones(len(self.pull), dtype=torch.bool),
        }

    def add_statistics(self, screen, radii, pixels, chosen):
        weight = pixels if self.by_pixels else (radii > 0).float()
        self.pull[chosen] += weight * screen.grad[0].norm(dim=1)
        self.weight[chosen] += weight

    def densify(self):
        """Clone the Gaussians pulled hardest, and prune the first few."""
        clones = (self.pull / self.weight.clamp_min(1) > 3e-4).nonzero()[:, 0]
        rows = torch.cat([torch.arange(5, len(self.pull)), clones])
        for name in self.tensors:
            self.replace(name, lambda value: value[rows])
        self.clear_statistics()

    def reset_opacity(self):
        self.replace("opacities", torch.zeros_like)

    def replace(self, name, change):
        (group,) = (each for each in self.optimizer.param_groups if each["name"] == name)
        state = self.optimizer.state.pop(group["params"][0], {})
        group["params"][0] = self.tensors[name] = nn.Parameter(change(self.tensors[name].detach()))
        if state:
            moments = {key: change(state[key]) for key in ("exp_avg", "exp_avg_sq")}
            self.optimizer.state[self.tensors[name]] = {**state, **moments}


class Anchors(Gaussians):
    """Each view decodes its own subset of anchors. Their `opacities` never get a gradient."""

    def __init__(self, scene):
        torch.manual_seed(0)
        self.decoder = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 4))
        self.appearance = nn.Embedding(len(scene.cameras), 2)
        super().__init__(scene)

    def other_groups(self):
        return [
            {"name": name, "params": list(getattr(self, name).parameters())}
            for name in ("decoder", "appearance")
        ]

    def render(self, camera):
        means, sizes, _, features = self.tensors.values()
        chosen = (torch.arange(len(means)) + camera.uid) % (camera.uid + 2) != 0
        look = self.appearance.weight[camera.uid].expand(int(chosen.sum()), -1)
        opacities, colors = self.decoder(torch.cat([features[chosen], look], 1)).split([1, 3], 1)
        rendered = splat(camera, means[chosen], sizes[chosen], opacities, colors.sigmoid())
        return {**rendered, "chosen": chosen}
