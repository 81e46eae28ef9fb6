"""The one table of MR sequences: what each is called in channels, files, BIDS and DICOM, and how it is scaled."""

import re
from dataclasses import dataclass
from typing import Literal

# A weighted image's scale is arbitrary, so it is normalised. A map keeps its scale; three have a unit to find out.
Scaling = Literal["weighted", "quantitative", "adc", "tmax", "ttp"]
SEPARATORS = "-_. "
GAP = f"[{SEPARATORS}]?"


@dataclass(frozen=True)
class SequenceKind:
    """A sequence or a map.

    Args:
        name: its usual name.
        spellings: a regular expression for its names as a channel, at the end of a file's name, and in BIDS.
        description: a regular expression that finds it in a DICOM series description, if descriptions tell.
        scaling: how its values are read.
    """

    name: str
    spellings: str
    description: str | None = None
    scaling: Scaling = "weighted"


T1 = SequenceKind("t1", "t1[wn]?|mprage", r"t1|mp2? ?rage|spgr|bravo|\btf[el]")
# In DICOM it is a T1 whose description also fits `CONTRAST_AGENT`.
T1_WITH_CONTRAST = SequenceKind("t1c", f"t1w?{GAP}(?:c|ce|gd|gad)")
CONTRAST_AGENT = r"\+ ?c\b|\b(post|gd|gad\w*|km|ce|contrast|t1w?(c|ce|gd))\b"

# The first description that fits counts, so a derived map comes before the scan that it is named after.
SEQUENCES = (
    SequenceKind("tmax", "tmax", r"\bt ?max", "tmax"),
    SequenceKind("ttp", "ttp", r"\bttp\b|time to peak", "ttp"),
    SequenceKind("cbf", "r?cbf", "cbf", "quantitative"),
    SequenceKind("cbv", "r?cbv", "cbv", "quantitative"),
    SequenceKind("mtt", "mtt", r"\bmtt\b", "quantitative"),
    SequenceKind("fa", "fa", r"\bfa(?! \d)\b", "quantitative"),
    SequenceKind("eadc", "eadc", r"\b(eadc|exp)\b", "quantitative"),
    SequenceKind("swi", "swi", r"\bswi\b"),
    SequenceKind("angio", "angio|tof", r"\btof\b|angio"),
    SequenceKind("asl", "asl|m0scan", r"\basl\b|perf"),
    SequenceKind("fieldmap", "fieldmap|phasediff|magnitude[12]", r"\bphase\b|field ?map"),
    SequenceKind("bold", "bold|sbref|epi", "bold|fmri"),
    SequenceKind("adc", "adc", r"\bd?adc|apparent", "adc"),
    SequenceKind("dwi", "dwi", r"dwi|diff|trace|\bdti|b ?1000"),
    T1,
    T1_WITH_CONTRAST,
    SequenceKind("flair", f"flair|t2w?{GAP}flair|t2f", "flair|dark fluid"),
    SequenceKind("pd", "pdw?", r"^(?!.*t2).*\bpd\b"),
    SequenceKind("t2", "t2w?", "t2|stir"),
    SequenceKind("t2star", "t2starw?"),
    SequenceKind("b0", "b0"),
    SequenceKind("b1000", "b1000"),
    SequenceKind("trace", "trace"),
    SequenceKind("t1map", "t1map", scaling="quantitative"),
    SequenceKind("t2map", "t2map", scaling="quantitative"),
    SequenceKind("ct", "ct", scaling="quantitative"),
)

# The order of the tissues in the sequences that show a whole brain's anatomy.
DARK_TO_BRIGHT = {
    "t1": ("csf", "gm", "wm"),
    "t1c": ("csf", "gm", "wm"),
    "t2": ("wm", "gm", "csf"),
    "flair": ("csf", "wm", "gm"),
}


def name_for_users(sequence: str) -> str:
    """One of those sequences in a message."""
    return "T1" if sequence == T1_WITH_CONTRAST.name else sequence.upper()


def kind_of(channel: str) -> SequenceKind | None:
    """The sequence that a channel's name stands for, such as the T2 for `T2w`, or None for an unknown name."""
    return next((kind for kind in SEQUENCES if re.fullmatch(kind.spellings, channel, re.IGNORECASE)), None)


def kind_described(text: str) -> SequenceKind | None:
    """The sequence that a DICOM series description, as lower-case words between spaces, speaks of."""
    return next((kind for kind in SEQUENCES if kind.description and re.search(kind.description, text)), None)


def spellings_of(name: str) -> str:
    """A regular expression for a name with any separator, or none, in place of each underscore."""
    return re.escape(name).replace("_", GAP)
