"""Which sequence a DICOM series is. Its acquisition tags are asked first, and its description last."""

import re
import unicodedata
from functools import lru_cache

from fedpipeline.io.dicom_acquisition import Acquisition
from fedpipeline.io.dicom_series import Series
from fedpipeline.io.diffusion import MOST_BASELINE_B
from fedpipeline.tasks.sequences import ADC, AFTER_CONTRAST, BEFORE_CONTRAST, DWI, T1, T2, kinds_described

FEWEST_SLICES = 6
SURVEY = r"locali[sz]|scout|survey|\bloc\b|3 ?pl(ane)?\b|calib|reperage"
NOT_MAGNITUDE = {"PHASE", "REAL", "IMAGINARY", "P", "R", "I"}  # enhanced DICOM's words, and older files' letters
WEIGHTINGS = {
    "T1": T1.name,
    "T2": T2.name,
    "FLUID_ATTENUATED": "flair",
    "PROTON_DENSITY": "pd",
    "T2_STAR": "t2star",
    "DIFFUSION": DWI.name,
    "PERFUSION": "asl",
    "TOF": "angio",
    "FLOW_ENCODED": "angio",
}
NAMED_BY_PULSE_SEQUENCE = ("swi", "angio", "balanced", "fieldmap")  # a pulse sequence's name says nothing of the others
ANATOMICAL = (T1.name, T2.name, "flair", "pd", "t2star", None)


@lru_cache(maxsize=1024)
def words_in(text: str) -> str:
    """Lower-case words without accents, between single spaces."""
    plain = unicodedata.normalize("NFC", re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text.lower())))
    plain = re.sub(r"(?<![a-z])(c|gd|km)-$", "pre", plain)  # the opposite of "C+"
    plain = re.sub(r"(?<![a-z0-9])(w/(?![a-z]| ?o)\s*$|c/c(?![a-z]))", "post", plain)  # "with", "con contraste"
    return re.sub(r"(?:[^\w+]|_)+", " ", plain.replace("t2*", "t2star ")).strip()


def sequence_of_series(series: Series) -> str | None:
    """A name in the table of sequences, or None if neither the tags nor the description tell."""
    acquisition, described = series.acquisition, kinds_described(words_in(series.description))
    # Image Type also has words such as FFE or T1 that say how the scanner worked, and not what the image is.
    stated = kinds_described(words_in(" ".join([*series.kinds[2:], acquisition.quantity])))
    if derived := next((kind for kind in stated if kind.derived), None):
        return "eadc" if derived is ADC and "eadc" in (kind.name for kind in described) else derived.name
    if "UNI" in series.kinds:
        return T1.name
    weighted, is_acquired = series.b_value > MOST_BASELINE_B or series.in_dwi, series.kinds[:1] == ("ORIGINAL",)
    if "TRACEW" in series.kinds or (weighted and is_acquired and (series.in_dwi or ADC not in described)):
        return DWI.name
    if map_ := next((kind for kind in described if kind.derived and (kind is described[0] or kind is ADC)), None):
        return map_.name
    if weighted or DWI in stated:
        return DWI.name
    by_name = [kind.name for kind in (*stated, *kinds_described(words_in(acquisition.name)))]
    if special := next((name for name in by_name if name in NAMED_BY_PULSE_SEQUENCE), None):
        return special
    by_description = described[0].name if described else None
    if "EP" in acquisition.techniques:
        return "bold" if by_description in ANATOMICAL else by_description
    if by_description == DWI.name and not acquisition.inversion and acquisition.echo > 30:
        return DWI.name  # without diffusion weighting it is timed as a T2 is
    return _by_acquisition(series, by_description) or by_description


def _by_acquisition(series: Series, by_description: str | None) -> str | None:
    acquisition = series.acquisition
    too_short_for_spin_echo = 0 < acquisition.echo < 6
    if "SE" not in acquisition.techniques and ("GR" in acquisition.techniques or too_short_for_spin_echo):
        timed = _of_gradient_echo(series, by_description)
    else:
        timed = _of_spin_echo(acquisition, by_description)
    weighting = WEIGHTINGS.get(acquisition.weighting)
    if weighting not in ANATOMICAL:
        return weighting
    return timed or (weighting if by_description in ANATOMICAL else None)


def _of_gradient_echo(series: Series, by_description: str | None) -> str | None:
    """A spoiled one without an inversion is left open, since a T1 and an angiogram are timed alike."""
    acquisition = series.acquisition
    techniques, repetition, inversion = acquisition.techniques, acquisition.repetition, acquisition.inversion
    if is_uniform(series):
        return T1.name
    if inversion > 1600:
        return "inversion"  # one of the two images that MP2RAGE's T1 is computed from
    if inversion and repetition >= 4000:  # at 7 T a plain MPRAGE is repeated as slowly as an MP2RAGE
        return T1.name if re.search("mp ?rage", words_in(series.description)) else "inversion"
    if inversion >= 300:
        return T1.name
    if acquisition.angiography:
        return "angio"
    is_steep_t1 = by_description == T1.name and acquisition.flip_angle >= 25 and repetition < 60  # as at a low field
    if acquisition.echo >= 13 and not is_steep_t1:
        return "t2star" if by_description in ANATOMICAL else None
    is_unspoiled = "SS" in techniques and techniques.isdisjoint({"SP", "MP", "IR"})
    # GE calls its spoiled scans a steady state too, but their flip angles are small.
    is_steep = acquisition.flip_angle >= 30 and 0 < repetition < 12 and "SP" not in techniques
    if is_steep or (is_unspoiled and not 0 < acquisition.flip_angle < 30):
        return "balanced" if by_description in ANATOMICAL and repetition < 15 else None
    return T1.name if by_description is None and not techniques.isdisjoint({"MP", "IR"}) else None


def _of_spin_echo(acquisition: Acquisition, by_description: str | None) -> str | None:
    """It also judges a series that does not name its technique, or calls it a research mode."""
    echo, repetition, inversion = acquisition.echo, acquisition.repetition, acquisition.inversion
    if inversion >= 1500:
        return "flair" if echo >= 60 else None
    if inversion >= 300:
        return T1.name if 0 < echo < 40 else None
    if not (echo and repetition) or ("IR" in acquisition.techniques and not inversion):
        return None
    if echo >= 60 and repetition >= 1000:
        return "flair" if by_description == "flair" else T2.name  # some scanners leave out a FLAIR's inversion time
    if echo < 40 and not inversion:
        return T1.name if 200 < repetition < 1000 else "pd" if repetition > 2500 else None
    return None


def is_survey(series: Series) -> bool:
    named = re.search(SURVEY, text := words_in(series.description)) and "stereota" not in text  # a surgeon's fine T1
    return series.slices < FEWEST_SLICES or "LOCALIZER" in series.kinds or bool(named)


def is_magnitude(series: Series) -> bool:
    return NOT_MAGNITUDE.isdisjoint(series.kinds[2:])


def is_uniform(series: Series) -> bool:
    """Whether it is the T1-weighted image that MP2RAGE computes from its two inversions."""
    return "UNI" in series.kinds or bool(re.search(r"\buni(t1|den|form)?\b", words_in(series.description)))


def is_described_before_contrast(series: Series) -> bool:
    return bool(re.search(BEFORE_CONTRAST, words_in(series.description)))


def is_described_after_contrast(series: Series) -> bool:
    return bool(re.search(AFTER_CONTRAST, re.sub(BEFORE_CONTRAST, "", words_in(series.description))))


def has_contrast(series: Series) -> bool:
    return series.acquisition.contrast_agent or is_described_after_contrast(series)
