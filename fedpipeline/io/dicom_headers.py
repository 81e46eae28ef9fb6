"""The attributes of a DICOM file that sort and place its frames, as plain values. No pixel is read here."""

import io
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import Path
from threading import Lock
from typing import Any

from fedpipeline.io.archives import first_bytes

SUFFIXES = (".dcm", ".ima")
SMALL_BYTES = 2**18
_muting = Lock()  # the filters of `warnings` belong to the whole process
# A file without a preamble starts with an early element of the group 0002 or 0008, in either byte order.
BARE_START = re.compile(rb"[\x02\x08]\0[\0-\x20]\0(?:[A-Z]{2}|.\0\0\0)|\0\x08\0[\0-\x20][A-Z]{2}", re.DOTALL)
KEYWORDS = """
    SpecificCharacterSet PatientID StudyInstanceUID StudyDate StudyTime SeriesInstanceUID SOPClassUID SOPInstanceUID
    SeriesNumber SeriesDescription ProtocolName Modality Manufacturer ImageType FrameType ComplexImageComponent
    Rows Columns SamplesPerPixel ImagePositionPatient ImageOrientationPatient PixelSpacing SpacingBetweenSlices
    SliceThickness RescaleSlope RescaleIntercept RescaleType RealWorldValueSlope RealWorldValueIntercept
    LUTLabel LUTExplanation ContentLabel ContentDescription ImageComments
    ScanningSequence SequenceVariant SequenceName PulseSequenceName AngioFlag AcquisitionContrast EchoPulseSequence
    EchoPlanarPulseSequence SteadyStatePulseSequence RepetitionTime EchoTime EffectiveEchoTime EchoNumbers
    InversionTime InversionTimes FlipAngle DiffusionBValue DiffusionDirectionality DiffusionGradientOrientation
    ContrastBolusAgent ContrastBolusVolume ContrastBolusTotalDose ContrastBolusIngredient ContrastBolusAgentAdministered
    ContrastBolusRoute ContrastBolusStartTime
"""
# What the first item of these holds counts as the frame's own attributes.
NESTED = """
    SharedFunctionalGroupsSequence PlanePositionSequence PlaneOrientationSequence PixelMeasuresSequence
    PixelValueTransformationSequence RealWorldValueMappingSequence MRImageFrameTypeSequence MREchoSequence
    ParametricMapFrameTypeSequence MRTimingAndRelatedParametersSequence MRModifierSequence MRDiffusionSequence
    DiffusionGradientDirectionSequence ContrastBolusUsageSequence
"""
PER_FRAME = "PerFrameFunctionalGroupsSequence"
CODED = "MeasurementUnitsCodeSequence QuantityDefinitionSequence ContrastBolusAgentSequence"
# By the first word of its private creator, its group and its place in the block: our name for it, and its VR.
PRIVATE = {
    ("SIEMENS", 0x0019, 0x0A): ("SlicesInMosaic", "US"),
    ("SIEMENS", 0x0019, 0x0C): ("PrivateBValue", "IS"),
    ("SIEMENS", 0x0019, 0x0D): ("DiffusionDirectionality", "CS"),
    ("SIEMENS", 0x0029, 0x10): ("SiemensImageHeader", "OB"),
    ("GEMS", 0x0019, 0x9C): ("PulseSequenceName", "LO"),
    ("GEMS", 0x0019, 0xBB): ("GEGradientX", "DS"),
    ("GEMS", 0x0019, 0xBC): ("GEGradientY", "DS"),
    ("GEMS", 0x0019, 0xBD): ("GEGradientZ", "DS"),
    ("GEMS", 0x0043, 0x2F): ("GEComponent", "SS"),
    ("GEMS", 0x0043, 0x30): ("GEDiffusionKind", "SS"),
    ("GEMS", 0x0043, 0x39): ("PrivateBValue", "IS"),
    ("PHILIPS", 0x2001, 0x03): ("PrivateBValue", "FL"),
    ("PHILIPS", 0x2001, 0x04): ("PhilipsDiffusionDirection", "CS"),
    ("PHILIPS", 0x2001, 0x20): ("PulseSequenceName", "LO"),
    ("IMAGE", 0x0065, 0x09): ("PrivateBValue", "FD"),  # United Imaging's creator is "Image Private Header"
}
BLOCKS = range(0x10, 0x14)  # a vendor's own block comes first in its group, unless an archive has moved it
MAKERS = {"GE": "GEMS", "UIH": "IMAGE"}  # the creator that a manufacturer stands for, where the creators were removed


class Header(dict[str, tuple[Any, ...]]):
    """One frame's attributes by keyword, each with all its values. Those that are empty or malformed are left out."""

    def text(self, *keywords: str) -> str:
        """The first of these attributes that is there, or ""."""
        for keyword in keywords:
            if keyword in self:
                return " ".join(map(str, self[keyword]))
        return ""

    def number(self, *keywords: str) -> float:
        """The first of these attributes that is not 0, or else 0."""
        for keyword in keywords:
            if keyword in self and isinstance(value := self[keyword][0], float) and value:
                return value
        return 0.0


