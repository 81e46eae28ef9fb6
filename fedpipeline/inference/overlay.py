"""Pictures of a mask on its scan."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from nibabel import orientations
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from fedpipeline.inference.marks import OVERLAY_SOFTWARE, mark_text
from fedpipeline.io.volume import Volume
from fedpipeline.storage import atomically, shortened
from fedpipeline.tasks import Task
from fedpipeline.tasks.classes import MAX_CLASSES, colour_of

OPACITY = 0.4
PIXELS_PER_MM = 2
GAP, LINE_HEIGHT, LEAST_WIDTH = 8, 22, 700  # pixels
LEGEND_LENGTH = 60  # characters of a class's name
PALETTE = np.array([colour_of(value) for value in range(MAX_CLASSES + 1)])


def write_overlay(scan: Volume, mask: np.ndarray, task: Task, path: Path, origin: str) -> None:
    """Three planes, bare and with the mask, over a legend. It holds no text of the scan's.

    A mask of structures is shown after that of their tissues. `origin` is that of the mask's stamp.
    """
    layers = [(task.in_tissues(mask), task.tissues)] if task.tissues else []
    layers.append((mask, task))
    through = mask == task.values[task.shown] if task.shown in task.values else mask
    bare, *rows = three_planes(scan, [np.zeros_like(mask), *(each for each, _ in layers)], through=through)
    parts = [_tiled(bare)]
    width = max(parts[0].width, LEAST_WIDTH)
    for row, (_, classes) in zip(rows, layers, strict=True):
        parts += [_tiled(row), _legend(classes, width)]
    tops = np.cumsum([0, *(part.height for part in parts)]).tolist()
    picture = Image.new("RGB", (width, tops[-1]))
    for part, top in zip(parts, tops, strict=False):
        picture.paste(part, (0, top))
    with atomically(path) as draft:
        (tags := PngImagePlugin.PngInfo()).add_text(
            "Software", f"{OVERLAY_SOFTWARE}; {mark_text(origin, picture.tobytes())}"
        )
        picture.save(draft, "PNG", pnginfo=tags)


def three_planes(scan: Volume, masks: Sequence[np.ndarray], *, through: np.ndarray) -> list[list[Image.Image]]:
    """A row for each mask: the sagittal, coronal and axial slices that show most of the rarest class in `through`."""
    orientation = orientations.io_orientation(scan.affine)
    spacing = scan.spacing[np.argsort(orientation[:, 0])]
    voxels, through, *turned = (orientations.apply_orientation(v, orientation) for v in (scan.voxels, through, *masks))
    present = [(count, value) for value, count in enumerate(np.bincount(through[through > 0])) if count]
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
    tinted = (1 - OPACITY) * shown + OPACITY * PALETTE[values]
    return Image.fromarray(np.where(values[..., None] > 0, tinted, shown).astype(np.uint8))


def _legend(task: Task, width: int) -> Image.Image:
    """Each class's title in its colour, in as many lines as they need."""
    font, placed, left, top = ImageFont.load_default(16), [], GAP, GAP
    entries = [(shortened(each.title, LEGEND_LENGTH), each.colour) for each in task.described.values()]
    for text, colour in [*entries, ("The patient's right is on the right.", (128, 128, 128))]:
        length = int(font.getlength(text))
        if left > GAP and left + length > width:
            left, top = GAP, top + LINE_HEIGHT
        placed.append(((left, top), text, colour))
        left += length + 3 * GAP
    legend = Image.new("RGB", (width, top + LINE_HEIGHT + GAP))
    for place, text, colour in placed:
        ImageDraw.Draw(legend).text(place, text, colour, font)
    return legend


def _tiled(row: Sequence[Image.Image]) -> Image.Image:
    lefts, height = np.cumsum([0, *(tile.width + GAP for tile in row)]).tolist(), max(tile.height for tile in row)
    picture = Image.new("RGB", (lefts[-1] - GAP, height + GAP))
    for left, tile in zip(lefts, row, strict=False):
        picture.paste(tile, (left, (height - tile.height) // 2))
    return picture
