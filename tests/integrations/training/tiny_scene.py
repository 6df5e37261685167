"""A patterned floor seen from two heights, as a COLMAP text model with tiny images."""

import numpy as np
from PIL import Image
from scipy.spatial.transform import Rotation

from gradsurgery_integrations.training.capture import Capture
from gradsurgery_integrations.training.recipes import RECIPES
from gradsurgery_integrations.training.run import Run
from gradsurgery_integrations.training.settings import Budget, DataOptions, Settings


def floor_color(points):
    x, y = points[..., 0], points[..., 1]
    return 0.5 + 0.4 * np.stack([np.sin(2 * x), np.cos(3 * y), np.sin(x + y)], axis=-1)


def write_scene(
    folder,
    *,
    heights=(1.0,) * 9 + (8.0,) * 9,
    points=300,
    sizes=((24, 16),),
    name="{index:02d}.png",
    rgba=False,
    masks=False,
    unit=1.0,
    origin=0.0,
):
    rng = np.random.default_rng(0)
    model = folder / "sparse" / "0"
    model.mkdir(parents=True)
    cameras = [f"{i + 1} PINHOLE {w} {h} {w} {w} {w / 2} {h / 2}" for i, (w, h) in enumerate(sizes)]
    images = []
    for index, altitude in enumerate(heights):
        width, height = sizes[index % len(sizes)]
        position = np.array([*rng.uniform(-1, 1, 2), altitude])
        rotation = Rotation.from_euler("xz", [180, rng.uniform(0, 360)], degrees=True)
        u, v = np.meshgrid(np.arange(width) + 0.5, np.arange(height) + 0.5)
        rays = np.stack([u - width / 2, v - height / 2, np.full_like(u, width)], axis=-1) / width
        hits = position + altitude * rays @ rotation.as_matrix().T
        pixels = floor_color(hits)
        image_name = name.format(index=index, half=index // 2, parity=index % 2)
        if rgba:
            pixels = np.dstack([pixels, hits[..., 0] < 0.5])
        if masks:
            pixels[:, :6] = rng.random(3)  # a passer-by, different in every photo
            _save(folder / "masks" / image_name, u > 6)
        _save(folder / "images" / image_name, pixels)
        x, y, z, w = rotation.inv().as_quat()
        shift = -rotation.inv().apply(position * unit + origin)
        pose = " ".join(map(str, [w, x, y, z, *shift]))
        images.append(f"{index + 1} {pose} {index % len(sizes) + 1} {image_name}\n")
    cloud = np.c_[rng.uniform(-1, 1, (points, 2)) * rng.choice([2, 5], (points, 1)), [0] * points]
    rows = [
        " ".join(map(str, [i + 1, *(p * unit + origin), *(floor_color(p) * 255).astype(int), 0.1]))
        for i, p in enumerate(cloud)
    ]
    for file, lines in {"cameras": cameras, "images": images, "points3D": rows}.items():
        (model / f"{file}.txt").write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return folder


def _save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((pixels * 255).round().astype(np.uint8)).save(path)


def load(folder, device="cpu", **options):
    return Capture(folder, DataOptions(device=str(device), **options))


def short_run(capture, recipe="default", *, renders=40, cap=600, seed=0, **options):
    recipe = RECIPES[recipe] if isinstance(recipe, str) else recipe
    budget = Budget(renders=renders, max_gaussians=cap)
    return Run(capture, Settings(recipe, budget, seed), **options)


def assert_same_model(first, second):
    ours, theirs = first.trainer.backbone.export(), second.trainer.backbone.export()
    for name, value in ours.items():
        assert value.equal(theirs[name]), name


def read_ply(path):
    header, body = path.read_bytes().split(b"end_header\n", 1)
    names = [line.split()[-1] for line in header.decode().splitlines() if "property float" in line]
    return np.frombuffer(body, dtype=[(name, "<f4") for name in names])
