"""The cameras that a user asks for."""

from __future__ import annotations

from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from gradsurgery_integrations.runs.splat_reading import origin_within
from gradsurgery_integrations.scenes import View, load_scene
from gradsurgery_integrations.training.capture import Capture


def choose_views(capture: Capture, cameras: str) -> list[tuple[View, int | None]]:
    """Views by name, each with its index if it is one of the capture's.

    `cameras` is test, train, all, a photo's name or a pattern of names, or a pose file.
    """
    views = capture.scene.views
    splits = {"test": capture.scored, "train": capture.train, "all": range(len(views))}
    if cameras in splits:
        if not splits[cameras]:
            raise ValueError("this run held no photo out: pass --cameras train")
        return [(views[index], index) for index in splits[cameras]]
    exact = [(view, index) for index, view in enumerate(views) if view.name == cameras]
    alike = [(view, index) for index, view in enumerate(views) if fnmatchcase(view.name, cameras)]
    if exact or alike:
        return [*(exact or alike)]
    if not Path(cameras).expanduser().exists():
        raise FileNotFoundError(
            f"--cameras {cameras} is not test, train or all, names no photo such as "
            f"{views[0].name}, and is no pose file"
        )
    return [(view, None) for view in _read_views(capture, cameras)]


def _read_views(capture: Capture, path: str) -> list[View]:
    given = load_scene(path, with_images=False)
    poses = given.poses
    poses[:, :3, 3] += given.origin
    poses[:, :3, 3] -= origin_within(poses[:, :3, 3], capture)
    pairs = zip(given.views, poses, strict=True)
    return [replace(view, camera_to_world=pose) for view, pose in pairs]
