"""Reading and writing 3-D images. A `Volume` that exists is valid."""

import math
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from nibabel.filebasedimages import FileBasedImage, ImageFileError
from nibabel.spatialimages import HeaderDataError

from fedpipeline.errors import DiskFullError, InputError
from fedpipeline.io.archives import ZippedFile
from fedpipeline.io.dicom_pixels import voxels_of
from fedpipeline.io.dicom_series import Series
from fedpipeline.io.diffusion import ComputedAdc, adc_of, bval_of, read_b_values, split_volumes, trace_of
from fedpipeline.io.nibabel_writing import write_image
from fedpipeline.storage import atomically, digest_of_bytes

Source = Path | Series | ComputedAdc | FileBasedImage
NIBABEL_SUFFIXES = (".nii.gz", ".nii", ".hdr", ".img", ".mgz")
ITK_SUFFIXES = (".mha", ".nrrd")
MAX_VOXELS = 900**3  # a 270 mm cube at 0.3 mm
MOST_COMPRESSION = 1100  # deflate cannot pack more bytes than this into one
UNIT_CODES = {1: "meter", 3: "micron"}  # NIfTI's; any other is taken for mm
MM_PER_UNIT = {"meter": 1000.0, "micron": 0.001}
NOTE_KEY, STAMP_KEY = "description", "fedpipeline"
NIFTI_NOTE_LENGTH = 80  # characters in `descrip`; a longer note is also stored whole, in an extension
ITK_VALUE_LENGTH = 400  # characters; ITK cannot read back much longer values, so a note takes several keys
RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
READ_FAILURES = (OSError, EOFError, ValueError, RuntimeError, zlib.error, ImageFileError, HeaderDataError)


@dataclass(frozen=True, eq=False)
class Volume:
    """Voxels of shape (X, Y, Z), and the affine from their indices to RAS in the header's `unit`.

    A NIfTI file may place itself a second way, by its `qform`. Viewers differ in which they follow,
    so a mask repeats both, with their `codes`.
    """

    voxels: np.ndarray
    affine: np.ndarray
    path: Path
    unit: str = "mm"
    note: str = ""  # the header's description, of any length; .mgz has none
    stamp: str = ""  # what `segment` says of a mask's origin; none in .mgz either
    qform: np.ndarray | None = None
    codes: tuple[int, int] = (1, 1)  # of the sform and the qform
    series: Series | None = None
    segments: Mapping[int, str] = field(default_factory=dict)  # the name of each value, in Slicer's .seg.nrrd

    @property
    def affine_mm(self) -> np.ndarray:
        return np.diag([MM_PER_UNIT.get(self.unit, 1.0)] * 3 + [1.0]) @ self.affine

    @property
    def spacing(self) -> np.ndarray:
        """Voxel size along each axis, in mm."""
        return np.linalg.norm(self.affine_mm[:3, :3], axis=0)

    @property
    def voxel_ml(self) -> float:
        return float(abs(np.linalg.det(self.affine_mm[:3, :3])) / 1000)

    def __str__(self) -> str:
        return str(self.series or self.path)


def image_suffix(path: Path) -> str:
    """The image suffix that ends `path`, in lower case, or "" if there is none."""
    return next((s for s in NIBABEL_SUFFIXES + ITK_SUFFIXES if path.name.lower().endswith(s)), "")


def without_suffix(name: str) -> str:
    """A file's name without its image suffix, if it has one."""
    return name[: len(name) - len(image_suffix(Path(name)))]


def files_of(source: Source) -> list[Path]:
    """Every file that holds a part of the image."""
    if isinstance(source, Series):
        return source.paths
    if isinstance(source, FileBasedImage):
        return []
    if isinstance(source, ComputedAdc):
        return [*files_of(source.dwi), *filter(None, [bval_of(source.dwi)])]
    if image_suffix(source) in (".hdr", ".img"):
        return [Path(str(part.filename)) for part in nib.Nifti1Pair.filespec_to_file_map(source).values()]
    return [source]


