"""BIDS: what the entities in a file's name say, and which scan each label belongs to."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from fedpipeline.datasets.file_names import LABEL, Named, entities_in, stem

OF_A_SCAN = ("sub", "ses", "task", "acq", "ce", "rec", "run", "echo", "flip", "inv", "mt", "part", "chunk")
# Scans that differ only in these are one acquisition, so the head lies alike in them.
OF_A_RECONSTRUCTION = ("rec", "echo", "part")
NATIVE_SPACES = ("orig", "native", "individual", "scanner", "anat", "t1w")
MANUAL = re.compile(r"manual|expert|(?<!un)corrected|(?<!un)edited|truth", re.IGNORECASE)
NORMALISED = re.compile(r"(?<!un)(?<!no)(?<!non)norm|pure|clear|scic", re.IGNORECASE)  # the vendors' words


def with_bids_entities(named: Named) -> Named:
    """Keep the scans that are worth a mask, and give each of them the best of the labels that fit it."""
    bids = [path for path, (_, subject) in sorted(named.items()) if scan_entities(subject)]
    people = _grouped(bids, lambda path: scan_entities(named[path][1])["sub"])
    kept = {path: reading for path, reading in named.items() if not scan_entities(reading[1])}
    for paths in people:
        labels = {path: named[path] for path in paths if named[path][0].startswith(LABEL)}
        scans = _originals({path: named[path] for path in paths if path not in labels}, labels)
        for visit in _grouped(scans, lambda path: entities_in(stem(path)).get("ses")):
            scans = {path: each for path, each in scans.items() if path not in visit} | _as_cases(visit, scans)
        kept |= scans | _paired(labels, scans)
    return kept


def scan_entities(name: str) -> dict[str, str]:
    """The entities of a BIDS name that describe a scan, and not what was derived from it. Any other name has none."""
    entities = entities_in(name) if name.startswith("sub-") else {}
    return {key: value for key, value in entities.items() if key in OF_A_SCAN} if "sub" in entities else {}


def acquisition_of(name: str) -> dict[str, str]:
    """The entities that all reconstructions of a scan share."""
    return {key: value for key, value in scan_entities(name).items() if key not in OF_A_RECONSTRUCTION}


def visit_of(subject: str) -> str:
    """A BIDS name's subject and session, or any other name as it is."""
    entities = scan_entities(subject)
    return f"sub-{entities['sub']}_ses-{entities.get('ses', '')}" if entities else subject


def _originals(scans: Named, labels: Named) -> Named:
    """A person's scans, but for derived ones, later echoes and those with contrast agent that no label names."""
    wanted = [scan_entities(subject) for _, subject in labels.values()]

    def is_wanted(path: Path, key: str) -> bool:
        own = scan_entities(scans[path][1])
        return any(key in each and each.items() <= own.items() for each in wanted)

    def without(path: Path, *keys: str) -> tuple[object, ...]:
        return scans[path][0], *sorted(each for each in scan_entities(scans[path][1]).items() if each[0] not in keys)

    def echo(path: Path) -> tuple[int, str]:
        number = scan_entities(scans[path][1]).get("echo", "").lstrip("0")
        return len(number), number

    def has_contrast(path: Path) -> bool:
        return not re.match("no|pre|native", scan_entities(scans[path][1]).get("ce", "no"), re.IGNORECASE)

    raw = _best(scans, lambda path: scans[path][0], lambda path: "derivatives" in path.parts)
    first_echoes = _best(raw, lambda path: without(path, "echo"), echo)
    plain = _best(raw, lambda path: (scans[path][0], visit_of(scans[path][1])), has_contrast)
    return {
        path: scans[path]
        for path in raw
        if (path in first_echoes or is_wanted(path, "echo")) and (path in plain or is_wanted(path, "ce"))
    }


def _as_cases(visit: list[Path], scans: Named) -> Named:
    """The sequences of a visit may differ in `acq-` and the like, and are still one case if each is there once."""
    roles, subjects = (set(each) for each in zip(*(scans[path] for path in visit), strict=True))
    if len(roles) > 1 and len(roles) * len(subjects) > len(visit):
        best = _best(
            visit, lambda path: (scans[path][0], *acquisition_of(scans[path][1]).items()), _reconstruction_rank
        )
        if len(best) == len(roles):
            name = visit_of(scans[best[0]][1]).removesuffix("_ses-")
            return {path: (scans[path][0], name) for path in best}
    return {path: scans[path] for path in visit}


def _paired(labels: Named, scans: Named) -> Named:
    """Each label under the name of the one scan that fits best. Of a scan's labels, a manual one replaces others."""
    paired, elsewhere = {}, set()
    for label, (role, subject) in labels.items():
        own = scan_entities(subject).items()
        fitting = [
            scan for scan in scans if own <= (scan_entities(stem(scan)) or scan_entities(scans[scan][1])).items()
        ]
        if not (alike := [scan for scan in fitting if _space_of(scan) == _space_of(label)]):
            elsewhere.add(label)
        fitting = alike or fitting
        fitting = [scan for scan in fitting if acquisition_of(scans[scan][1]) == acquisition_of(subject)] or fitting
        best = _best(fitting, lambda scan: tuple(acquisition_of(scans[scan][1]).items()), _reconstruction_rank)
        # Of those, a label and a scan that have the same description go together.
        names = {subject} & {scans[scan][1] for scan in fitting} or {scans[scan][1] for scan in best}
        paired[label] = role, names.pop() if len(names) == 1 else subject
    in_place = _best(paired, lambda label: paired[label][1], lambda label: label in elsewhere)
    kept = _best(in_place, lambda label: paired[label][1], lambda label: not MANUAL.search(label.as_posix()))
    return {label: paired[label] for label in kept}


def _space_of(path: Path) -> tuple[str, str]:
    """The template and the resolution that a file was resampled to, if any."""
    entities = entities_in(stem(path))
    space = entities.get("space", "").lower()
    return "" if space in NATIVE_SPACES else space, entities.get("res", "")


def _reconstruction_rank(path: Path) -> tuple[bool, bool, str]:
    """The lowest is that of the plain scan, and the next that of the scanner's normalised copy."""
    name = entities_in(stem(path)).get("rec", "")
    return bool(name), not NORMALISED.search(name), name


def _grouped(paths: Iterable[Path], key: Callable[[Path], object]) -> list[list[Path]]:
    groups = defaultdict(list)
    for path in paths:
        groups[key(path)].append(path)
    return list(groups.values())


def _best(paths: Iterable[Path], key: Callable[[Path], object], rank: Callable[[Path], Any]) -> list[Path]:
    """Among the paths of each `key`, all that have the lowest `rank`."""
    best = []
    for group in _grouped(paths, key):
        lowest = min(map(rank, group))
        best += [path for path in group if rank(path) == lowest]
    return best
