"""Tiny scenes for tests, written without the product's help.

Every scene shows the same thing: the plane z = 0, painted with smooth colours. So a test knows
the right colour of any pixel, and a trainer can fit the photos in a few steps.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pycolmap
from PIL import Image
from scipy.spatial.transform import Rotation


@dataclass
class Shot:
    name: str
    pose: np.ndarray  # camera-to-world, OpenCV axes
    camera: pycolmap.Camera


def ground_color(points):
    x, y = points[..., 0], points[..., 1]
    return 0.5 + 0.4 * np.stack([np.sin(1.5 * x), np.cos(1.3 * y), np.sin(x + y + 1)], axis=-1)


def ground_points(count=200):
    points = np.random.default_rng(0).uniform(-3, 3, (count, 3))
    return points * (1, 1, 0)


def make_camera(width=32, height=24, model="PINHOLE", distortion=()):
    focal = [1.1 * width] if model.startswith(("SIMPLE", "RADIAL")) else [1.1 * width] * 2
    params = [*focal, width / 2, height / 2, *distortion]
    return pycolmap.Camera(model=model, width=width, height=height, params=params)


def looking_down(position):
    forward = np.array([0.3, 0.3, 0]) * position - position
    forward /= np.linalg.norm(forward)
    right = np.cross(forward, [0, 1, 0])
    right /= np.linalg.norm(right)
    pose = np.eye(4)
    pose[:3] = np.column_stack([right, np.cross(forward, right), forward, position])
    return pose


def make_shots(names=None, *, near=5, far=7, camera=None):
    """`far` cameras at height 6, then `near` ones at 1.5; or with `names`, the last `near`."""
    if names is None:
        names = [f"far_{i:02}.png" for i in range(far)] + [f"near_{i:02}.png" for i in range(near)]
    shots = []
    for index, name in enumerate(names):
        height, radius = (1.5, 0.8) if index >= len(names) - near else (6, 1.5)
        position = np.array([radius * np.cos(2.4 * index), radius * np.sin(2.4 * index), height])
        shots.append(Shot(name, looking_down(position), camera or make_camera()))
    return shots


def render(pose, camera):
    """What a pycolmap camera sees of the ground, as H x W x 3 in 0..1."""
    x, y = np.meshgrid(np.arange(camera.width) + 0.5, np.arange(camera.height) + 0.5)
    plane = camera.cam_from_img(np.column_stack([x.ravel(), y.ravel()]))
    rays = np.column_stack([plane, np.ones(len(plane))]) @ pose[:3, :3].T
    hits = pose[:3, 3] - rays * (pose[2, 3] / rays[:, 2:])
    return ground_color(hits).reshape(camera.height, camera.width, 3)


def write_images(folder, shots):
    for shot in shots:
        path = Path(folder, shot.name)
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = (render(shot.pose, shot.camera) * 255).round().astype(np.uint8)
        Image.fromarray(pixels).save(path, quality=98)


def write_model(folder, shots, *, points=200, binary=True, rigs=True):
    """A COLMAP model. Without `rigs` it has the three files of COLMAP before 3.12."""
    xyz = ground_points(points)
    model, tracks = pycolmap.Reconstruction(), [[] for _ in xyz]
    for index, shot in enumerate(shots, start=1):
        camera = pycolmap.Camera(shot.camera.todict() | {"camera_id": index})
        model.add_camera_with_trivial_rig(camera)
        world_to_camera = np.linalg.inv(shot.pose)[:3]
        pixels = camera.img_from_cam(xyz @ world_to_camera[:, :3].T + world_to_camera[:, 3])
        seen = np.flatnonzero(((pixels > 0) & (pixels < (camera.width, camera.height))).all(1))
        image = pycolmap.Image(shot.name, pixels[seen], camera_id=index, image_id=index)
        rotation = pycolmap.Rotation3d(Rotation.from_matrix(world_to_camera[:, :3]).as_quat())
        model.add_image_with_trivial_frame(image, pycolmap.Rigid3d(rotation, world_to_camera[:, 3]))
        for slot, point in enumerate(seen):
            tracks[point].append(pycolmap.TrackElement(index, slot))
    for position, track in zip(xyz, tracks, strict=True):
        color = (ground_color(position) * 255).round().astype(np.uint8)
        model.add_point3D(position, pycolmap.Track(track), color)
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (model.write_binary if binary else model.write_text)(folder)
    if not rigs:
        for path in [*folder.glob("rigs.*"), *folder.glob("frames.*")]:
            path.unlink()
    return folder


def write_colmap_scene(folder, shots=None, **model_options):
    """`images/` and `sparse/0/`: by default 7 far and 5 near views of 32x24, and 200 points."""
    folder, shots = Path(folder), shots or make_shots()
    write_images(folder / "images", shots)
    write_model(folder / "sparse/0", shots, **model_options)
    return folder


def transforms_document(shots, prefix="images/"):
    """A transforms.json with per-frame intrinsics, as a dict."""
    frames = []
    for shot in shots:
        (fx, _, cx), (_, fy, cy), _ = shot.camera.calibration_matrix().tolist()
        frames.append(
            {
                "file_path": prefix + shot.name,
                "transform_matrix": (shot.pose * (1, -1, -1, 1)).tolist(),
                "fl_x": fx,
                "fl_y": fy,
                "cx": cx,
                "cy": cy,
                "w": shot.camera.width,
                "h": shot.camera.height,
            }
        )
    return {"frames": frames}


def write_json(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document, indent=1, ensure_ascii=False), encoding="utf-8")
    return path


def write_transforms_scene(folder, shots=None, **shared_fields):
    """`images/` and `transforms.json`, with no points."""
    folder, shots = Path(folder), shots or make_shots()
    write_images(folder / "images", shots)
    write_json(folder / "transforms.json", transforms_document(shots) | shared_fields)
    return folder
