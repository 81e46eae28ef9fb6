"""Choosing, among the series of a DICOM study, those that a task reads."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from fedpipeline.datasets.series_kinds import (
    has_contrast,
    is_described_after_contrast,
    is_described_before_contrast,
    is_magnitude,
    is_survey,
    is_uniform,
    sequence_of_series,
    words_in,
)
from fedpipeline.io.dicom_pixels import are_copies
from fedpipeline.io.dicom_series import Series
from fedpipeline.io.diffusion import MOST_BASELINE_B, USUAL_B, distance_from_usual
from fedpipeline.tasks import Task
from fedpipeline.tasks.sequences import ADC, DWI, T1, T1_WITH_CONTRAST, T2, kind_of

UNFIT = "unfit"  # the role of all series of a study that lacks one for a channel
PART_OF_DWI = ("b0", "b1000", "trace")  # channels that are told apart by their b-values


def by_role(series: Sequence[Series], task: Task, wanted: str | None = None) -> dict[str, list[Series]]:
    """The series of one study that fit each channel best.

    `wanted` lists numbers or parts of descriptions, between commas. Each may name its channel, as `adc=7` does.
    """
    scans = [each for each in series if each.modality == "MR"]
    usable, roles = [each for each in scans if not is_survey(each)], {}
    choices = {channel: _asked_for(scans, channel, task, wanted) for channel in task.channels} if wanted else {}
    asked = {channel: choice for channel, choice in choices.items() if choice is not None}
    for channel, pattern in task.channels.items():
        if channel in asked:
            # A DWI that is asked for as the ADC is what that is computed from.
            fitting = [each for each in asked[channel] if not (kind_of(channel) is ADC and _is_raw_dwi(each))]
        else:
            fitting = _fitting(usable, channel, pattern, task)
            unnamed = [each for each in usable if _sequence(each, task) is None] if len(task.channels) == 1 else []
            if fitting and not pattern and kind_of(channel) is T1 and all(map(has_contrast, fitting)):
                fitting += [each for each in unnamed if _is_earlier_run(each, fitting)]
                # Anonymising often blanks the description. Beside a scan with contrast, such a series needs a choice.
                if all(map(has_contrast, fitting)) and not all(map(has_contrast, unnamed)):
                    return {channel: fitting + unnamed}
            fitting = fitting or unnamed
            for stand_in in () if pattern else task.stand_ins:
                fitting = fitting or _fitting(usable, stand_in, None, task)
        if fitting:
            roles[channel] = _best(fitting)
    for channel in (name for name in task.channels if name not in roles and kind_of(name) is ADC):
        weighted = [each for each in usable if sequence_of_series(each) == DWI.name]
        chosen = next((each for name, each in roles.items() if kind_of(name) is DWI), [])
        if channel in asked:
            computed = _computed_adcs(asked[channel], weighted)
        else:
            computed = _computed_adcs(chosen, weighted) or _computed_adcs(weighted, weighted)
        if computed:
            roles[channel] = _best(computed)
    return roles if len(roles) == len(task.channels) else roles | {UNFIT: list(series)}


def stand_in_described(series: Series, task: Task) -> str | None:
    """The one of the task's `stand_ins` that a series is, if any."""
    name = _sequence(series, task)
    name = T1_WITH_CONTRAST.name if name == T1.name and has_contrast(series) else name
    return name if name in task.stand_ins else None


def _asked_for(scans: Sequence[Series], channel: str, task: Task, wanted: str) -> list[Series] | None:
    """What `wanted` chooses for a channel, or None if it leaves the channel open."""
    own, general = [], []
    for word in map(str.strip, wanted.split(",")):
        name, _, choice = word.partition("=")
        if name.strip() not in task.channels or not choice:
            general.append(word)
        elif name.strip() == channel:
            own.append(choice.strip())
    chosen = [each for each in scans if any(_is(each, word) for word in own or general)]
    if own or len(task.channels) == 1 or (general and not chosen):
        return chosen
    return _fitting(chosen, channel, task.channels[channel], task) or None


