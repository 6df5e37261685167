"""`gradsurgery export`."""

import argparse
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tyro

from gradsurgery_integrations.runs.open_options import OpenOptions
from gradsurgery_integrations.runs.storage import refuse_existing, require_folder


@dataclass
class ExportCommand:
    """Write a model as a PLY, by default as trained, or as an SPZ, by default ready to share.

    In an upright file, up is +y in an SPZ and -y in a PLY, as SuperSplat's viewer expects, and the
    front faces a camera 3 units from the origin.

    Without the sky, a file keeps what lies within twice the Gaussians' median distance from their
    centre, or as far out as the cameras if that is more. It also drops what is above both the
    cameras and the nearest sparse points.

    A refit imitates the model's renders for a tenth as many steps as the run had renders, or 3,000
    for a PLY. If that scores lower on training views than no fit, the Gaussians are left unchanged.
    """

    model: tyro.conf.Positional[Path]
    """A run's folder, or a 3DGS PLY."""
    out: Path
    """The file to write: NAME.ply or NAME.spz."""
    upright: bool = False
    """Centre, scale and level the model, rather than keep the scene's coordinates. On for SPZ."""
    sky: bool = True
    """Keep the sky and whatever is far from the subject. Off for SPZ."""
    refit: tyro.conf.FlagCreatePairsOff[bool] = False
    """Fit an antialiased model to renderers that have only the classic filter of 3DGS."""
    overwrite: tyro.conf.FlagCreatePairsOff[bool] = False
    """Replace OUT if it exists."""
    source: OpenOptions = field(default_factory=OpenOptions)

    @classmethod
    def defaults(cls, arguments: list[str]) -> "ExportCommand":
        """Read --out first, because its format sets the defaults of other flags."""
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--out", nargs="?", default="", const="")
        to_share = Path(parser.parse_known_args(arguments)[0].out).suffix.lower() == ".spz"
        required: Any = tyro.MISSING
        return cls(required, required, upright=to_share, sky=not to_share)

    def run(self) -> None:
        if self.out.suffix.lower() not in (".ply", ".spz"):
            raise ValueError(f"--out must end in .ply or .spz, got {self.out}")
        from gradsurgery_integrations.runs.opening import open_model
        from gradsurgery_integrations.runs.sharing.refitting import refit
        from gradsurgery_integrations.runs.sharing.splat_writing import write_splats

        refuse_existing([self.out], self.overwrite)
        require_folder(self.out.parent)
        trainer = open_model(self.model, self.source)
        model, capture = trainer.backbone, trainer.capture
        if self.refit and model.setup.recipe.antialiased:
            print("Refitting to the classic filter.", flush=True)
            model = refit(trainer)
        elif self.refit:
            print("The model is not antialiased, so it needs no refit.")
        count, matrix = write_splats(model, capture, self.out, upright=self.upright, sky=self.sky)
        print(f"{self.out}: {count:,} Gaussians, {self.out.stat().st_size / 1e6:.2f} MB.")
        if self.upright:
            print(f"The matrix from the scene to the file: {matrix.tolist()}")
        if any(origin := capture.scene.origin.tolist()):
            print(f"The scene is georeferenced: its coordinates are counted from {origin}.")
