"""What a file's name says: its role in a case, and the subject that it belongs to."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath

from fedpipeline.errors import InputError
from fedpipeline.io.tissue_labels import drawable_classes
from fedpipeline.io.volume import without_suffix
from fedpipeline.tasks import Task
from fedpipeline.tasks.classes import class_meant
from fedpipeline.tasks.labellings import Labelling, members_of
from fedpipeline.tasks.sequences import SEPARATORS, SEQUENCES, T1, T1_WITH_CONTRAST, kind_of, spellings_of

Named = dict[Path, tuple[str, str]]  # each file's role and subject
LABEL = "label"  # the role of a map of all classes; that of one class's mask is "label:<class>"
LABEL_WORDS = "d?seg|segmentation|labels?|mask|msk|truth|gt|lesion|ot"
LABEL_FOLDERS = {"labels", "labelstr", "labelsts", "masks", "mergedlabels"}
SORTING_FOLDERS = LABEL_FOLDERS | {"images", "imagestr", "imagests", "scans", "anat", "dwi", "perf", "dicom"}
STRIPPED_WORDS = "brain|stripped|ss"
T1_WORDS = f"{T1.spellings}|image|img|scan|mri|brain|stripped"  # a file that names no sequence is taken for a T1
NO_SCAN_WORDS = "brain_?mask|probseg|defacemask"
USUAL_MASKS = "b|brain|head|csf|[cs]?gm|wm"  # values of `label-` that most pipelines write
STRUCTURES_MARK = "desc-structures"  # in the name of a mask of structures
BIDS_CONTRAST = re.compile(r"_ce-(?!no|pre|native)[^_]+(.*)_T1w$")  # a T1 after contrast agent
# BIDS's suffixes for images that no task reads under the name of a T1.
BIDS_OTHERS = re.compile(
    r"^sub-.*_(inplaneT[12]|PDT2|T1rho|T2star|FLASH|MEGRE|MESE|VFA|IRT1|MP2RAGE|MPM|MTS|MTR|MTsat|[A-Z]\w*map|[TR]B1\w+"
    r"|phase[12]?|magnitude|pet|xfm|boldref|dwiref)$"
)
BIDS_PART = re.compile(r"_part-(phase|real|imag)_(?!.*(mask|seg)$)")  # of a complex image
SPES_WRAPPING = re.compile(r"^VSD\.\w+\.XX\.O\.(?:MR_)?(\w+).*")  # the numbers differ within a case


def structures_beside(mask: Path) -> Path:
    """Where the mask of structures lies that goes with a mask of tissues."""
    return mask.with_name(
        f"{without_suffix(mask.name).removesuffix('.dcm').removesuffix('_dseg')}_{STRUCTURES_MARK}_dseg.nii.gz"
    )


def stem(path: Path) -> str:
    name = re.sub(rf"(?<![a-z])({LABEL_WORDS})\.dcm$", r"\1", path.name, flags=re.IGNORECASE)  # a DICOM SEG
    return SPES_WRAPPING.sub(r"\1", without_suffix(name))


def entities_in(name: str) -> dict[str, str]:
    """BIDS's `key-value` pairs in a name."""
    return dict(re.findall(r"(?:^|_)([a-z]+)-([^_]+)", name))


def before(words: str, text: str) -> str | None:
    """What is left of `text` without the `words` that end it, or None if none does."""
    match = re.search(rf"(?:(?:^|[{SEPARATORS}])(?:{words}))+$", text, re.IGNORECASE)
    return text[: match.start()] if match else None


def subject_in(path: Path) -> str:
    """The subject that the name of a T1 or a label gives. It is "" for a name like `t1.nii.gz`."""
    text = stem(path).replace(f"_{STRUCTURES_MARK}_", "_")
    for words in (LABEL_WORDS, T1_WORDS):
        text = text if (rest := before(words, text)) is None else rest
    return text