def _is(series: Series, word: str) -> bool:
    if re.fullmatch(r"\d+(\.\d+)?", word):
        return word in (series.number, series.handle)
    return word.lower() in series.description.lower()


def _fitting(series: Sequence[Series], channel: str, pattern: str | None, task: Task) -> list[Series]:
    def matches(each: Series, pattern: str) -> bool:
        return fnmatchcase(each.description.lower(), pattern.lower()) or each.description == pattern

    if matching := [each for each in series if pattern and matches(each, pattern)]:
        return matching
    if (name := _sequence_name(channel)) in PART_OF_DWI:
        low, high = {"b0": (0, MOST_BASELINE_B), "b1000": (900, 1100)}.get(name, (MOST_BASELINE_B + 1, np.inf))
        weighted = [each for each in series if sequence_of_series(each) == DWI.name]
        if any(each.b_value for each in weighted):
            return [each for each in weighted if low <= each.b_value <= high]
    fitting = [each for each in series if _sequence(each, task) == name and is_magnitude(each)]
    if name == DWI.name:  # the b=0 half of a series is no DWI, even where the other half is unusable
        weighted_series = {each.number for each in series if each.b_value > MOST_BASELINE_B}
        unknown = [each for each in fitting if each.number not in weighted_series and not _is_baseline(each)]
        return [each for each in fitting if each.b_value > MOST_BASELINE_B or each in unknown]
    return fitting


def _best(fitting: Sequence[Series]) -> list[Series]:
    """Each preference counts only among those that the earlier ones leave."""
    best = list(fitting)
    preferences: list[Callable[[Series], Any]] = [
        is_magnitude,
        lambda each: not each.acquisition.contrast_agent,
        lambda each: not is_described_after_contrast(each),
        is_uniform,
    ]
    for preference in preferences:
        best = _preferred(best, preference)
    if all(sequence_of_series(each) == DWI.name for each in best):
        nearest = min(map(_b_value, best), key=distance_from_usual)
        best = _preferred([each for each in best if _b_value(each) == nearest], _is_trace)
    acquired = [each for each in best if "ORIGINAL" in each.kinds or _is_combined(each)]
    most = max(each.slices for each in best)
    best = acquired if any(each.slices >= most / 2 for each in acquired) else best
    if all(sequence_of_series(each) == T1.name for each in best):  # a 3-D scan wins over a stack of thick slices
        most = max(each.slices for each in best)
        best = [each for each in best if each.slices > most / 3]
    for preference in (_is_combined, _is_normalised, _is_not_a_plain_copy):
        best = _preferred(best, preference)
    return _without_copies(_of_best_echo(best))


def _preferred(series: list[Series], preference: Callable[[Series], Any]) -> list[Series]:
    return [each for each in series if preference(each)] or series


def _b_value(series: Series) -> float:
    """By its tags, or else by its description. A trace that says nothing of it has the usual one."""
    if series.b_value or series.part:
        return series.b_value
    described = _described_b_value(series)
    return USUAL_B if described is None and _is_trace(series) else described or 0


def _is_raw_dwi(series: Series) -> bool:
    return series.in_dwi and sequence_of_series(series) == DWI.name


def _is_baseline(series: Series) -> bool:
    """Whether a diffusion series is known to be unweighted. One whose b-value is unknown may be a trace."""
    if series.b_value > MOST_BASELINE_B:
        return False
    if (described := _described_b_value(series)) is not None:
        return described <= MOST_BASELINE_B
    return series.acquisition.states_b_value and "ORIGINAL" in series.kinds and not _is_trace(series)


def _is_trace(series: Series) -> bool:
    return series.is_trace or bool(re.search(r"trace(w|$)|\biso", words_in(series.description)))


def _is_combined(series: Series) -> bool:
    """Whether the scanner has combined a scan's echoes, or freed MP2RAGE's image of its noisy background."""
    return bool(re.search(r"\b(rms|den|uniden)\b", words_in(series.description)))