def digest_of_voxels(voxels: np.ndarray) -> str:
    """What a mask's stamp records of it."""
    return digest_of_bytes(np.ascontiguousarray(voxels.T, np.uint8).data)


def path_of(source: Source) -> Path:
    """The file that stands for an image. One in memory that has none is called `scan`."""
    if isinstance(source, FileBasedImage):
        return Path(source.get_filename() or "scan")
    if isinstance(source, ComputedAdc):
        return source.dwi
    return source.path if isinstance(source, Series) else source


def read_volume(given: Source) -> Volume:
    """Read one 3-D image, or raise an `InputError` that says what is wrong with it. A DWI gives its trace."""
    source = given if isinstance(given, Series) else path_of(given)
    try:
        if isinstance(given, FileBasedImage):
            volume = _from_nibabel(given, path_of(given), stored=False)
        elif isinstance(given, ComputedAdc):
            volume = _from_nibabel(_diffusion_image(_load(given.dwi), given.dwi, adc=True), given.dwi, stored=False)
        else:
            volume = _read_series(given) if isinstance(given, Series) else _read_file(given)
    except DiskFullError:  # the temporary folder's, which is no fault of the scan's
        raise
    except READ_FAILURES as error:
        raise unreadable(source, error) from error
    except MemoryError as error:
        raise InputError(f"{source} does not fit in this computer's memory. Crop or resample it.") from error
    if volume.voxels.dtype.kind not in "iuf":
        raise InputError(f"{source} holds colour or complex values. Export it with one intensity per voxel.")
    if not _usable(volume.affine):
        raise InputError(f"{source} has no usable voxel size or orientation in its header. Export it again.")
    return volume


def unreadable(source: Source, error: Exception) -> InputError:
    """The error for users of a file that its reader failed on."""
    cause = str(error).strip().rpartition("ERROR: ")[2].partition("\n")[0]
    return InputError(f"{source} cannot be read ({cause}). It may be cut off: copy or export it again.")


def write_volume(volume: Volume) -> None:
    """Write the voxels and their geometry to `volume.path`, in the format of its suffix."""
    suffix = image_suffix(volume.path)
    if suffix in (".hdr", ".img"):
        raise InputError(f"{volume.path}: two-file images are read but not written. Use .nii.gz.")
    with atomically(volume.path) as draft:
        if suffix in ITK_SUFFIXES:
            _write_with_itk(volume, draft)
        elif suffix == ".mgz":
            write_image(nib.MGHImage(volume.voxels, volume.affine_mm), draft)
        else:
            write_image(as_nifti(volume), draft)


def as_nifti(volume: Volume) -> nib.Nifti1Image:
    image = nib.Nifti1Image(volume.voxels, volume.affine, dtype=volume.voxels.dtype)
    image.set_sform(volume.affine, volume.codes[0])
    image.set_qform(volume.affine if volume.qform is None else volume.qform, volume.codes[1])
    image.header.set_xyzt_units(volume.unit)
    is_long = len(volume.note) > NIFTI_NOTE_LENGTH
    image.header["descrip"] = f"{volume.note[: NIFTI_NOTE_LENGTH - 4]}..." if is_long else volume.note
    for key, text in ((STAMP_KEY, volume.stamp), (NOTE_KEY, volume.note if is_long else "")):
        if text:
            image.header.extensions.append(nib.nifti1.Nifti1Extension("comment", f"{key} {text}".encode()))
    return image


def as_itk(voxels: np.ndarray, affine_mm: np.ndarray) -> Any:
    import SimpleITK

    affine, image = RAS_TO_LPS @ affine_mm, SimpleITK.GetImageFromArray(voxels.T)
    spacing = nib.affines.voxel_sizes(affine)
    image.SetSpacing(spacing.tolist())
    image.SetOrigin(affine[:3, 3].tolist())
    image.SetDirection((affine[:3, :3] / spacing).ravel().tolist())
    return image


