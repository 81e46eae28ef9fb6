"""What a header says of how a frame was acquired, in the same terms for every vendor."""

import re
from dataclasses import dataclass
from typing import Self

from fedpipeline.io.dicom_headers import Header

GE_B_OFFSET = 10**9  # which some releases add to the b-value
GE_BASELINE, GE_TENSOR, GE_TRACES = 14, 16, (15, 19)  # the kinds of a diffusion image
GE_COMPONENTS = {1: "PHASE", 2: "REAL", 3: "IMAGINARY"}
NO_AGENT = r"[-0. ]*|no?|none|nil|n/?a|non?[- ]?contrast|nativ\w*|nein|kein\w*|ohne.*|sans.*|without.*|false"
# An enhanced header's attributes and values, and the classic Scanning Sequence or Sequence Variant that each means.
AS_CLASSIC = {
    ("EchoPulseSequence", "SPIN"): "SE",
    ("EchoPulseSequence", "GRADIENT"): "GR",
    ("EchoPlanarPulseSequence", "YES"): "EP",
    ("SteadyStatePulseSequence", "FREE_PRECESSION"): "SS",
}


@dataclass(frozen=True, kw_only=True)
class Acquisition:
    """Times are in ms, and what a header does not give is 0 or empty.

    Args:
        techniques: the values of Scanning Sequence and Sequence Variant, such as GR, IR or SS.
        name: the vendor's name of the pulse sequence.
        weighting: an enhanced header's Acquisition Contrast, such as T1.
        quantity: what a parametric map says that it holds.
        states_b_value: whether a b-value of 0 is the header's own word, and does not stand for an unknown one.
    """

    techniques: frozenset[str] = frozenset()
    name: str = ""
    weighting: str = ""
    quantity: str = ""
    repetition: float = 0
    echo: float = 0
    inversion: float = 0
    flip_angle: float = 0
    angiography: bool = False
    contrast_agent: bool = False
    states_b_value: bool = False

    @classmethod
    def of(cls, header: Header) -> Self:
        classic = [word for (keyword, value), word in AS_CLASSIC.items() if header.text(keyword) == value]
        stated = f"{header.text('ScanningSequence')} {header.text('SequenceVariant')}"
        quantities = ("QuantityDefinitionSequence", "LUTLabel", "LUTExplanation", "ContentLabel", "ContentDescription")
        return cls(
            techniques=frozenset([*re.findall("[A-Z]+", stated), *classic]),
            name=header.text("PulseSequenceName", "SequenceName"),
            weighting=header.text("AcquisitionContrast"),
            quantity=" ".join(map(header.text, quantities)).strip(),
            repetition=header.number("RepetitionTime"),
            echo=echo_of(header),
            inversion=inversion_of(header),
            flip_angle=header.number("FlipAngle"),
            angiography=header.text("AngioFlag") == "Y",
            contrast_agent=_has_contrast_agent(header),
            states_b_value="DiffusionBValue" in header or "PrivateBValue" in header,
        )


def echo_of(header: Header) -> float:
    return header.number("EffectiveEchoTime", "EchoTime")


def inversion_of(header: Header) -> float:
    return header.number("InversionTimes", "InversionTime")


def kinds_of(header: Header) -> tuple[str, ...]:
    """The values of Image Type, and the complex component where that is given elsewhere."""
    component = header.text("ComplexImageComponent") or GE_COMPONENTS.get(int(header.number("GEComponent")))
    kinds = header.get("FrameType") or header.get("ImageType", ())
    return tuple(str(kind).upper() for kind in (*kinds, component) if kind)


def b_value_of(header: Header) -> float:
    """In s/mm². Siemens also gives it in the sequence's name, and Canon in a comment."""
    if stated := header.number("DiffusionBValue") or header.number("PrivateBValue") % GE_B_OFFSET:
        return stated * _share_of_b_value(header)
    named = re.search(r"_b(\d+)", header.text("SequenceName")) or re.match(r"b ?= ?(\d+)", header.text("ImageComments"))
    return float(named[1]) if named else 0.0


def _share_of_b_value(header: Header) -> float:
    """GE may give every image of a series its highest b-value, and shorten the gradient for the lower ones."""
    kind, axes = header.number("GEDiffusionKind"), ("GEGradientX", "GEGradientY", "GEGradientZ")
    if kind == GE_BASELINE:
        return 0
    if kind == GE_TENSOR and all(axis in header for axis in axes):
        share = sum(header.number(axis) ** 2 for axis in axes)
        return share if share < 0.95 else 1
    return 1


def is_trace(header: Header) -> bool:
    """Whether the scanner has combined the directions of a diffusion-weighted frame."""
    return (
        header.text("DiffusionDirectionality") == "ISOTROPIC"
        or header.text("PhilipsDiffusionDirection") == "I"
        or header.get("DiffusionGradientOrientation") == (0, 0, 0)
        or header.number("GEDiffusionKind") in GE_TRACES
        or bool(re.search(r"_b\d+t", header.text("SequenceName")))
        or not {"TRACEW", "ISOTROPIC"}.isdisjoint(kinds_of(header))
    )


def _has_contrast_agent(header: Header) -> bool:
    """Some scanners write these attributes for every scan, with a dose of 0 or an agent called "none"."""
    if given := header.text("ContrastBolusAgentAdministered"):
        return given == "YES"
    coded = header.get("ContrastBolusAgentSequence", ())[1:2]
    agents = (header.text("ContrastBolusAgent"), header.text("ContrastBolusIngredient"), *coded)
    course = (header.text("ContrastBolusRoute"), header.text("ContrastBolusStartTime"))
    named = any(not re.fullmatch(NO_AGENT, each, re.IGNORECASE) for each in (*agents, *course))
    return named or header.number("ContrastBolusVolume", "ContrastBolusTotalDose") > 0
