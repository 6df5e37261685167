import io

import numpy as np

from gradsurgery_integrations.cameras import split_cameras
from gradsurgery_integrations.scene_regimes.plot import plot_cameras
from tests.integrations.cameras import captures
from tests.integrations.cameras.layouts import disguised

POSES = captures.block(np.random.default_rng(0), 20, 10, height=100).poses


def test_the_side_view_is_level_in_a_tilted_world():
    poses = disguised(np.random.default_rng(0), POSES)[0]
    side = plot_cameras(poses, split_cameras(poses)).axes[1]
    near, far = (dots.get_offsets()[:, 1] for dots in side.collections)
    assert np.abs(near).max() < 0.05 * far.min()


def test_names_in_the_legend_stay_text():
    figure = plot_cameras(POSES, split_cameras(labels=["_a"] * 20 + [r"$\b$"] * 10))
    figure.savefig(io.BytesIO(), dpi=20)
    assert {text.get_text().strip() for text in figure.legends[0].texts} == {
        "_a (20)",
        r"$\b$ (10)",
    }
