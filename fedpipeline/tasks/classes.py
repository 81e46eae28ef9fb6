"""A class of a labelling, and what follows from its name: its side, its mirror partner and its SNOMED concept."""

import colorsys
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import Literal

Side = Literal["left", "right"]
Colour = tuple[int, int, int]
MAX_CLASSES = 255  # a mask has one byte for each voxel
SIDE_WORDS: dict[str, Side] = {"left": "left", "l": "left", "lh": "left", "right": "right", "r": "right", "rh": "right"}
LESION_WORDS = (
    "lesion|tumou?r|o?edema|infarct|penumbra|core$|necro|enhancing|metasta|glioma|meningioma|wmh|hyperintens|bleed"
    "|ha?emorrhage|ha?ematoma|lacune|plaque|cyst|cavity|stroke|aneurysm"
)
# A regular expression for a class's name without its side, and the keyword of its concept in pydicom's SNOMED codes.
CONCEPTS = {
    "hippocampus": "Hippocampus",
    "amygdala": "Amygdala",
    "thalamus(proper)?": "Thalamus",
    "putamen": "Putamen",
    "caudate(nucleus)?": "CaudateNucleus",
    "(globus)?pallid(um|us)": "GlobusPallidus",
    "brainstem": "BrainStem",
    "cerebellum": "Cerebellum",
    "(cerebral)?cortex": "CerebralCortex",
    "cerebellarcortex": "CerebellarCortex",
    "accumbens": "NucleusAccumbens",
    "ventraldc": "Diencephalon",
    "(inferior)?lateralventricles?": "LateralVentricle",
    "thirdventricle": "ThirdVentricle",
    "fourthventricle": "FourthVentricle",
    "ventricles?": "BrainVentricle",
    "(outer)?csf": "CerebrospinalFluid",
    "gm|gr[ae]ymatter": "GrayMatter",
    "wm|(cerebral|cerebellar)?whitematter": "WhiteMatter",
}
# The spellings of one word, in any part of a name.
SPELLINGS = {
    "gm": "gr[ae]ymatter",
    "wm": "whitematter",
    "csf": "cerebrospinalfluid",
    "tumor": "tumour",
    "edema": "oedema",
    "hem": "haem",
}
# Other words for a class without its side, in the names of segments and files, in `dseg.tsv` and in `dataset.json`.
SYNONYMS = {
    "csf": r"ventricularcsf|ventricles?",
    "gm": r"(cortical|subcortical|deep)gm|gr[ae]y",
    "wm": "white",
    "background": "bg|unknown|unlabell?ed|clearlabel",
    # FreeSurfer's names
    "inferiorlateralventricle": "inflatvent",
    "thirdventricle": "3rdventricle",
    "fourthventricle": "4thventricle",
    "cerebellarwm": "cerebellumwm",
    "cerebellarcortex": "cerebellumcortex",
    "thalamus": "thalamusproper",
    "accumbens": "accumbensarea",
}
ABBREVIATIONS = ("csf", "dc")
FIRST_COLOURS = ((86, 180, 233), (230, 159, 0), (0, 158, 115), (204, 121, 167), (240, 228, 66))  # colour-blind safe


@dataclass(frozen=True, kw_only=True)
class LabelClass:
    """One class of a task.

    Args:
        name: its name in settings, columns and file names.
        title: its name as users read it.
        value: what a mask holds for it.
        category, concept, region: keywords of its SNOMED codes in pydicom, for a DICOM SEG.
        share: the least and the most of a brain that it can plausibly fill.
        tissue: for a structure, the name of the tissue that it counts towards.
    """

    name: str
    title: str
    value: int
    category: str
    concept: str
    region: str = "Brain"
    share: tuple[float, float] = (0, 1)
    tissue: str | None = None

    @classmethod
    def named(cls, name: str, value: int) -> LabelClass:
        """The class that a user's own name describes."""
        plain = "".join(_without_side(name))
        if is_lesion(name):
            category, concept = "MorphologicallyAbnormalStructure", "Lesion"
        else:
            category = "AnatomicalStructure"
            concept = next((keyword for words, keyword in CONCEPTS.items() if re.fullmatch(words, plain)), "Tissue")
        return cls(name=name, title=title_of(name), value=value, category=category, concept=concept)

    @property
    def colour(self) -> Colour:
        return colour_of(self.value)


def colour_of(value: int) -> Colour:
    """The colour of a mask's value in overlays, the report and a DICOM SEG. No two values share one."""
    if 0 < value <= len(FIRST_COLOURS):
        return FIRST_COLOURS[value - 1]
    # Steps of the golden ratio keep the hues of neighbouring values far apart.
    red, green, blue = colorsys.hsv_to_rgb(value * 0.618034 % 1, (0.9, 0.55, 0.75)[value % 3], (1.0, 0.8)[value % 2])
    return round(255 * red), round(255 * green), round(255 * blue)


def title_of(name: str) -> str:
    """A name as users read it."""
    return " ".join(word.upper() if word in ABBREVIATIONS else word for word in name.split("_"))


def is_lesion(name: str) -> bool:
    """Whether a class's name is that of a lesion, which may lie anywhere and have any size."""
    return any(re.search(LESION_WORDS, word) for word in _words(name))


def side_of(name: str) -> Side | None:
    """The side that a name states, as `left_caudate`, `Caudate_L` and `LeftCaudate` do."""
    return next((SIDE_WORDS[word] for word in _words(name) if word in SIDE_WORDS), None)


def mirror_partners(names: Sequence[str]) -> dict[str, str]:
    """For each class of a left-right pair, the other one."""
    sides: dict[tuple[str, ...], list[str]] = {}
    for name in filter(side_of, names):
        sides.setdefault(_without_side(name), []).append(name)
    pairs = [pair for pair in sides.values() if len(pair) == 2 and side_of(pair[0]) != side_of(pair[1])]
    return {name: other for first, second in pairs for name, other in ((first, second), (second, first))}


def class_meant(text: str, names: Iterable[str]) -> str | None:
    """The one of `names` that a person's wording stands for, such as "gm" for "Gray Matter"."""
    names, plain = list(names), _letters(text)
    same = (name for name in names if name.lower() == text.lower().replace(" ", "_"))
    alike = (name for name in names if _letters(name) == plain)
    # The side may come first or last. A remark in brackets, as in "White matter (WM)", counts if it is the side.
    bare = re.sub(r"\((?!(l|r|lh|rh|left|right)\))[^)]*\)", "", text, flags=re.IGNORECASE)
    side, rest = _side_and_rest(re.sub(r"\W+", "_", bare))
    words = {rest, *(name for name, others in SYNONYMS.items() if re.fullmatch(others, rest))}
    parts = ((name, *_side_and_rest(name)) for name in names)
    worded = (name for name, at, own in parts if at == side and own in words)
    return next(chain(same, alike, worded), None)


@lru_cache(maxsize=4096)
def _side_and_rest(name: str) -> tuple[Side | None, str]:
    rest = "".join(_without_side(name))
    for word, spellings in SPELLINGS.items():
        rest = re.sub(spellings, word, rest)
    return side_of(name), rest


@lru_cache(maxsize=4096)
def _letters(text: str) -> str:
    return re.sub(r"[\W_]", "", text.lower())


def _words(name: str) -> list[str]:
    """A name's words in lower case, whether underscores or capitals part them. A leading side needs neither."""
    parted = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return re.sub(r"^(left|right)(?=[a-z])", r"\1_", parted).split("_")


def _without_side(name: str) -> tuple[str, ...]:
    return tuple(word for word in _words(name) if word not in SIDE_WORDS)