def names_another_sequence(path: Path, channel: str) -> bool:
    """Whether the name ends in a known sequence other than `channel`, as `01_T2w_brain.nii.gz` does for a T1."""
    text = before(STRIPPED_WORDS, stem(path)) or stem(path)
    if before(channel_words(channel), text) is not None:
        return bool(BIDS_PART.search(text))
    if BIDS_OTHERS.search(text):
        return True
    others = [kind.spellings for kind in SEQUENCES if kind is not kind_of(channel)]
    return before("|".join([NO_SCAN_WORDS, *others]), text) is not None


def stand_in_named(path: Path, task: Task) -> tuple[str, str] | None:
    """The one of the task's `stand_ins` that a file is named as, and the subject."""
    text = before(STRIPPED_WORDS, stem(path)) or stem(path)
    text = BIDS_CONTRAST.sub(rf"\1_{T1_WITH_CONTRAST.name}", text)
    if before(T1.spellings, before("flair", text) or "") is not None:  # a "T1 FLAIR" is a T1
        return (T1.name, subject_in(path.with_name(before("flair", text) or ""))) if task.stand_ins else None
    found = ((name, before(channel_words(name), text)) for name in task.stand_ins)
    return next(((name, subject) for name, subject in found if subject is not None), None)


def channel_words(channel: str, channels: Iterable[str] = ()) -> str:
    """A regular expression for a channel's names: all of its sequence's, unless another of `channels` shares that."""
    kind = kind_of(channel)
    if kind is None or any(other != channel and kind_of(other) is kind for other in channels):
        return spellings_of(channel)
    return kind.spellings


def person_in(case: str) -> str:
    """A case's name without its session, visit or run, and without all that follows a BIDS name's subject."""
    case = re.sub(r"((?:^|_)sub-[^_]+)_[a-z]+-.*|_(?:rec|ce|echo|part|desc|space)-.*", r"\1", case)
    case = re.sub(r"^(sub-[^_]+)_(?:T1w|T2w|FLAIR|UNIT1|acq|rec|desc)$", r"\1", case)
    return re.sub(r"[-_](ses|session|visit|run|acq)([-_]\w|\d).*", "", case, flags=re.IGNORECASE)


def masked_classes(roles: Iterable[str], task: Task, labelling: Labelling | None) -> list[str]:
    """The classes that a case with files of these roles needs a mask for: those that its site draws."""
    tissues = [each.name for each in task.tissue_classes]
    masked = [role.partition(":")[2] for role in roles if role.startswith(f"{LABEL}:")]
    # Labels of structures may draw any few of them, or else the three tissues.
    usual = (tissues if set(masked) <= set(tissues) else masked) if task.tissues else task.classes
    drawn = {name for key in labelling or usual for name in members_of(key)}
    return [name for name in dict.fromkeys([*task.classes, *tissues]) if name in drawn]


