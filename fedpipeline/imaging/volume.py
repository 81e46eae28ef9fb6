"""Reading and writing 3-D images. A `Volume` that exists is valid."""

import math
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError

from fedpipeline.errors import InputError
from fedpipeline.storage import atomically

NIBABEL_SUFFIXES = (".nii.gz", ".nii", ".hdr", ".img", ".mgz")
ITK_SUFFIXES = (".mha", ".nrrd")
MAX_VOXELS = 900**3  # a 270 mm cube at 0.3 mm
UNIT_CODES = {1: "meter", 3: "micron"}  # NIfTI's; any other is taken for mm
MM_PER_UNIT = {"meter": 1000.0, "micron": 0.001}
NOTE_KEY = "description"
RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
READ_FAILURES = (OSError, EOFError, ValueError, RuntimeError, zlib.error, ImageFileError, HeaderDataError)


@dataclass(frozen=True, eq=False)
class Volume:
    """Voxels of shape (X, Y, Z), and the affine from their indices to RAS in the header's `unit`."""

    voxels: np.ndarray
    affine: np.ndarray
    path: Path
    unit: str = "mm"
    note: str = ""  # the header's description: at most 80 characters, and none in .mgz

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


def image_suffix(path: Path) -> str:
    """The image suffix that ends `path`, in lower case, or "" if there is none."""
    return next((s for s in NIBABEL_SUFFIXES + ITK_SUFFIXES if path.name.lower().endswith(s)), "")


def without_suffix(name: str) -> str:
    """A file's name without its image suffix, if it has one."""
    return name[: len(name) - len(image_suffix(Path(name)))]


def read_volume(path: Path) -> Volume:
    """Read one 3-D image, or raise an `InputError` that says what is wrong with it."""
    if not path.is_file():
        raise InputError(f"{path}: no such file. Check the path.")
    if not image_suffix(path):
        known = ", ".join(NIBABEL_SUFFIXES + ITK_SUFFIXES)
        raise InputError(f"{path} is not an image of a known kind. Convert it to one of {known}.")
    try:
        volume = _read_with_itk(path) if image_suffix(path) in ITK_SUFFIXES else _read_with_nibabel(path)
    except READ_FAILURES as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{path} cannot be read ({cause}). It may be cut off: copy or export it again.") from error
    if volume.voxels.dtype.kind not in "iuf":
        raise InputError(f"{path} holds colour or complex values. Export it with one intensity per voxel.")
    if not np.isfinite(volume.affine).all() or volume.voxel_ml == 0:
        raise InputError(f"{path} has no usable voxel size or orientation in its header. Export it again.")
    return volume


def write_volume(volume: Volume) -> None:
    """Write the voxels and their geometry to `volume.path`, in the format of its suffix."""
    suffix = image_suffix(volume.path)
    if suffix in (".hdr", ".img"):
        raise InputError(f"{volume.path}: two-file images are read but not written. Use .nii.gz.")
    with atomically(volume.path) as draft:
        if suffix in ITK_SUFFIXES:
            _write_with_itk(volume, draft)
        elif suffix == ".mgz":
            nib.MGHImage(volume.voxels, volume.affine_mm).to_filename(draft)
        else:
            image = nib.Nifti1Image(volume.voxels, volume.affine)
            image.header.set_xyzt_units(volume.unit)
            image.header["descrip"] = volume.note
            image.to_filename(draft)


def _spatial_shape(path: Path, shape: tuple[int, ...]) -> tuple[int, ...]:
    size = " × ".join(map(str, shape))
    if len(shape) < 3 or min(shape[:3]) < 2 or math.prod(shape[3:]) != 1:
        raise InputError(f"{path} has shape {size}, but one 3-D volume is needed. Export the whole scan alone.")
    if math.prod(shape) > MAX_VOXELS:
        raise InputError(f"{path} claims {size} voxels; the limit is {MAX_VOXELS:,}. Crop or resample it.")
    return shape[:3]


def _read_with_nibabel(path: Path) -> Volume:
    image: Any = nib.load(path, mmap=False)
    shape = _spatial_shape(path, tuple(map(int, image.shape)))
    unit, note = "mm", ""
    if isinstance(image, nib.Nifti1Pair):
        unit = UNIT_CODES.get(int(image.header["xyzt_units"]) % 8, "mm")
        note = image.header["descrip"].item().decode(errors="replace")
    return Volume(np.asarray(image.dataobj).reshape(shape), image.affine, path, unit, note)


def _read_with_itk(path: Path) -> Volume:
    import itk

    header = (itk.MetaImageIO if image_suffix(path) == ".mha" else itk.NrrdImageIO).New()
    header.SetFileName(str(path))
    header.ReadImageInformation()
    sizes = [header.GetDimensions(axis) for axis in range(header.GetNumberOfDimensions())]
    components = header.GetNumberOfComponents()
    _spatial_shape(path, (*sizes, components) if components > 1 else tuple(sizes))
    reader = itk.ImageFileReader[itk.Image[itk.F, 3]].New(FileName=str(path), ImageIO=header)
    reader.Update()
    image = reader.GetOutput()
    matrix = itk.array_from_matrix(image.GetDirection()) * np.array(image.GetSpacing())
    affine = RAS_TO_LPS @ nib.affines.from_matvec(matrix, np.array(image.GetOrigin()))
    return Volume(itk.array_from_image(image).T, affine, path, note=str(dict(image).get(NOTE_KEY, "")))


def _write_with_itk(volume: Volume, path: Path) -> None:
    import itk

    affine = RAS_TO_LPS @ volume.affine_mm
    image = itk.image_from_array(np.ascontiguousarray(volume.voxels.T))
    image.SetSpacing(volume.spacing.tolist())
    image.SetOrigin(affine[:3, 3].tolist())
    image.SetDirection(itk.matrix_from_array(np.ascontiguousarray(affine[:3, :3] / volume.spacing)))
    if volume.note:
        image[NOTE_KEY] = volume.note
    itk.imwrite(image, str(path), compression=True)