def is_dicom(path: Path) -> bool:
    """By the first bytes. It spares folders of NIfTI files the import of pydicom."""
    if path.suffix.lower() in SUFFIXES:
        return True
    start = first_bytes(path, 132)
    return start[128:] == b"DICM" or bool(BARE_START.match(start))


@contextmanager
def quietly() -> Iterator[None]:
    """Mute pydicom's warnings. Scanners and tools bend the standard in fields that are not used here."""
    with _muting, warnings.catch_warnings(action="ignore"):
        yield


def read_dataset(path: Path, tags: Iterable[int] | None = None, *, pixels: bool = False) -> Any:
    """pydicom's data set of a file, with or without preamble: all of it, or only the `tags`."""
    import pydicom

    with path.open("rb") as file:
        # pydicom asks for its place at every element, which costs a system call unless the file is in memory.
        source = io.BytesIO(file.read()) if path.stat().st_size <= SMALL_BYTES else file
        return pydicom.dcmread(source, stop_before_pixels=not pixels, force=True, specific_tags=tags)  # type: ignore[arg-type]


def read_headers(path: Path) -> list[Header]:
    """A header for each frame of a file. An enhanced frame's own attributes replace the shared ones."""
    dataset = read_dataset(path, _wanted_tags())
    encoding = dataset.original_character_set
    encodings = (encoding,) if isinstance(encoding, str) else tuple(encoding)
    common = _attributes(dataset, encodings)
    return [Header(common | _attributes(own, encodings)) for own in dataset.get(PER_FRAME) or ()] or [common]


@cache
def _keywords() -> dict[int, tuple[str, str]]:
    """The keyword and the VR of each public tag that is read."""
    from pydicom.datadict import dictionary_VR, tag_for_keyword

    return {tag_for_keyword(word) or 0: (word, dictionary_VR(word)) for word in f"{KEYWORDS} {NESTED} {CODED}".split()}


@cache
def _wanted_tags() -> list[int]:
    from pydicom.tag import Tag

    creators = {(group, block) for _, group, _ in PRIVATE for block in BLOCKS}
    private = {(group, block << 8 | place) for _, group, place in PRIVATE for block in BLOCKS}
    return [Tag(each) for each in (*_keywords(), PER_FRAME, *creators, *private)]  # type: ignore[arg-type]


def _attributes(dataset: Any, encodings: tuple[str, ...]) -> Header:
    """It converts raw elements itself, since pydicom's lookup by keyword takes many times as long as its parsing."""
    header, keywords, creators = Header(), _keywords(), {}
    for element in list(dataset.values()):
        group, number = divmod(tag := int(element.tag), 0x10000)
        if group % 2 == 0:
            keyword, vr = keywords.get(tag, ("", ""))
        elif number in BLOCKS:
            creators[group, number] = _first_word(_values(element, "LO", encodings))
            continue
        else:
            maker = _first_word(header.get("Manufacturer", ()))
            creator = creators.get((group, number >> 8)) or MAKERS.get(maker, maker)
            keyword, vr = PRIVATE.get((creator, group, number & 0xFF), ("", ""))
        if vr != "SQ":
            if keyword and keyword not in header and (values := _values(element, vr, encodings)):
                header[keyword] = values
        elif keyword in CODED:
            header[keyword] = tuple(_codes(dataset[tag].value))
        elif items := dataset[tag].value:
            header.update(_attributes(items[0], encodings))
    return header


def _first_word(values: tuple[Any, ...]) -> str:
    return re.split("[ _]", str(values[0]).upper())[0] if values else ""


def _codes(items: Any) -> Iterable[str]:
    """The value and then the meaning of each code."""
    for item in items or ():
        code = (item.get("ConceptCodeSequence") or [item])[0]
        yield from (str(code.get(keyword) or "") for keyword in ("CodeValue", "CodeMeaning"))


def _values(element: Any, usual_vr: str, encodings: tuple[str, ...]) -> tuple[Any, ...]:
    if not element.is_raw:
        return _plain(element.value)
    vr = usual_vr if element.VR in (None, "UN") else element.VR
    if vr == "OB":
        return _plain(element.value)
    return _converted(vr, element.value, element.is_little_endian, encodings) if element.value else ()


@lru_cache(maxsize=1024)
def _converted(vr: str, value: bytes, little_endian: bool, encodings: tuple[str, ...]) -> tuple[Any, ...]:
    """Most values are the same from slice to slice, and are converted once."""
    from pydicom.dataelem import RawDataElement
    from pydicom.errors import BytesLengthException
    from pydicom.tag import Tag
    from pydicom.values import convert_value

    try:
        raw = RawDataElement(Tag(0), vr, len(value), value, 0, False, little_endian)
        return _plain(convert_value(vr, raw, list(encodings)))
    except ValueError, BytesLengthException, NotImplementedError:
        return ()


def _plain(value: Any) -> tuple[Any, ...]:
    values = [value] if value is None or isinstance(value, str | bytes | int | float) else value
    return tuple(
        float(each) if isinstance(each, int | float) else each if isinstance(each, bytes) else str(each).strip()
        for each in values
        if each not in (None, "", b"")
    )
