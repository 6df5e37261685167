import pytest
from PIL import ExifTags, Image

from gradsurgery_integrations.scenes.sfm.photo_folder import read_photo_folder


def save(path, size=(36, 24), model=None, focal=None):
    exif = Image.Exif()
    if model:
        exif[ExifTags.Base.Model] = model
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.FocalLengthIn35mmFilm] = focal
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size).save(path, exif=exif)


def test_each_physical_camera_gets_one_calibration(tmp_path):
    for name in ("a/1.jpg", "b/2.jpg"):
        save(tmp_path / name, (3600, 2400), "drone", 24)
    save(tmp_path / "b/3.jpg", model="phone", focal=24)
    save(tmp_path / "b/4.jpg", model="phone", focal=72)
    for name in ("c/5.png", "c/6.webp", "d/7.webp"):
        save(tmp_path / name)
    cameras = read_photo_folder(tmp_path).cameras()
    assert [camera.camera_id for camera in cameras] == [1, 1, 2, 3, 4, 4, 5]
    assert (cameras[0].width, cameras[0].height) == (1600, 1067)
    focal_lengths = [camera.focal_length / camera.width for camera in cameras]
    assert focal_lengths == pytest.approx([2 / 3] * 3 + [2] + [1.2] * 3, rel=0.01)


def test_only_photos_are_taken_for_photos(tmp_path):
    others = ["1.JPG.mask.png", "masks/2.png", "depth/1.png", "images_2/1.jpg", "run/figure.png"]
    for name in ("1.JPG", "2.jpg", *others):
        save(tmp_path / name)
    for name in ("._1.JPG", "1.DNG", "3.HEIC", "empty.jpg", "run/checkpoint.pt"):
        (tmp_path / name).touch()
    photos = read_photo_folder(tmp_path)
    assert photos.names == ["1.JPG", "2.jpg"]
    assert [source.mask.path for source in photos.sources] == [
        str(tmp_path / n) for n in others[:2]
    ]
    assert "Left out 1 photos: empty.jpg" in photos.notes[0]
    assert photos.notes[1].endswith(": 3.HEIC.")
    save(tmp_path / "images/9.jpg")
    assert read_photo_folder(tmp_path).names == ["images/9.jpg"]