class Naming:
    """Reads the names of `files`, relative to their site.

    A pattern that fits none of them is an error if `strict`, and otherwise gives way to the usual names.
    """

    def __init__(self, task: Task, files: Sequence[Path], *, strict: bool = False) -> None:
        labels = (
            {f"{LABEL}:{k}": v for k, v in task.label.items()}
            if isinstance(task.label, Mapping)
            else {LABEL: task.label}
        )
        patterns = {role: _compiled(pattern) for role, pattern in {**labels, **task.channels}.items() if pattern}
        self.task = task
        # Of the two masks that `segment` writes, that of the tissues is the label. It is the one that users correct.
        self.second_masks = {
            structures_beside(path) for path in files if _is_named_as_label(path) and STRUCTURES_MARK not in path.name
        }
        self.known = drawable_classes(task)
        self.label_entities = {entities_in(stem(path)).get("label", "") for path in files if _is_named_as_label(path)}
        self.fixed_masks = self._masks_of_fixed_classes(files) if task.fixed_classes else {}
        own = [] if task.fixed_classes else sorted(task.classes, key=len, reverse=True)
        self.mask_words = {name: spellings_of(name) for name in own}
        self.reads_contrast = T1_WITH_CONTRAST in map(kind_of, task.channels)
        self.words = {name: channel_words(name, task.channels) for name in sorted(task.channels, key=len, reverse=True)}
        # With one class, a file that is named after it may be a crop around it, unless nothing else can be the label.
        self.has_masks = any(self._class_ending(subject_in(path)) for path in files) and (
            len(task.classes) > 1 or not any(map(_is_named_as_label, files))
        )
        # A lone channel is any image that names no other sequence, if it is a T1 or no file carries its name.
        self.takes_any_name = len(task.channels) == 1 and (
            kind_of(next(iter(task.channels))) is T1 or not any(map(self._by_channel_name, files))
        )
        self.patterns = {role: p for role, p in patterns.items() if any(p.search(f.as_posix()) for f in files)}
        if strict and (unused := [role for role in patterns if role not in self.patterns]):
            pattern = {**labels, **task.channels}[unused[0]]
            raise InputError(f"no image matches {pattern}, the pattern for {unused[0]}. Check it, and its suffix.")

    def read(self, path: Path) -> tuple[str, str] | None:
        """The role and the subject, or None for a file that the task has no use for.

        A sequence that may stand in for a channel has the role "<channel>:<sequence>".
        """
        if stem(path).endswith("_probseg"):  # a loose pattern must not take `segment`'s output for a scan
            return None
        for role, pattern in self.patterns.items():
            if path in self.second_masks and STRUCTURES_MARK not in pattern.pattern.replace("\\", ""):
                continue
            if match := pattern.search(path.as_posix()):
                subject = match[1] if pattern.groups and not SPES_WRAPPING.match(path.name) else ""
                return role, without_suffix(subject).strip(SEPARATORS)
        if path in self.second_masks or BIDS_PART.search(stem(path)):
            return None
        if path in self.fixed_masks:
            named = self.fixed_masks[path]
        elif "label" in entities_in(stem(path)) and before("mask|d?seg|roi", stem(path)) is not None:
            named = self._by_label_entity(path)
        else:
            named = self._as_label(path) or self._as_channel(path)
        taken = {role.partition(":")[0] for role in self.patterns}
        return named if named and named[0].partition(":")[0] not in taken else None

    def _by_label_entity(self, path: Path) -> tuple[str, str] | None:
        """BIDS's mask of one class, such as `sub-01_label-GM_mask` or `sub-01_hemi-L_label-caudate_mask`."""
        entities = entities_in(stem(path))
        subject = re.sub(r"(^|_)(label|hemi)-[^_]+", "", stem(path)).rpartition("_")[0]
        if name := class_meant(f"{entities.get('hemi', '')} {entities['label']}".strip(), self.known):
            # A label map names no class, so with one class both kinds of file compete for the same role.
            return (f"{LABEL}:{name}" if len(self.known) > 1 or self.has_masks else LABEL), subject
        # It may be the only class under another name, or a map of several. Otherwise it marks what this task does not.
        is_only_class = len(self.known) == 1 and self.label_entities - {""} <= {entities["label"]}
        if is_only_class and re.fullmatch(USUAL_MASKS, entities["label"], re.IGNORECASE):
            return None
        return self._as_label(path) if is_only_class or stem(path).endswith("seg") else None

    def _masks_of_fixed_classes(self, files: Sequence[Path]) -> dict[Path, tuple[str, str] | None]:
        """The files that are named after tissues or structures, as `01_GM.nii.gz` is, with their readings.

        One alone may be a scan with a person's initials. Beside a label map they are some tool's maps, and not read.
        """
        sets: dict[tuple[Path, str], dict[Path, str]] = defaultdict(dict)
        maps = []
        for path in files:
            if ending := _class_that_ends(stem(path), self.known):
                sets[path.parent, ending[1]][path] = ending[0]
            elif _is_named_as_label(path) and before("brain[-_]?mask", stem(path)) is None:
                maps.append((path.parent, subject_in(path)))
        folders, subjects = {folder for folder, _ in maps}, {subject for _, subject in maps if subject}
        readings: dict[Path, tuple[str, str] | None] = {}
        for (folder, subject), masks in sets.items():
            if len(set(masks.values())) > 1 or (len(self.task.classes) == 1 and all(map(_is_named_as_label, masks))):
                beside = {(folder, subject), (folder, "")} & set(maps) or (
                    not subject and {folder, folder.parent} & folders
                )
                has_map = beside or (subject in subjects and not subject.startswith("sub-"))
                readings |= {path: None if has_map else (f"{LABEL}:{name}", subject) for path, name in masks.items()}
        return readings

    def _as_label(self, path: Path) -> tuple[str, str] | None:
        text, folders = stem(path), {folder.lower() for folder in path.parent.parts}
        if before("brain[-_]?mask", text) is not None:
            return None
        subject = subject_in(path)
        for name in (name for name in self.mask_words if f"{name}label".lower() in folders):
            return f"{LABEL}:{name}", self._class_ending(subject).get(name, "")
        in_class_folder = path.parent.parent.name.lower() in LABEL_FOLDERS and len(self.known) > 1
        if in_class_folder and subject and (meant := class_meant(path.parent.name, self.known)):
            return f"{LABEL}:{meant}", subject
        # A class may itself be a label's word, as `lesion` is.
        for name, rest in (self._class_ending(subject) or self._class_ending(text) if self.has_masks else {}).items():
            return f"{LABEL}:{name}", rest
        if _is_named_as_label(path):
            without_channel = before("|".join(self.words.values()), subject) if self.words else None
            return LABEL, subject if without_channel is None else without_channel
        return None

    def _class_ending(self, text: str) -> dict[str, str]:
        """What is left of `text` without each class's name that ends it, the longest name first."""
        letters = re.sub(f"[{SEPARATORS}]", "", text).lower()
        # The quick test spares a task of many classes their patterns.
        likely = (name for name in self.mask_words if letters.endswith(name.replace("_", "").lower()))
        found = {name: rest for name in likely if (rest := before(self.mask_words[name], text)) is not None}
        if not found and len(self.mask_words) > 1 and (worded := _class_that_ends(text, list(self.mask_words))):
            return dict([worded])
        return found

    def _as_channel(self, path: Path) -> tuple[str, str] | None:
        if not self.takes_any_name:
            return self._by_channel_name(path)
        [channel] = self.task.channels
        if stand_in := stand_in_named(path, self.task):
            return f"{channel}:{stand_in[0]}", stand_in[1]
        return None if names_another_sequence(path, channel) else (channel, subject_in(path))

    def _by_channel_name(self, path: Path) -> tuple[str, str] | None:
        """Longer names are tried first, so that `z_adc` is not taken for `adc`."""
        whole = stem(path)
        if self.reads_contrast:
            whole = BIDS_CONTRAST.sub(rf"\1_{T1_WITH_CONTRAST.name}", whole)
        for name, words in self.words.items():
            for text in (whole, before(STRIPPED_WORDS, whole) or ""):
                if (rest := before(words, text)) is not None:
                    return name, rest
        return None


