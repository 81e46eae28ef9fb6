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
        derived: whether its DICOM header may repeat the timing of another sequence, so that only its name tells.
    """

    name: str
    spellings: str
    description: str | None = None
    scaling: Scaling = "weighted"
    derived: bool = False


T1 = SequenceKind("t1", "t1[wn]?|mprage", r"t1|mp2? ?rage|spgr|bravo|\btf[el]")
# In DICOM it is a T1 that was acquired after contrast agent.
T1_WITH_CONTRAST = SequenceKind("t1c", f"t1w?{GAP}(?:c|ce|gd|gad)")
ADC = SequenceKind("adc", "adc", r"\b(d|iso|dwi|dti)?adc|apparent|\b(av ?dc|average dc|cda)\b", "adc", derived=True)
DWI = SequenceKind("dwi", "dwi", r"dwi|diff|difus|trace|\bdti|b ?1000")
T2 = SequenceKind("t2", "t2w?", "t2|stir")

# How descriptions speak of contrast agent in the commoner languages, as lower-case words without accents.
_AGENT = (
    r"c|ce|gd|gad\w*|km|mdc|cte|civ|iv|inj|inject\w*|[ck]ontrast\w*|enhanced|контраст\w*|ку"
    "|dotarem|multihance|prohance|clariscan|magnevist|omniscan"
)
_WITHOUT = (
    "pre|sans|ss|avant|ohne|vor|sin|antes|senza|prima|sem|zonder|voor|utan|uden|bez|przed|без|до"
    "|without|before|prior|non?|wo|w o"
)
_BETWEEN = "to|the|del?|do|di|mezzo|medio|produit"
BEFORE_CONTRAST = (
    rf"\b(?:{_WITHOUT})(?: (?:{_BETWEEN}))* ?(?:{_AGENT})\b"
    r"|\b(?:pre|sans|wo|nati[vf]\w*|unenhanced|plain|kontrasts.z)\b|造影前|平扫|単純|조영 ?전"
)
AFTER_CONTRAST = (
    rf"\+ ?(?:{_AGENT}|k|cm)\b|(?:c|\bk) ?\+|\b(?:t1w?|mprage|post?)?(?!c\b)(?:{_AGENT})\b"
    r"|\b(?:t1w?c|(?<!ant )post?(?! op)|w con)\b|造影|增强|조영"
)

# Words for those sequences that are most easily taken for a T1 or an ADC.
_EXPONENTIAL = r"\b(d?e ?adc|exp|exp ?adc|adc ?exp|e[sx]ponen\w*|attntd)\b"
_T1_MAP = r"t1 ?(map|rho|relax|karte)|t1 images|\br1 ?map|molli|\b(q|carte |mapp?a )t1\b"
_INVERSION = r"inv ?[12]\b|mp2 ?rage.*\b(ti ?[12]|div|inversion)\b"
_ANGIO = r"(\b|\dd|\bce)(tof|mr[av]|pca)(?![a-z])|angio|inhance|tricks|twist|inflow|willis|\b(s?3di|cow|arm)\b"
_BALANCED = r"(\b|\dd)[sc]?b(al)? ?[tf]fe|fiesta|ciss|tru ?e?fi|ssfp|balanced|\b(ci|tfi)[23]d"

# The first description that fits counts, so a derived map comes before the scan that it is named after.
SEQUENCES = (
    SequenceKind("tmax", "tmax", r"\b(r|rel)?t ?max|time to max", "tmax", derived=True),
    SequenceKind("ttp", "ttp", r"\b(r|rel)?ttp\b|time to peak", "ttp", derived=True),
    SequenceKind("cbf", "r?cbf", "cbf|blood flow", "quantitative", derived=True),
    SequenceKind("cbv", "r?cbv", "cbv|blood volume", "quantitative", derived=True),
    SequenceKind("mtt", "mtt", r"\b(rel)?mtt\b|mean transit", "quantitative", derived=True),
    SequenceKind("fa", "fa", r"\b(col)?fa(?! \d)\b|anisotrop", "quantitative", derived=True),
    SequenceKind("eadc", "eadc", _EXPONENTIAL, "quantitative", derived=True),
    SequenceKind("t1map", "t1map", _T1_MAP, "quantitative", derived=True),
    SequenceKind("t2map", "t2map", r"[tr]2 ?(star ?)?map", "quantitative", derived=True),
    SequenceKind("b1map", "t?b1map|tb1[a-z]{3}", r"\bt?b1(map\w*)?\b|flip ?angle map", "quantitative", derived=True),
    SequenceKind("inversion", r"inv-?[12](?:_mp2rage)?", _INVERSION, derived=True),
    SequenceKind("projection", "mi?n?ip", r"\b(mi?n?ip|projection|subtract\w*)\b|\bsub$", derived=True),
    SequenceKind("swi", "swi|swan", r"\b(e?swan|swip?|swi3d\w*|venobold|suscept\w*)\b"),
    SequenceKind("angio", "angio|tof|mra", _ANGIO),
    SequenceKind("balanced", "fiesta|ciss", _BALANCED),
    SequenceKind("asl", "asl|m0scan", r"\bp?c?asl\b|perf"),
    SequenceKind("fieldmap", "fieldmap|phasediff|magnitude[12]", r"(?<!in )\bphase\b|field ?map|\bfm2d"),
    SequenceKind("bold", "bold|sbref|epi", "bold|fmri"),
    ADC,
    DWI,
    SequenceKind("nulled", "fgatir|wmnmprage", r"\b(fgatir|wmn\w*|dir(?! (ap|pa|lr|rl)))\b", derived=True),
    T1,
    T1_WITH_CONTRAST,
    SequenceKind("flair", f"flair|t2w?{GAP}flair|t2f", r"flair|dark ?fluid|\bda fl\b"),
    SequenceKind("pd", "pdw?", r"^(?!.*t2).*\bpdw?\b"),
    SequenceKind("t2star", "t2starw?", r"t2 ?star|\bhemo|t2w? (gre|ffe|fl2d)"),
    T2,
    SequenceKind("b0", "b0"),
    SequenceKind("b1000", "b1000"),
    SequenceKind("trace", "tracew?"),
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


def kinds_described(text: str) -> list[SequenceKind]:
    """The sequences that a DICOM series description, as lower-case words between spaces, speaks of, the best first."""
    return [kind for kind in SEQUENCES if kind.description and re.search(kind.description, text)]


def spellings_of(name: str) -> str:
    """A regular expression for a name with any separator, or none, in place of each underscore."""
    return re.escape(name).replace("_", GAP)
