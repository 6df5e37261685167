from dataclasses import replace

import pytest
import torch

from gradsurgery_integrations.training.recipes import RECIPES
from tests.integrations.training.tiny_scene import load, short_run, write_scene


@pytest.mark.parametrize("limited", [True, False])
@pytest.mark.parametrize("views", ["train", "scored"])
@pytest.mark.parametrize("beside", [0, 2])  # before the lens, or reaching around the camera
def test_a_model_does_not_rely_on_the_near_plane(tmp_path, device, beside, views, limited):
    capture = load(write_scene(tmp_path), device)
    trainer = short_run(capture, replace(RECIPES["default"], size_limit=limited)).trainer
    model, camera = trainer.backbone, capture.cameras[getattr(capture, views)[0]]
    place = camera.near_plane * camera.position.new_tensor([beside, 0, 0.5])
    model.params["means"].data[0] = camera.position + place @ camera.world_to_camera[0, :3, :3]
    model.params["scales"].data[0] = torch.tensor(3 * camera.near_plane).log()
    trainer.train_until(1)
    change = model.render(replace(camera, near_plane=1e-6)).rgb - model.render(camera).rgb
    assert (change.abs().max() < 0.01) == limited