def _is_normalised(series: Series) -> bool:
    """Whether the scanner has evened out the coil's shading."""
    return "NORM" in series.kinds or bool(re.match(r"(pu|sc)\b", words_in(series.description)))


def _is_not_a_plain_copy(series: Series) -> bool:
    """Beside a corrected scan, Siemens keeps one whose name ends in ND, and GE one whose name starts with ORIG."""
    return not re.search(r"^orig\b|\bnd$", words_in(series.description))


def _of_best_echo(series: list[Series]) -> list[Series]:
    """Of the echoes of one scan, a T2's is the last, and any other's the first."""

    def is_best(one: Series) -> bool:
        echoes = [each.acquisition.echo for each in series if _are_of_one_scan(each, one)]
        return one.acquisition.echo == (max if sequence_of_series(one) == T2.name else min)(echoes)

    return list(filter(is_best, series))


def _are_of_one_scan(one: Series, other: Series) -> bool:
    same_name = one.number == other.number or one.description == other.description
    return same_name and _same_places(one, other)


def _same_places(one: Series, other: Series) -> bool:
    if (one.size, one.slices) != (other.size, other.slices):
        return False
    ends = [[(*frame.position, *frame.axes) for frame in (each.frames[0], each.frames[-1])] for each in (one, other)]
    return bool(np.allclose(ends[0], ends[1], atol=0.1))


def _without_copies(series: list[Series]) -> list[Series]:
    """An archive may give a series new UIDs each time that it exports it."""
    kept: list[Series] = []
    for each in series:
        if not any(other.number == each.number and are_copies(other, each) for other in kept):
            kept.append(each)
    return kept


def _is_earlier_run(series: Series, after_contrast: Sequence[Series]) -> bool:
    """Whether a series that is of no known sequence is the same scan as one of these, but before contrast agent."""
    plain = replace(series.acquisition, contrast_agent=True)
    repeats = any(plain == each.acquisition and plain.echo and _same_places(series, each) for each in after_contrast)
    return not has_contrast(series) and (repeats or is_described_before_contrast(series))


def _computed_adcs(dwis: Sequence[Series], weighted: Sequence[Series]) -> list[Series]:
    """An ADC map for each of the `dwis` that has a baseline among the `weighted`: in its own series, or else in any."""
    adcs = []
    for dwi in (each for each in dwis if each.b_value > MOST_BASELINE_B):
        lows = [each for each in weighted if each.b_value <= MOST_BASELINE_B and _same_places(each, dwi)]
        own = [each for each in lows if each.number == dwi.number]
        others = [each for each in lows if _is_baseline(each) and each.acquisition.echo == dwi.acquisition.echo]
        if known := _preferred(own or others, is_magnitude):
            adcs.append(replace(dwi, baseline=min(known, key=lambda each: each.b_value), unit=""))
    return adcs


def _described_b_value(series: Series) -> float | None:
    """The b-value in a description such as "DWI b1000", unless it lists several."""
    stated = re.findall(r"\bb ?(\d+)\b(?! \d)", words_in(series.description))
    return float(stated[0]) if len(stated) == 1 else None


def _sequence_name(channel: str) -> str:
    return kind.name if (kind := kind_of(channel)) else channel.lower()


def _sequence(series: Series, task: Task) -> str | None:
    """The name of the sequence that a series is, or None if nothing says.

    A channel that the table of sequences has no words for is found by its own name.
    """
    text, kinds = words_in(series.description), {name: kind_of(name) for name in task.channels}
    for name, kind in kinds.items():
        if not (kind and kind.description) and re.search(rf"\b{name.lower().replace('_', ' ?')}\b", text):
            return _sequence_name(name)
    sequence = sequence_of_series(series)
    if sequence == T1.name and has_contrast(series) and T1_WITH_CONTRAST in kinds.values():
        return T1_WITH_CONTRAST.name
    return sequence if sequence or is_magnitude(series) else "fieldmap"
