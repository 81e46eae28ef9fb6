"""The frames of a DICOM SEG: their bits, their places, and the source slices that they refer to.

A head has about a thousand frames, each with nine nested items. As pydicom's data sets these take seconds to build and
write, so they are joined here as bytes, in Explicit VR Little Endian.
"""

import struct
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import batched
from typing import Any

import numpy as np
from pydicom.charset import convert_encodings
from pydicom.datadict import dictionary_VR
from pydicom.dataelem import RawDataElement
from pydicom.sr.codedict import codes
from pydicom.tag import ItemTag, Tag
from pydicom.valuerep import format_number_as_ds

from fedpipeline.io.dicom_series import Frame, Series


def fill_frames(seg: Any, mask: np.ndarray, values: Sequence[int], series: Series, source_class: str) -> None:
    """Give `seg` a frame for each slice of `mask` that holds a segment's value. An empty mask gets one empty frame."""
    slices, places = mask.T, series.places()
    present = np.array([np.bincount(each[each > 0], minlength=256)[values] for each in slices])
    frames = np.argwhere(present.T).tolist() or [[0, 0]]
    ranks = {index: rank for rank, index in enumerate(sorted({index for _, index in frames}), 1)}
    has_frames = any(frame.number for place in places for frame in place) and not series.tiles
    derivations = {index: _derivation(places[index][0], source_class, series, has_frames) for index in ranks}
    positions = {index: _position(places[index][0]) for index in ranks}
    groups = [
        derivations[index]
        + _sequence("FrameContentSequence", _element("DimensionIndexValues", struct.pack("<2I", k + 1, ranks[index])))
        + positions[index]
        + _sequence("SegmentIdentificationSequence", _element("ReferencedSegmentNumber", struct.pack("<H", k + 1)))
        for k, index in frames
    ]
    # Frames follow each other bit by bit, so only eight of them together are sure to fill whole bytes.
    bits = b"".join(
        np.packbits([slices[index] == values[k] for k, index in eight], bitorder="little").tobytes()
        for eight in batched(frames, 8, strict=False)
    )
    seg.NumberOfFrames = len(frames)
    seg.add_new("PixelData", "OB", bits + b"\0" * (len(bits) % 2))
    sources: dict[str, dict[str, bytes]] = defaultdict(dict)
    for frame in (frame for place in places for frame in place):
        sources[frame.series_uid][frame.uid] = _reference(frame, source_class)
    referred = [
        _sequence("ReferencedInstanceSequence", *each.values()) + _element("SeriesInstanceUID", uid)
        for uid, each in sources.items()
    ]
    _put(seg, "PerFrameFunctionalGroupsSequence", groups)
    _put(seg, "ReferencedSeriesSequence", referred)
    _put(seg, "SourceImageSequence", [reference for each in sources.values() for reference in each.values()])
    # pydicom writes raw elements as they are only if it takes the data set to have been read in this encoding.
    seg.set_original_encoding(False, True, convert_encodings(seg.SpecificCharacterSet))


def _derivation(frame: Frame, source_class: str, series: Series, has_frames: bool) -> bytes:
    source = _reference(frame, source_class)
    if has_frames:
        source += _element("ReferencedFrameNumber", str(frame.number + 1))
    source += _element("SpatialLocationsPreserved", "NO" if series.tiles else "YES")
    source += _code("PurposeOfReferenceCodeSequence", "SourceImageForImageProcessingOperation")
    derivation = _sequence("SourceImageSequence", source) + _code(
        "DerivationCodeSequence", "SegmentationImageDerivation"
    )
    return _sequence("DerivationImageSequence", derivation)


def _position(frame: Frame) -> bytes:
    position = "\\".join(map(format_number_as_ds, frame.position))
    return _sequence("PlanePositionSequence", _element("ImagePositionPatient", position))


def _reference(frame: Frame, source_class: str) -> bytes:
    return _element("ReferencedSOPClassUID", source_class) + _element("ReferencedSOPInstanceUID", frame.uid)


@cache
def _code(keyword: str, concept: str) -> bytes:
    code = getattr(codes.DCM, concept)
    parts = {"CodeValue": code.value, "CodingSchemeDesignator": code.scheme_designator, "CodeMeaning": code.meaning}
    return _sequence(keyword, b"".join(_element(*part) for part in parts.items()))


@cache
def _start(keyword: str) -> bytes:
    """An element's tag and VR."""
    tag = Tag(keyword)
    return struct.pack("<2H", tag.group, tag.element) + dictionary_VR(tag).encode()


def _element(keyword: str, value: str | bytes) -> bytes:
    content = value.encode() if isinstance(value, str) else value
    if len(content) % 2:
        content += b"\0" if _start(keyword).endswith(b"UI") else b" "
    return _start(keyword) + struct.pack("<H", len(content)) + content


def _items(items: Sequence[bytes]) -> bytes:
    return b"".join(struct.pack("<2HI", ItemTag.group, ItemTag.element, len(item)) + item for item in items)


def _sequence(keyword: str, *items: bytes) -> bytes:
    content = _items(items)
    return _start(keyword) + struct.pack("<2xI", len(content)) + content


def _put(seg: Any, keyword: str, items: Sequence[bytes]) -> None:
    content = _items(items)
    seg[keyword] = RawDataElement(Tag(keyword), "SQ", len(content), content, 0, False, True)
