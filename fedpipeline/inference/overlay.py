"""Pictures of a mask on its scan."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from nibabel import orientations
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from fedpipeline.errors import InputError
from fedpipeline.io.volume import Volume
from fedpipeline.storage import atomically
from fedpipeline.tasks import COLOURS, Task, colour_of, title

MARK = "fedpipeline overlay"
OPACITY = 0.4
PIXELS_PER_MM = 2
GAP = 8  # pixels


def write_overlay(scan: Volume, mask: np.ndarray, task: Task, path: Path) -> None:
    """Three planes, bare and with the mask, over a legend. It holds no text of the scan's."""
    if path.exists() and MARK.encode() not in path.read_bytes():
        raise InputError(f"{path} is not an earlier overlay, and would be lost. Move it.")
    planes = _tiled(three_planes(scan, [np.zeros_like(mask), mask], through=mask))
    picture = Image.new("RGB", (max(planes.width, 700), planes.height + 36))
    picture.paste(planes)
    draw, font, left = ImageDraw.Draw(picture), ImageFont.load_default(16), GAP
    for name, value in task.values.items():
        draw.text((left, planes.height + GAP), title(name), colour_of(value), font)
        left += int(font.getlength(title(name))) + 3 * GAP
    draw.text((left, planes.height + GAP), "The patient's right is on the right.", "grey", font)
    with atomically(path) as draft:
        (tags := PngImagePlugin.PngInfo()).add_text("Software", MARK)
        picture.save(draft, "PNG", pnginfo=tags)


def three_planes(scan: Volume, masks: Sequence[np.ndarray], *, through: np.ndarray) -> list[list[Image.Image]]:
    """A row for each mask: the sagittal, coronal and axial slices that show most of the rarest class in `through`."""
    orientation = orientations.io_orientation(scan.affine)
    spacing = scan.spacing[np.argsort(orientation[:, 0])]
    voxels, through, *turned = (orientations.apply_orientation(v, orientation) for v in (scan.voxels, through, *masks))
    present = [(count, value) for value in range(1, int(through.max()) + 1) if (count := (through == value).sum())]
    target = through == min(present)[1] if present else np.nan_to_num(voxels) > np.nanmean(voxels)
    cuts = [(slice(None),) * axis + (int(target.sum(tuple({0, 1, 2} - {axis})).argmax()),) for axis in range(3)]
    sample = np.nan_to_num(np.concatenate([voxels[cut].ravel() for cut in cuts]), posinf=0, neginf=0).astype(float)
    dark = np.percentile(sample, 1)
    bright = np.percentile(sample[sample > dark], 99) if (sample > dark).any() else dark + 1
    return [
        [
            painted((voxels[cut] - dark) / (bright - dark), mask[cut], np.delete(spacing, axis))
            for axis, cut in enumerate(cuts)
        ]
        for mask in turned
    ]


def painted(grey: np.ndarray, mask: np.ndarray, spacing: Sequence[float] | np.ndarray) -> Image.Image:
    """A slice with values from 0 to 1, whose first axis runs to the right and whose second runs up."""
    width, height = np.maximum(np.multiply(grey.shape, spacing) * PIXELS_PER_MM, 1).astype(int).tolist()
    levels = Image.fromarray(np.rot90(np.nan_to_num(grey).clip(0, 1) * 255).astype(np.uint8))
    shown = np.asarray(levels.resize((width, height), Image.Resampling.BILINEAR))[..., None]
    values = np.asarray(Image.fromarray(np.rot90(mask).astype(np.uint8)).resize((width, height), 0)).astype(int)
    tinted = (1 - OPACITY) * shown + OPACITY * np.array(COLOURS)[(values - 1) % len(COLOURS)]
    return Image.fromarray(np.where(values[..., None] > 0, tinted, shown).astype(np.uint8))


def _tiled(rows: Sequence[Sequence[Image.Image]]) -> Image.Image:
    lefts = np.cumsum([0, *(tile.width + GAP for tile in rows[0])]).tolist()
    height = max(tile.height for tile in rows[0]) + GAP
    picture = Image.new("RGB", (lefts[-1] - GAP, height * len(rows) - GAP))
    for number, row in enumerate(rows):
        for left, tile in zip(lefts, row, strict=False):
            picture.paste(tile, (left, number * height + (height - GAP - tile.height) // 2))
    return picture
