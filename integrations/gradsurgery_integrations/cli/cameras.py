"""`gradsurgery cameras`: the regimes of a capture, and a plot of them."""

import io
import json
import math
import sys
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import tyro

from gradsurgery_integrations.cameras import Regimes
from gradsurgery_integrations.cli.terminal import print_notes
from gradsurgery_integrations.scene_regimes import split_scene
from gradsurgery_integrations.scene_regimes.plot import plot_cameras
from gradsurgery_integrations.scenes import Scene, load_scene

_PLOT_FORMATS = (".png", ".pdf", ".svg", ".jpg")


@dataclass
class CamerasCommand:
    """Find a capture's near and far regimes, and plot its cameras."""

    path: tyro.conf.Positional[Path]
    """A scene folder or a pose file. Images are not needed."""
    grouping: str = "auto"
    """auto, median, altitude, depth, kmeans or gmm (kmeans:3 makes three groups); a CSV file of
    name,label rows; or name patterns such as 'near=*street*,far=*aerial*'."""
    json: tyro.conf.FlagCreatePairsOff[bool] = False
    """Print only JSON with each regime's image names, and plot only if --plot is given."""
    plot: Path | None = None
    """Where to save the plot. By default cameras.png, or cameras-2.png and so on if that exists."""
    overwrite: tyro.conf.FlagCreatePairsOff[bool] = False
    """Replace the plot if it exists."""

    def run(self) -> None:
        target = self._plot_path()
        scene = load_scene(self.path, with_images=False)
        print_notes(scene.notes, sys.stderr)
        regimes = split_scene(scene, self.grouping)
        print(_as_json(scene, regimes) if self.json else _summary(regimes))
        if target is not None:
            picture = io.BytesIO()
            plot_cameras(scene.poses, regimes).savefig(picture, format=target.suffix[1:], dpi=130)
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("wb" if self.overwrite else "xb") as file:
                file.write(picture.getvalue())
            print(f"Plot: {target}", file=sys.stderr if self.json else sys.stdout)

    def _plot_path(self) -> Path | None:
        if self.plot is None:
            paths = (Path(f"cameras-{i}.png" if i > 1 else "cameras.png") for i in count(1))
            return None if self.json else next(p for p in paths if self.overwrite or not p.exists())
        if self.plot.suffix.lower() not in _PLOT_FORMATS:
            raise ValueError(f"--plot must end in {', '.join(_PLOT_FORMATS)}, found {self.plot}")
        if self.plot.exists() and not self.overwrite:
            raise FileExistsError(f"{self.plot} exists; pass --overwrite to replace it")
        return self.plot


def _as_json(scene: Scene, regimes: Regimes) -> str:
    groups = {
        name: [scene.views[i].name for i in members] for name, members in regimes.groups.items()
    }
    return json.dumps({"hybrid": regimes.hybrid, "groups": groups})


def _summary(regimes: Regimes) -> str:
    total = len(regimes.labels)
    found = f"{len(regimes.names)} regimes" if regimes.hybrid else "one regime"
    lines = [f"{total} cameras in {found}"]
    width = max(map(len, regimes.names))
    for name, members in regimes.groups.items():
        lines.append(f"  {name:<{width}}  {len(members):>6}  {len(members) / total:>4.0%}")
    lines.append(f"Reason: {regimes.reason}.")
    if not math.isnan(regimes.bimodality):
        lines.append(
            f"Bimodality coefficient: {regimes.bimodality:.2f} (a uniform spread has 0.56)"
        )
    if not regimes.hybrid:
        lines.append("The sampler will draw plain random pairs.")
    return "\n".join(lines)