def _usable(affine: np.ndarray) -> bool:
    return bool(np.isfinite(affine).all() and np.linalg.det(affine[:3, :3]) != 0)


def _spatial_shape(source: Source, shape: tuple[int, ...], *, stored: bool = True) -> tuple[int, ...]:
    """Judge a header's claim before any memory is set aside for it."""
    size = " × ".join(map(str, shape))
    if len(shape) < 3 or min(shape[:3]) < 2 or math.prod(shape[3:]) != 1:
        for_dwi = " A DWI's b-values go in a .bval file of the same name." if len(shape) == 4 else ""
        raise InputError(
            f"{source} has shape {size}, but one 3-D volume is needed. Export the whole scan alone.{for_dwi}"
        )
    if math.prod(shape) > MAX_VOXELS:
        raise InputError(f"{source} claims {size} voxels; the limit is {MAX_VOXELS:,}. Crop or resample it.")
    if stored and math.prod(shape) > MOST_COMPRESSION * sum(path.stat().st_size for path in files_of(source)):
        raise EOFError(f"it is too short for {size} voxels")
    return shape[:3]


def _read_file(path: Path) -> Volume:
    if not path.is_file():
        raise InputError(f"{path}: no such file. Check the path.")
    if not image_suffix(path):
        known = ", ".join(NIBABEL_SUFFIXES + ITK_SUFFIXES)
        raise InputError(f"{path} is not an image of a known kind. Give DICOM, or one of {known}.")
    if image_suffix(path) in ITK_SUFFIXES:
        return _read_with_itk(path)
    image = _load(path)
    if math.prod(image.shape[3:]) > 1 and bval_of(path):
        return _from_nibabel(_diffusion_image(image, path, adc=False), path, stored=False)
    return _from_nibabel(image, path)


def _load(path: Path) -> Any:
    suffix = image_suffix(path)
    if suffix in (".hdr", ".img") or path.name.endswith((suffix, suffix.upper())):
        return nib.load(path, mmap=False)
    # For a suffix such as `.Nii`, nibabel would look for a file in lower case.
    kind: Any = nib.MGHImage if suffix == ".mgz" else nib.Nifti1Image
    return kind.from_file_map(kind.make_file_map({"image": str(path)}), mmap=False)


def _diffusion_image(image: Any, path: Path, *, adc: bool) -> Any:
    """The trace or the ADC of a 4-D image that has a `.bval`."""
    bval = bval_of(path)
    assert bval
    b_values, volumes = read_b_values(bval), math.prod(image.shape[3:])
    if len(b_values) != volumes:
        raise InputError(f"{bval} has {len(b_values)} b-values, but {path} has {volumes} volumes. Convert it again.")
    baseline, weighted = split_volumes(b_values)
    if not weighted:
        raise InputError(f"{path} has no diffusion-weighted volume, by {bval.name}. Give b-values in s/mm², as 1000.")
    shape = _spatial_shape(path, tuple(map(int, image.shape[:3])))
    _spatial_shape(path, (*shape[:2], shape[2] * volumes))
    stored = np.asarray(image.dataobj).reshape(*shape, volumes)
    voxels = trace_of(stored[..., index] for index in weighted)
    if adc:
        difference = float(b_values[weighted].mean() - b_values[baseline].mean())
        voxels = adc_of(trace_of(stored[..., index] for index in baseline), voxels, difference)
    return type(image)(voxels, image.affine, image.header)