def _class_that_ends(text: str, classes: Sequence[str]) -> tuple[str, str] | None:
    """The class whose name or synonym ends `text`, but for a word such as `mask`, and the subject before it."""
    text = text if (rest := before(LABEL_WORDS, text)) is None else rest
    starts = [0, *(cut.end() for cut in re.finditer(f"[{SEPARATORS}]", text))]
    for start in starts[-4:]:
        if name := class_meant(text[start:], classes):
            subject = text[:start].rstrip(SEPARATORS)
            return name, subject if (rest := before(LABEL_WORDS, subject)) is None else rest
    return None


def _is_named_as_label(path: Path) -> bool:
    in_folder = not LABEL_FOLDERS.isdisjoint(folder.lower() for folder in path.parent.parts)
    return in_folder or before(LABEL_WORDS, stem(path)) is not None


def _compiled(pattern: str) -> re.Pattern[str]:
    """A glob that may match at any depth. The first `*` of its file name stands for the subject."""
    *folders, name = (
        re.escape(part).replace(r"\?", "[^/]") for part in PurePosixPath(pattern.replace("\\", "/")).parts
    )
    parents = "".join("(?:.*/)?" if f == r"\*\*" else f.replace(r"\*", "[^/]*") + "/" for f in folders)
    name = name.replace(r"\*", "([^/]*)", 1).replace(r"\*", "[^/]*")
    return re.compile(f"(?:^|/){parents}{name}$", re.IGNORECASE)
