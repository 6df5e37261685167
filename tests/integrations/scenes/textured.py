"""A few photos with enough texture for SIFT: a speckled valley, seen from above."""

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter, map_coordinates

from tests.integrations.scenes.writers import Shot, looking_down, make_camera


def height_of(points):
    """The surface is a valley along y."""
    return 0.6 * np.abs(points[..., 0])


def write_valley(folder, count=6, *, seed=0, size=(160, 120), name="{}.jpg", model=None):
    """Writes the photos and returns their shots. `model` is the camera's name in EXIF."""
    noise = gaussian_filter(np.random.default_rng(seed).normal(size=(256, 256)), 1.3)
    texture, camera, shots = 128 + 55 * noise / noise.std(), make_camera(*size), []
    x, y = np.meshgrid(np.arange(size[0]) + 0.5, np.arange(size[1]) + 0.5)
    plane = camera.cam_from_img(np.column_stack([x.ravel(), y.ravel()]))
    exif = Image.Exif()
    if model:
        exif[0x0110] = model
    for index in range(count):
        angle = 2 * np.pi * index / count
        pose = looking_down(np.array([np.cos(angle), np.sin(angle), 4 + 0.2 * (index % 2)]))
        origin, rays = pose[:3, 3], np.c_[plane, np.ones(len(plane))] @ pose[:3, :3].T
        normals = np.array([[0.6, 0, 1], [-0.6, 0, 1]])
        hits = origin + rays * (-(normals @ origin) / (rays @ normals.T)).min(1, keepdims=True)
        grey = map_coordinates(texture, hits[:, :2].T * 40 + 128, order=1, mode="wrap")
        pixels = np.outer(grey.clip(0, 255), (1, 1, 0.5)).reshape(size[1], size[0], 3)
        shots.append(Shot(name.format(index), pose, camera))
        (folder / shots[-1].name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(
            folder / shots[-1].name, quality=95, exif=exif
        )
    return shots
