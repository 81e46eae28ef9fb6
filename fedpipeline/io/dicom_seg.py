"""A mask as a DICOM Segmentation that refers to its source series."""

import warnings
from collections.abc import Callable
from pathlib import Path
from threading import Lock
from typing import Any

import highdicom
import numpy as np
import pydicom
from pydicom.sr.codedict import codes
from pydicom.valuerep import DA, TM

from fedpipeline import __version__
from fedpipeline.errors import InputError
from fedpipeline.io.volume import Volume
from fedpipeline.storage import atomically, shortened
from fedpipeline.tasks import Task
from fedpipeline.tasks.classes import LabelClass, side_of

MAKER = "fedpipeline"
SERIES_NUMBER = 9000
# The standard wants these present, if empty. Anonymisers remove them.
MAY_BE_EMPTY = (
    "PatientID PatientName PatientBirthDate PatientSex AccessionNumber StudyID StudyDate StudyTime "
    "ReferringPhysicianName SliceThickness"
)
PARSERS: dict[str, Callable[[Any], object]] = {
    "PatientSex": lambda value: value and highdicom.PatientSexValues(value),
    "PatientBirthDate": DA,
    "StudyDate": DA,
    "StudyTime": TM,
}
LABEL_LENGTH, DESCRIPTION_LENGTH = 64, 1024  # characters that the standard allows a segment
_muting = Lock()  # the filters of `warnings` belong to the whole process


class SourceError(InputError):
    """The series cannot be referred to. Its mask is still good."""


def write_seg(scan: Volume, mask: np.ndarray, task: Task, path: Path) -> None:
    """One binary segment for each class. Like any DICOM object of a study, it names the patient."""
    assert scan.series
    if path.exists() and pydicom.dcmread(path, stop_before_pixels=True, force=True).get("Manufacturer") != MAKER:
        raise InputError(f"{path} is not an earlier segmentation, and would be lost. Write to another place.")
    with _muting, warnings.catch_warnings(action="ignore"):  # of the source's own departures from the standard
        sources = {file: _header(file, scan) for file in scan.series.paths}
        first, slices = next(iter(sources.values())), scan.series.frames
        for header in sources.values():  # scanners round these differently from slice to slice
            header.update({key: first.get(key) for key in ("ImageOrientationPatient", "PixelSpacing") if key in first})
        numbers = np.zeros(256, np.uint8)
        numbers[task.mask_values] = range(len(task.mask_values))
        frames, positions = numbers[mask.T], None
        referred, further = list(sources.values()), None
        counts = [int(header.get("NumberOfFrames") or 1) for header in referred]
        if "PerFrameFunctionalGroupsSequence" in first and counts != [len(slices)]:
            # The frames lie in several files, or beside others at the same places, such as phase images.
            positions = [highdicom.PlanePositionSequence("PATIENT", frame.position) for frame in slices]
            referred, further = referred[:1], referred[1:] or None
        elif len(sources) == 1:
            frames = frames[np.argsort([frame.number for frame in slices])]
        try:
            seg = highdicom.seg.Segmentation(
                source_images=referred,
                further_source_images=further,
                pixel_array=frames,
                plane_positions=positions,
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
            )
        except (ValueError, AttributeError, KeyError, TypeError) as error:
            raise SourceError(f"there is no DICOM SEG, because {scan} cannot be referred to ({error}).") from error
        with atomically(path) as draft:
            seg.save_as(draft)


def _header(path: Path, scan: Volume) -> Any:
    """A source's header as highdicom needs it: it copies some attributes unchecked, and parses others strictly."""
    header = pydicom.dcmread(path, stop_before_pixels=True, force=True)
    for keyword in MAY_BE_EMPTY.split():
        try:
            PARSERS.get(keyword, str)(header.setdefault(keyword, None).value)
        except ValueError:
            header[keyword].clear()
    header.setdefault("FrameOfReferenceUID", header.get("SeriesInstanceUID"))
    measures = header
    if frames := header.get("PerFrameFunctionalGroupsSequence"):
        assert scan.series
        own = frames[next(frame.number for frame in scan.series.frames if frame.path == path)]
        header.SharedFunctionalGroupsSequence = header.get("SharedFunctionalGroupsSequence") or [pydicom.Dataset()]
        shared = header.SharedFunctionalGroupsSequence[0]
        # Philips gives these for each frame, where highdicom does not look.
        shared.update({key: own[key] for key in ("PixelMeasuresSequence", "PlaneOrientationSequence") if key in own})
        measures = shared.get("PixelMeasuresSequence", [header])[0]
    measures.SliceThickness = measures.get("SliceThickness") or round(scan.spacing[2], 4)
    measures.pop("SpacingBetweenSlices", None)  # often wrong; highdicom then takes it from the positions
    return header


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
