import inspect

import gsplat
import pytest
import torch

from gradsurgery_integrations.raster import binning, rasterization
from tests.integrations.raster.reference import random_scene

GSPLAT_PARAMETERS = inspect.signature(gsplat.rasterization).parameters


def test_arguments_have_gsplats_order_and_defaults():
    ours = list(inspect.signature(rasterization).parameters.values())[:-1]
    theirs = list(GSPLAT_PARAMETERS.values())[: len(ours)]
    assert [(p.name, p.default) for p in ours] == [(p.name, p.default) for p in theirs]


def test_every_gsplat_default_can_be_spelled_out():
    scene = random_scene()
    defaults = {name: parameter.default for name, parameter in GSPLAT_PARAMETERS.items()}
    assert torch.equal(rasterization(**defaults | scene)[0], rasterization(**scene)[0])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("render_mode", "RGB+ED"),
        ("sparse_grad", True),
        ("tile_size", 8),
        ("camera_model", "fisheye"),
        ("distributed", True),
        ("with_ut", True),
        ("covars", torch.ones(150, 3, 3)),
        ("rasterize_mode", "smooth"),
        ("sh_degree", 4),
        ("sh_degree", -1),
        ("eps2d", -0.1),
        ("width", 0),
        ("height", 10**6),
        ("means", torch.zeros(150, 3, dtype=torch.float64)),
        ("means", torch.zeros(2, 150, 3)),
        ("quats", torch.ones(149, 4)),
        ("quats", None),
        ("scales", torch.ones(150, 2)),
        ("opacities", torch.ones(150, 1)),
        ("colors", torch.ones(150, 9, 3)),
        ("colors", torch.ones(150, 3)),
        ("colors", (torch.ones(150, 1, 3), torch.ones(15, 15, 3))),
        ("backgrounds", torch.ones(3)),
        ("Ks", torch.ones(1, 3, 3)),
        ("viewmats", torch.eye(4)),
        ("viewmats", torch.full((2, 4, 4), torch.nan)),
        ("viewmats", torch.zeros(2, 4, 4)),
        ("viewmats", torch.eye(4).repeat(2, 1, 1).requires_grad_()),
    ],
)
def test_what_is_unsupported_or_malformed_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=name):
        rasterization(**random_scene() | {name: value})


def test_a_misspelled_argument_is_refused():
    with pytest.raises(TypeError, match="abs_grad"):
        rasterization(**random_scene(), abs_grad=True)


def test_too_many_overlaps_are_refused_before_they_are_stored():
    scene = random_scene(2000, cameras=1, width=2**15, height=2**15, size=1e3)
    with pytest.raises(ValueError, match=f"{binning.MAX_OVERLAPS:,}"):
        rasterization(**scene)
