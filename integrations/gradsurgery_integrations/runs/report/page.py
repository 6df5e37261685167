"""A filled template. Text is escaped and pictures are embedded, so a page is one inert file."""

from __future__ import annotations

import base64
import io
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure
from PIL.Image import Image

_LONGEST_SIDE = 1200


def fill_page(template: str, **content: Any) -> str:
    environment = Environment(
        loader=PackageLoader("gradsurgery_integrations.runs.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["embed"] = _embed
    return environment.get_template(template).render(**content)


def _embed(picture: Figure | Image) -> str:
    buffer = io.BytesIO()
    if isinstance(picture, Figure):
        kind = "png"
        picture.savefig(buffer, format=kind, dpi=130)
    else:
        kind = "jpeg"
        smaller = picture.copy()
        smaller.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
        smaller.save(buffer, format=kind, quality=95, subsampling=0)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
