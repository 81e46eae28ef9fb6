"""A mask as a DICOM Segmentation that refers to its source series."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import highdicom
import numpy as np
import pydicom
from pydicom.sr.codedict import codes
from pydicom.valuerep import DA, TM, format_number_as_ds

from fedpipeline import __version__
from fedpipeline.errors import InputError
from fedpipeline.io.dicom_headers import quietly, read_dataset
from fedpipeline.io.dicom_seg_frames import fill_frames
from fedpipeline.io.segmentations import MAKER
from fedpipeline.io.volume import RAS_TO_LPS, Volume
from fedpipeline.storage import atomically, shortened
from fedpipeline.tasks import Task
from fedpipeline.tasks.classes import LabelClass, side_of

SERIES_NUMBER = 9000
UTF_8 = "ISO_IR 192"
# The standard wants these present, if empty. Anonymisers remove them.
MAY_BE_EMPTY = (
    "PatientID PatientName PatientBirthDate PatientSex AccessionNumber StudyID StudyDate StudyTime "
    "ReferringPhysicianName"
)
PARSERS: dict[str, Callable[[Any], object]] = {
    "PatientSex": lambda value: value and highdicom.PatientSexValues(value),
    "PatientBirthDate": DA,
    "StudyDate": DA,
    "StudyTime": TM,
}
LABEL_LENGTH, DESCRIPTION_LENGTH = 64, 1024  # characters that the standard allows a segment


class SourceError(InputError):
    """The series cannot be referred to. Its mask is still good."""


def write_seg(scan: Volume, mask: np.ndarray, task: Task, path: Path) -> None:
    """One binary segment for each class. Like any DICOM object of a study, it names the patient."""
    assert scan.series
    with quietly():
        try:
            source = read_dataset(scan.series.path)
            source_class = source.get("SOPClassUID") or pydicom.uid.MRImageStorage
            seg = _of_one_slice(_as_plain_slice(source, scan), task)
            fill_frames(seg, mask, task.mask_values[1:].tolist(), scan.series, source_class)
        except (ValueError, AttributeError, KeyError, TypeError) as error:
            raise SourceError(f"there is no DICOM SEG, because {scan} cannot be referred to ({error}).") from error
        with atomically(path) as draft:
            seg.save_as(draft)


def _of_one_slice(source: Any, task: Task) -> Any:
    """highdicom makes all of a SEG but its frames, for which it would take several times as long as the network."""
    seg = highdicom.seg.Segmentation(
        source_images=[source],
        pixel_array=np.ones((1, source.Rows, source.Columns), np.uint8),
        segmentation_type="BINARY",
        segment_descriptions=[_segment(*each) for each in enumerate(task.described.values(), 1)],
        series_instance_uid=highdicom.UID(),
        series_number=SERIES_NUMBER,
        sop_instance_uid=highdicom.UID(),
        instance_number=1,
        manufacturer=MAKER,
        manufacturer_model_name=MAKER,
        software_versions=__version__,
        device_serial_number="none",
        series_description=f"{task.name} segmentation, research only",
        transfer_syntax_uid=pydicom.uid.ExplicitVRLittleEndian,
    )
    seg.SpecificCharacterSet = UTF_8
    seg.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].SpacingBetweenSlices = source.SpacingBetweenSlices
    return seg


def _as_plain_slice(header: Any, scan: Volume) -> Any:
    """Any source's header as that of one classic slice, in UTF-8.

    highdicom copies some attributes unchecked, and parses others strictly.
    """
    assert scan.series
    for keyword in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence", "NumberOfFrames"):
        header.pop(keyword, None)
    for tag in [tag for tag in list(header.keys()) if tag.is_private]:
        del header[tag]
    header.walk(_decode_name)
    header.SpecificCharacterSet = UTF_8
    for keyword in MAY_BE_EMPTY.split():
        try:
            PARSERS.get(keyword, str)(header.setdefault(keyword, None).value)
        except ValueError:
            header[keyword].clear()
    if not re.fullmatch(r"\d{3}[DWMY]", header.get("PatientAge") or ""):
        header.pop("PatientAge", None)
    header.FrameOfReferenceUID = header.get("FrameOfReferenceUID") or header.get("SeriesInstanceUID")
    header.SOPClassUID = pydicom.uid.MRImageStorage
    header.Columns, header.Rows = scan.series.size
    lps = (RAS_TO_LPS @ scan.affine)[:3]
    cosines = (lps[:, :2] / scan.spacing[:2]).T
    header.ImageOrientationPatient = _decimals(cosines.ravel())
    header.ImagePositionPatient = _decimals(lps[:, 3])
    header.PixelSpacing = _decimals(scan.spacing[1::-1])
    [header.SpacingBetweenSlices] = _decimals([abs(np.cross(*cosines) @ lps[:, 2])])
    header.SliceThickness = header.get("SliceThickness") or header.SpacingBetweenSlices
    return header


def _decode_name(_: Any, element: Any) -> None:
    """Walking a data set decodes its text, but a name also keeps the bytes that it was read from."""
    if element.VR == "PN" and element.VM == 1:
        element.value = str(element.value)


def _decimals(values: Iterable[float]) -> list[str]:
    return [format_number_as_ds(float(value)) for value in values]


def _segment(number: int, described: LabelClass) -> highdicom.seg.SegmentDescription:
    segment = highdicom.seg.SegmentDescription(
        segment_number=number,
        segment_label=shortened(described.title, LABEL_LENGTH),
        segmented_property_category=getattr(codes.SCT, described.category),
        segmented_property_type=getattr(codes.SCT, described.concept),
        anatomic_regions=[getattr(codes.SCT, described.region)],
        algorithm_type="AUTOMATIC",
        algorithm_identification=highdicom.AlgorithmIdentificationSequence(
            MAKER, codes.DCM.ArtificialIntelligence, __version__
        ),
        display_color=highdicom.color.CIELabColor.from_rgb(*described.colour),
    )
    if len(described.title) > LABEL_LENGTH:
        segment.SegmentDescription = shortened(described.title, DESCRIPTION_LENGTH)
    if side := side_of(described.name):
        laterality = highdicom.sr.CodedConcept.from_code(getattr(codes.SCT, side.capitalize()))
        segment.SegmentedPropertyTypeCodeSequence[0].SegmentedPropertyTypeModifierCodeSequence = [laterality]
    return segment
