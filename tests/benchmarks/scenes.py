"""Time scene loading, photos and the city: python -m tests.benchmarks.scenes [CASE ...]"""

import os
import resource
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pycolmap
from PIL import Image

from gradsurgery_integrations.city import write_city
from gradsurgery_integrations.scenes import load_scene
from gradsurgery_integrations.training.capture import Capture
from gradsurgery_integrations.training.recipes import RECIPES
from gradsurgery_integrations.training.run import Run
from gradsurgery_integrations.training.settings import Budget, DataOptions, Settings
from tests.integrations.scenes import writers

TRACK = 5


def timed(label, function, calls=1):
    start = time.perf_counter()
    results = [function() for _ in range(calls)]
    print(f"{label:<64}{(time.perf_counter() - start) / calls * 1e3:>10.2f} ms", flush=True)
    return results[-1]


def photograph(path, width, height):
    """A JPEG with about the entropy of a real one."""
    noise = np.random.default_rng(0).integers(0, 256, (height // 8, width // 8, 3), np.uint8)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(noise).resize((width, height), Image.Resampling.BICUBIC).save(path, quality=90)


def write_large_model(folder, images, points):
    """A binary model packed with numpy, since pycolmap takes a minute to build one this size."""
    rng, each = np.random.default_rng(0), points * TRACK // images
    observed = np.concatenate([rng.permutation(points) for _ in range(TRACK)])
    slots = np.argsort(observed, kind="stable").reshape(points, TRACK)
    fields = [("id", "<u8"), ("xyz", "<f8", 3), ("rgb", "u1", 3), ("error", "<f8")]
    cloud = np.zeros(points, [*fields, ("length", "<u8"), ("track", "<u4", (TRACK, 2))])
    cloud["id"], cloud["xyz"] = np.arange(points), rng.uniform(1, 9, (points, 3))
    cloud["length"], cloud["track"] = TRACK, np.stack(np.divmod(slots, each), axis=-1)
    model = folder / "sparse/0"
    model.mkdir(parents=True)
    (model / "points3D.bin").write_bytes(struct.pack("<Q", points) + cloud.tobytes())
    camera = struct.pack("<QIiQQ4d", 1, 1, 1, 1920, 1080, 1500, 1500, 960, 540)
    (model / "cameras.bin").write_bytes(camera)
    photograph(folder / "images/photo.jpg", 1920, 1080)
    keypoints = np.zeros(each, [("xy", "<f8", 2), ("point", "<u8")])
    with (model / "images.bin").open("wb") as file:
        file.write(struct.pack("<Q", images))
        for index, ids in enumerate(observed.reshape(images, each)):
            name, keypoints["point"] = f"{index:05}.jpg", ids
            os.link(folder / "images/photo.jpg", folder / "images" / name)
            file.write(struct.pack("<I7dI", index, 1, 0, 0, 0, index / images, 0, 0, 1))
            file.write(name.encode() + struct.pack("<xQ", each) + keypoints.tobytes())
    return model


def city(folder):
    timed("write_city, compilation included", lambda: write_city(folder))
    scene = timed("load_scene, the city", lambda: load_scene(folder))
    indices = iter(range(len(scene.views)))
    timed("photo, 160x112, first call", lambda: scene.photo(next(indices)), len(scene.views))
    timed("photo, 160x112, cached", lambda: scene.photo(0), 1000)


def binary(folder):
    model = write_large_model(folder, 5000, 1_000_000)
    timed("load_scene, binary, 5,000 images, 1M points", lambda: load_scene(folder))
    timed("  pycolmap.Reconstruction alone", lambda: pycolmap.Reconstruction(model))


def text(folder):
    model = write_large_model(folder, 1000, 200_000)
    pycolmap.Reconstruction(model).write_text(model)
    for path in model.glob("*.bin"):
        path.unlink()
    timed("load_scene, text, 1,000 images, 200K points", lambda: load_scene(folder))
    timed("  pycolmap.Reconstruction alone", lambda: pycolmap.Reconstruction(model))


def transforms(folder):
    frames = writers.transforms_document(writers.make_shots())["frames"]
    frames = [frames[i % 12] | {"file_path": f"images/{i:06}.png"} for i in range(100_000)]
    writers.write_json(folder / "transforms.json", {"frames": frames})
    label = "load_scene, transforms.json, 100,000 poses without images"
    timed(label, lambda: load_scene(folder, with_images=False))


def photos(folder):
    for width, height, downscale, k1 in (
        (1920, 1080, 1, 0),
        (1920, 1080, 1, -0.1),
        (5472, 3648, 4, 0),
    ):
        shots = writers.make_shots(["a.jpg"], camera=writers.make_camera(width, height))
        photograph(folder / "images/a.jpg", width, height)
        writers.write_json(
            folder / "transforms.json", writers.transforms_document(shots) | {"k1": k1}
        )
        label = f"photo, {width}x{height} JPEG, downscale {downscale}, k1 {k1}"
        for state, cache_bytes in (("from disk", 0), ("cached", 2**30)):
            scene = load_scene(folder, downscale=downscale, cache_bytes=cache_bytes)
            scene.photo(0)
            timed(f"{label}, {state}", lambda scene=scene: scene.photo(0).rgb.shape, 5)


def write_large_photos(folder, count, width, height):
    shots = writers.make_shots([f"{i:02}.jpg" for i in range(count)], near=0)
    for shot in shots:
        shot.camera = writers.make_camera(width, height)
    writers.write_model(folder / "sparse/0", shots, points=30_000)
    photograph(folder / "images/00.jpg", width, height)
    for shot in shots[1:]:
        os.link(folder / "images/00.jpg", folder / "images" / shot.name)


def read_ahead(folder):
    write_large_photos(folder, 24, 4000, 3000)
    for label, cache_gb in (("all cached", 4), ("read ahead", 0.05), ("read when drawn", 0.05)):
        capture = Capture(folder, DataOptions(cache_gb=cache_gb))
        if label == "read when drawn":
            capture.photos.read_ahead = lambda indices: None
        run = Run(capture, Settings(RECIPES["crossgrad"], Budget(renders=30_000)))
        run.warm_up()

        def step(trainer=run.trainer):
            trainer.train_until(trainer.renders + 2)

        timed(f"step of two views, 4000x3000 JPEGs at 1600x1200, {label}", step, 24)


def memory(folder):
    write_large_photos(folder, 9, 8000, 6000)
    train = [sys.executable, "-m", "gradsurgery_integrations", "train", folder, "--renders", "20"]
    subprocess.run([*train, "--out", folder / "out", "--evaluations", "1"], check=True)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9
    print(f"peak memory of training on nine 8000x6000 photos: {peak:.2f} GB")


CASES = {
    case.__name__: case for case in (city, binary, text, transforms, photos, read_ahead, memory)
}

if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            CASES[name](Path(scratch))