def _from_nibabel(image: Any, path: Path, *, stored: bool = True) -> Volume:
    if getattr(image, "affine", None) is None:
        raise InputError(f"{path} has no affine, so its voxel size and orientation are unknown. Give it one.")
    shape = _spatial_shape(path, tuple(map(int, image.shape)), stored=stored)
    voxels = np.asarray(image.dataobj).reshape(shape)
    if not isinstance(image, nib.Nifti1Pair):
        return Volume(voxels, image.affine, path)
    header: Any = image.header
    qform, qform_code = None, 0
    with suppress(ValueError):  # a quaternion that was rounded past unit length
        qform, qform_code = header.get_qform(coded=True)
    affine = image.affine if qform is None or _usable(image.affine) else qform
    if not (codes := (int(header["sform_code"]) or qform_code, qform_code))[0]:
        qform = RAS_TO_LPS @ np.diag([*header.get_zooms()[:3], 1])  # ITK's guess, which differs from nibabel's
    comments = (each.content.rstrip(b"\0").decode(errors="replace") for each in header.extensions if each.code == 6)
    tags = {key: text for key, _, text in (comment.partition(" ") for comment in comments)}
    return Volume(
        voxels,
        affine,
        path,
        unit=UNIT_CODES.get(int(header["xyzt_units"]) % 8, "mm"),
        note=tags.get(NOTE_KEY) or header["descrip"].item().decode(errors="replace"),
        stamp=tags.get(STAMP_KEY, ""),
        qform=qform,
        codes=codes,
    )


def _itk_format(path: Path) -> str:
    return "MetaImageIO" if image_suffix(path) == ".mha" else "NrrdImageIO"


def itk_header(path: Path) -> tuple[Any, dict[str, str]]:
    """ITK's reader of a .mha or .nrrd file, which has read no voxel yet, and the header's tags."""
    import SimpleITK

    SimpleITK.ProcessObject.SetGlobalWarningDisplay(False)
    reader = SimpleITK.ImageFileReader()
    reader.SetImageIO(_itk_format(path))
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    return reader, {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys()}


def itk_affine(reader: Any) -> np.ndarray:
    matrix = np.reshape(reader.GetDirection(), (reader.GetDimension(), -1)) * reader.GetSpacing()
    return np.asarray(RAS_TO_LPS @ nib.affines.from_matvec(matrix[:3, :3], reader.GetOrigin()[:3]))


def _read_with_itk(path: Path) -> Volume:
    import SimpleITK

    reader, tags = itk_header(path)
    sizes, components = reader.GetSize(), reader.GetNumberOfComponents()
    if components > 1 and reader.HasMetaDataKey("Segment0_Layer"):
        raise InputError(f"{path} has segments in several layers, as if they overlap. Export them as one label map.")
    shape = _spatial_shape(path, (*sizes, components) if components > 1 else sizes)
    values = {key.removesuffix("LabelValue"): int(text) for key, text in tags.items() if key.endswith("_LabelValue")}
    return Volume(
        SimpleITK.GetArrayFromImage(reader.Execute()).T.reshape(shape),
        itk_affine(reader),
        path,
        note="".join(tags[key] for key in takewhile(tags.__contains__, _note_keys())),
        stamp=tags.get(STAMP_KEY, ""),
        segments={value: tags.get(f"{segment}Name", "") for segment, value in values.items()},
    )


def _read_series(series: Series) -> Volume:
    # What a zip unpacks to has limits of its own.
    _spatial_shape(series, (*series.size, series.slices), stored=not isinstance(series.path, ZippedFile))
    affine = RAS_TO_LPS @ series.lps_affine()
    return Volume(voxels_of(series), affine, series.path, series=series)


def _note_keys() -> Iterator[str]:
    """The keys of an ITK image's metadata that hold the successive parts of its note."""
    yield NOTE_KEY
    yield from (f"{NOTE_KEY}_{number}" for number in count(2))


def _write_with_itk(volume: Volume, path: Path) -> None:
    import SimpleITK

    image = as_itk(volume.voxels, volume.affine_mm)
    parts = [volume.note[start : start + ITK_VALUE_LENGTH] for start in range(0, len(volume.note), ITK_VALUE_LENGTH)]
    for key, text in (*zip(_note_keys(), parts, strict=False), (STAMP_KEY, volume.stamp)):
        if text:
            image.SetMetaData(key, text)
    SimpleITK.WriteImage(image, str(path), useCompression=True, imageIO=_itk_format(path))
