"""The voxels of a DICOM series."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from fedpipeline.errors import InputError
from fedpipeline.io.dicom_headers import read_dataset
from fedpipeline.io.dicom_series import Frame, Series
from fedpipeline.io.diffusion import adc_of, trace_of

KEYWORDS = """
    SamplesPerPixel PhotometricInterpretation NumberOfFrames Rows Columns BitsAllocated BitsStored HighBit
    PixelRepresentation PixelData FloatPixelData DoubleFloatPixelData
"""
MOST_DIFFERENCE = 0.01  # of the brightest pixel, between two exports of one slice


def voxels_of(series: Series) -> np.ndarray:
    """As (column, row, slice). Directions of diffusion are combined, and a slice that is there twice counts once."""
    places = series.places()
    if series.baseline:
        baseline = trace_of(_volumes(series.baseline, series.baseline.places()))
        high, low = (np.mean([frame.b_value for frame in each.frames]) for each in (series, series.baseline))
        return adc_of(baseline, trace_of(_volumes(series, places)), float(high - low))
    if (series.b_value or series.in_dwi) and len(places[0]) > 1:
        return trace_of(_volumes(series, places))
    volumes = _volumes(series, places)
    voxels = next(volumes)
    if not all(_are_alike(voxels, other) for other in volumes):
        raise InputError(
            f"{series} has several images at one place that differ, as a time series has. Export one 3-D volume or, "
            "if it is a DWI, export it with its b-values, which anonymising may have removed."
        )
    return voxels


def are_copies(one: Series, other: Series) -> bool:
    """Whether two series show the same at the same places, judged by three of their slices."""
    if (one.size, one.slices) != (other.size, other.slices):
        return False
    step = max(one.slices // 4, 1)
    ours, theirs = ([place[0] for place in each.places()[step::step][:3]] for each in (one, other))
    if not ours or not np.allclose([each.position for each in ours], [each.position for each in theirs], atol=0.01):
        return False
    try:
        return _are_alike(_stacked(one, ours), _stacked(other, theirs))
    except OSError, EOFError, ValueError, RuntimeError:  # reading the series will name it
        return False


def _are_alike(one: np.ndarray, other: np.ndarray) -> bool:
    most = MOST_DIFFERENCE * float(np.abs(one).max())
    return all(np.abs(np.subtract(a, b, dtype=np.float32)).max() <= most for a, b in zip(one.T, other.T, strict=True))


def _volumes(series: Series, places: Sequence[Sequence[Frame]]) -> Iterator[np.ndarray]:
    """The first frame of each place, then the second, and so on. A place that has fewer gives its last again."""
    decoded: dict[Path, np.ndarray] = {}
    for index in range(max(map(len, places))):
        yield _stacked(series, [place[min(index, len(place) - 1)] for place in places], decoded)


def _stacked(series: Series, frames: Sequence[Frame], last: dict[Path, np.ndarray] | None = None) -> np.ndarray:
    """`last` keeps the file that was decoded last, since one enhanced file may hold every volume."""
    by_file, last = defaultdict(list), {} if last is None else last
    for place, frame in enumerate(frames):
        by_file[frame.path].append((place, frame))
    is_scaled, voxels = any(frame.rescale != (1, 0) for frame in frames), None
    for path, placed in by_file.items():
        if path not in last:
            last.clear()
            last[path] = _slices_in(path, series)
        stored = last[path]
        if voxels is None:
            voxels = np.empty((*series.size, len(frames)), np.float32 if is_scaled else stored.dtype.type, order="F")
        elif not np.can_cast(stored.dtype, voxels.dtype):
            voxels = voxels.astype(np.float32)
        for place, frame in placed:
            if frame.number >= len(stored):
                raise EOFError(f"{path.name} lacks frames")
            slope, intercept = frame.rescale
            voxels.T[place] = stored[frame.number] * float(slope) + intercept if is_scaled else stored[frame.number]
    assert voxels is not None
    return voxels


def _slices_in(path: Path, series: Series) -> np.ndarray:
    """The stored values of a file, as (slice, row, column)."""
    from pydicom.errors import BytesLengthException

    try:
        pixels = _decoded(read_dataset(path, _tags(), pixels=True))
    except (AttributeError, TypeError, KeyError, BytesLengthException, ValueError) as error:
        raise ValueError(f"{path.name}: {error}") from error
    (columns, rows), tiles = series.size, series.tiles or 1
    if pixels.shape[-2:] != (rows * tiles, columns * tiles):
        raise ValueError(f"the pixels of {path.name} do not fit its header")
    return pixels.reshape(-1, tiles, rows, tiles, columns).swapaxes(2, 3).reshape(-1, rows, columns)


@cache
def _tags() -> list[int]:
    from pydicom.tag import Tag

    return [Tag(keyword) for keyword in KEYWORDS.split()]


def _decoded(dataset: Any) -> np.ndarray:
    from pydicom import uid
    from pydicom.pixels import as_pixel_options, get_decoder

    is_little_endian = dataset.original_encoding[1]
    syntax = dataset.file_meta.get("TransferSyntaxUID")
    if syntax == uid.RLELossless:  # ITK fails on those of an odd size
        pixels = dataset.pixel_array
    elif syntax and syntax.is_compressed:
        pixels = _decompressed(dataset)
    else:
        decoder = get_decoder(uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian)
        keyword = next((each for each in KEYWORDS.split()[-2:] if each in dataset), "PixelData")
        options = as_pixel_options(dataset, pixel_keyword=keyword)
        pixels = decoder.as_array(dataset.get(keyword) or b"", **options)[0]
    if dataset.get("PhotometricInterpretation") == "MONOCHROME1" and pixels.dtype.kind in "iu":  # the least is white
        return np.asarray(~pixels if pixels.dtype.kind == "i" else 2**dataset.BitsStored - 1 - pixels)
    return np.asarray(pixels)


def _decompressed(dataset: Any) -> np.ndarray:
    """ITK has all the codecs, but reads only files. It gets the pixels alone, so that it scales and refuses nothing."""
    import SimpleITK
    from pydicom import uid

    shown_as, dataset.PhotometricInterpretation = dataset.get("PhotometricInterpretation"), "MONOCHROME2"
    dataset.SOPClassUID = uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage
    dataset.SOPInstanceUID = "1"
    SimpleITK.ProcessObject.SetGlobalWarningDisplay(False)
    with TemporaryDirectory() as scratch:
        dataset.save_as(copy := Path(scratch, "pixels.dcm"), enforce_file_format=True)
        pixels = SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(copy, imageIO="GDCMImageIO"))
    dataset.PhotometricInterpretation = shown_as
    return np.asarray(pixels)
