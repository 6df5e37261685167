"""Which COLMAP model a folder means, and which scene folder a model belongs to."""

import os
from pathlib import Path

from gradsurgery_integrations.scenes.colmap.model import count_images, is_model
from gradsurgery_integrations.scenes.raw.file_index import FileIndex


def models_in(sparse: Path) -> list[Path]:
    """The models in a folder such as `sparse`, in COLMAP's order: `0`, itself, `1`, and so on.

    Sub-folders that are not numbered are the user's copies, and count only if there is no other.
    """
    children = [sparse / name for name in FileIndex().listing(sparse).folders]
    numbered = [child for child in children if child.name[0].isdecimal()]
    usual = list(filter(is_model, dict.fromkeys([sparse / "0", sparse, *numbered])))
    return usual or (list(filter(is_model, children)) if sparse.name == "sparse" else [])


def largest(models: list[Path]) -> Path:
    """The model with most images. COLMAP numbers them as it starts them, false starts included."""
    return models[0] if len(models) == 1 else max(models, key=count_images)


def find_root(model: Path) -> Path:
    """The scene folder of a model folder: the nearest with images, else the one with `sparse`."""
    model = Path(os.path.abspath(model))  # without following links, which may lead out of the scene
    folders = [model, *model.parents][:4]
    with_images = (f for f in folders if any(path.is_dir() for path in f.glob("[iI]mages*")))
    with_sparse = (folder.parent for folder in folders[:2] if folder.name == "sparse")
    return next(with_images, next(with_sparse, model))
