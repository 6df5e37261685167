"""Scenes: captures in one form, read from COLMAP, transforms.json or Inria's cameras.json.

**Finding the poses.** A folder is searched for `sparse/N/` or `sparse/`, `transforms_train.json`,
`transforms.json` and `cameras.json`, in that order. Failing those, a model in the folder itself or
in `colmap/sparse/` is read, or the one scene that lies a folder down. Of several COLMAP models, the
one with most images is read. Name a model's folder or a pose file to read that one alone. LLFF,
Metashape, OpenSfM, OpenMVG, Meshroom, RealityScan, NVM and Bundler files are refused by name.

A byte-order mark, CRLF, backslashes and spaces change nothing. If all paths start with another
machine's folders, those are dropped. COLMAP's tracks are not read.

**Points** are the COLMAP model's. `transforms.json` takes `ply_file_path`, else `colmap/sparse/0`
moved by `applied_transform`. Any format falls back on `points3D.ply`, `points3d.ply`,
`sparse_pc.ply`, `init.ply` or `input.ply`. Other names may be meshes or results, and are ignored.

**The focal length** in `transforms.json` may have any of these names, in any letter case and with
or without underscores. A frame's own comes before the shared one.

- `fl_x` and `fl_y` are in pixels.
- `camera_angle_x` and `camera_angle_y` are in radians, and `x_fov` and `y_fov` in degrees.
- `fx`, `fy`, `focal_x`, `focal`, `focal_length`, and the matrices `K`, `intrinsics` and
  `intrinsic_matrix` are in pixels. Under a fifth of the width, they need a `sensor_width`.
- `fov_x` and `fov_y` are in degrees if above π, and else in radians.

**Photos** are looked for in `images/`, the scene folder and beside the model, and otherwise in the
one sub-folder that has them. A name may differ in letter case or extension. On Linux, names
beyond ASCII need a UTF-8 locale or Python's UTF-8 mode (`PYTHONUTF8=1`).

- Distorted and fisheye photos are undistorted to a pinhole of the same size and focal length, and
  pixels that the lens never saw are masked. Panoramas give poses only.
- If a photo's size differs from its calibration, the intrinsics are rescaled. Another aspect ratio
  is an error, except for a network's working size (at most 1,100 pixels, rounded to multiples of 14
  or 16, and at most 5% off), which counts as stretched (VGGT) or cropped (DUSt3R).
- Greyscale, palette, CMYK, RGBA and 16-bit images are read as 8-bit RGB, plus alpha where there is
  any. Floating-point images, and those of over 178 megapixels, are refused.
- EXIF orientation is applied only if the turned image alone fits the calibration.
- A JPEG that ends at 1,500 pixels or more is decoded at a reduced size, of at least 1.2 times that.

**A mask** is an image with the word `mask` in its own name, beside the photo, or in the name of a
folder beside or above the photo. Black pixels are left out, or the transparent ones if any is under
half opaque. For `images/a.jpg`, these are all found:

- `masks/a.jpg.png` (COLMAP)
- `masks/a.png`, `masks/a.mask.png` and `images/a_mask.png` (Brush)
- `images/a.jpg.mask.png` and `.mask/a.png` (RealityScan)
- `masks_2/a.png`, and `mask_path` in `transforms.json`, which comes first (nerfstudio)
- `images/dynamic_mask_a.png`, in which white marks what to leave out (instant-ngp)

Masks that fit no photo or several are named in a note and not used. So are those in a folder such
as `sky_masks/`, where black could mean either.
"""

from gradsurgery_integrations.scenes.loading import load_scene
from gradsurgery_integrations.scenes.photos import Photo
from gradsurgery_integrations.scenes.scene import Scene, View

__all__ = ["Photo", "Scene", "View", "load_scene"]
