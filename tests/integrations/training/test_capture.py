import shutil

import pytest
from PIL import Image

from tests.integrations.training.tiny_scene import load, write_scene


def replace_in(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("key", "change"),
    [
        ("intrinsics", lambda s: replace_in(s / "sparse/0/cameras.txt", "24 24", "25 25")),
        (
            "intrinsics",
            lambda s: (s / "sparse/0/cameras.txt").write_text("1 SIMPLE_RADIAL 24 16 24 12 8 0.1"),
        ),
        ("photos", lambda s: Image.new("RGB", (24, 16)).save(s / "images/05.png")),
        ("masks", lambda s: Image.new("L", (24, 16)).save(s / "masks/05.png")),
        ("masks", lambda s: (s / "masks/05.png").unlink()),
    ],
)
def test_identity_names_what_changed_and_survives_a_move(tmp_path, key, change):
    before = load(write_scene(tmp_path / "a", masks=True)).identity()
    moved = shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copy)
    assert load(moved).identity() == before
    change(moved)
    after = load(moved).identity()
    assert [name for name in before if before[name] != after[name]] == [key]


def test_training_on_every_photo(tmp_path):
    capture = load(write_scene(tmp_path), train_on_all=True)
    assert (capture.train, capture.scored) == (list(range(18)), [])
    with pytest.raises(ValueError, match="contradict"):
        load(tmp_path, train_on_all=True, validation=True)
