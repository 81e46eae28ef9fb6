"""All in a folder that no case uses, with the reason, and whether a patient is left out with it."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fedpipeline.datasets.cases import Case, folder_name, naming_parts
from fedpipeline.datasets.file_names import (
    LABEL,
    LABEL_FOLDERS,
    LABEL_WORDS,
    NO_SCAN_WORDS,
    T1_WORDS,
    Naming,
    before,
    names_another_sequence,
    person_in,
    stem,
)
from fedpipeline.datasets.listing import OTHER_ARCHIVES, Listing, Unread
from fedpipeline.datasets.series_kinds import has_contrast, is_magnitude, is_survey, sequence_of_series
from fedpipeline.io.annotations import tag_of
from fedpipeline.io.archives import ZippedFile
from fedpipeline.io.dicom_dir import is_dicomdir
from fedpipeline.io.dicom_series import Series
from fedpipeline.io.volume import Source, image_suffix, path_of
from fedpipeline.tasks import Task
from fedpipeline.tasks.sequences import SEPARATORS, SEQUENCES

# Files that describe images, and the others that `segment` writes beside its masks.
COMPANIONS = r"\.(json|bvals?|bvecs?|tsv|ya?ml)$|_dseg\.png$|^volumes.*\.csv$|^SIMULATED\.txt$"
SCAN_WORDS = "|".join(
    [
        T1_WORDS,
        *(kind.spellings for kind in SEQUENCES),
        r"ax|axial|sag|cor|tra|[23]d|t?se|dicom|export|anat\w*|struct\w*|highres\d*|head|func|rest(ing)?",
    ]
)
SUBJECT_NUMBER = r"(sub|subj|subject|pat|patient|case|p)[-_ ]?\d+"
MOST_NAMED = 3  # files of one folder that are left out for one reason


@dataclass(frozen=True)
class Unused:
    """A file, a folder or a DICOM series that is not used. `patient` is the name of one who has no other case."""

    path: Path
    what: str
    reason: str
    patient: str | None = None

    def __str__(self) -> str:
        return f"{self.what} is not used: {self.reason}"


def unused_in(folder: Path, task: Task, listing: Listing, cases: Sequence[Case]) -> list[Unused]:
    """What the `cases` that were found in the `listing` of a folder leave out. Labels and masks are not listed."""
    patients = _Patients(folder, [case for case in cases if case.scanned(task)])
    groups = defaultdict(list)
    for each in (*_unused_images(folder, task, listing, cases), *listing.unread):
        if each.path != folder and not re.search(COMPANIONS, each.path.name):
            groups[patients.place_of(each.path), each.reason, patients.left_out_with(each)].append(each.path)
    unused = list(_unused_series(listing, cases))
    for (place, reason, patient), paths in groups.items():
        if len(paths) <= MOST_NAMED:
            unused += [Unused(path, str(path), reason, patient) for path in paths]
        else:
            what = f"each of {len(paths)} files in {place}, such as {paths[0].relative_to(place)},"
            unused.append(Unused(paths[0], what, reason, patient))
    return unused


def _unused_images(folder: Path, task: Task, listing: Listing, cases: Sequence[Case]) -> Iterator[Unread]:
    sources = (each for case in cases for role in case.files.values() for each in role)
    used, read = set(map(path_of, sources)), ", ".join([*task.channels, *task.stand_ins])
    naming = Naming(task, [path.relative_to(folder) for path in listing.images])
    for path in (path for path in listing.images if path not in used and not tag_of(path)):
        role, _ = naming.read(relative := path.relative_to(folder)) or ("", "")
        in_labels = not LABEL_FOLDERS.isdisjoint(part.lower() for part in relative.parent.parts)
        if role.startswith(LABEL) or in_labels or before(f"{LABEL_WORDS}|{NO_SCAN_WORDS}", stem(path)) is not None:
            continue
        if role:
            yield Unread(path, "another scan of its case fits better.", may_be_scan=False)
        elif all(names_another_sequence(path, channel) for channel in task.channels):
            yield Unread(path, f"it is named as another sequence than {read}. {task.hint}")
        else:
            wanted = ", ".join(pattern or f"*_{name}.nii.gz" for name, pattern in task.channels.items())
            yield Unread(path, f"its name is not like {wanted}. If it is such a scan, rename it.")


def _unused_series(listing: Listing, cases: Sequence[Case]) -> Iterator[Unused]:
    """A case that fails lists its own series."""
    used = [each for case in cases for role in case.files.values() for each in role if isinstance(each, Series)]
    used += [each.baseline for each in used if each.baseline]
    taken, studies = {(each.study, each.path, each.handle) for each in used}, {each.study for each in used}
    for each in (each for each in listing.series if (each.study, each.path, each.handle) not in taken):
        if each.modality != "MR":
            reason = "it is no MR volume."
        elif is_survey(each):
            reason = "it is a localiser, or has too few slices."
        elif each.study not in studies:
            reason = "its case is read from an image file, from another copy, or from a visit that has all it needs."
        elif not is_magnitude(each):
            reason = "it is no magnitude image."
        else:
            agent = ", after contrast agent" if has_contrast(each) else ""
            reason = f"another series is taken. This one's sequence is {sequence_of_series(each) or 'unknown'}{agent}."
        yield Unused(each.path, str(each), reason)


class _Patients:
    """Whose a file is, by the folders and the names of the cases that have a scan."""

    def __init__(self, root: Path, cases: Sequence[Case]) -> None:
        self.root = root
        self.names = {person_in(case.name).casefold() for case in cases}
        self.cases_under = Counter[Path]()
        self.named_in_files: set[Path] = set()  # the folders whose scans' own names tell their subjects apart
        self.scan_folders: set[Path] = set()
        self.in_zips: dict[Path, set[str]] = defaultdict(set)  # the names of the folders that hold its cases' scans
        for case in cases:
            scans = [each for role, sources in case.files.items() if not role.startswith(LABEL) for each in sources]
            for zipped in (each for each in map(path_of, scans) if isinstance(each, ZippedFile)):
                self.in_zips[zipped.archive].update(zipped.relative_to(zipped.archive).parts[:-1])
            folders = set(map(_folder_of, scans))
            self.scan_folders |= folders
            self.cases_under.update({above for each in folders for above in (each, *each.parents)})
            # A name without any word for a scan, such as `alice.nii`, is a subject's only at the top of a batch.
            files = [each for each in scans if isinstance(each, Path) and _subject(each)]
            self.named_in_files |= {
                each.parent for each in files if each.parent == root or _subject(each) != stem(each)
            }
        self.shapes = {_shape(name) for name in self.names if re.search(r"\d", name)}

    def place_of(self, path: Path) -> Path:
        """Where a file is listed: in its zip, in the highest folder above it that holds no scan, or in its own."""
        if isinstance(path, ZippedFile):
            return path.archive
        bare = [above for above in path.parents if self.root in above.parents and not self.cases_under[above]]
        return bare[-1] if bare else path.parent

    def left_out_with(self, unread: Unread) -> str | None:
        """The name of the patient whom a file or a folder may belong to, unless that patient has a case."""
        path = unread.path
        if is_dicomdir(path):
            return f"{folder_name(path.parent)}_DICOMDIR" if unread.may_be_scan else None
        if isinstance(path, ZippedFile):
            if self.cases_under[path.archive.with_suffix("")]:
                # An image or an archive in it is another patient's if it is numbered as the folder of a case is.
                if not (image_suffix(path) or path.suffix.lower() in OTHER_ARCHIVES):
                    return None
                inner = self.in_zips[path.archive]
                names = (*path.relative_to(path.archive).parts[:-1], _subject(path))
                shapes = {_shape(name) for name in inner if re.search(r"\d", name)}
                return next((name for name in names if name not in inner and _shape(name) in shapes), None)
            path = path.archive
        folders = [each for each in (*path.parents[::-1], path) if self.root in each.parents and each.is_dir()]
        bare = [each for each in folders if not self.cases_under[each] and naming_parts(Path(each.name))]
        subject = "" if path.is_dir() or _is_slice_name(path) else _subject(path)
        if any(person_in(name).casefold() in self.names for name in (subject, *(each.name for each in bare))):
            return None
        # A name that is numbered as the cases are is a patient's, whatever it holds.
        for name in (*(each.name for each in bare), subject if unread.may_be_scan or path.is_dir() else ""):
            if _shape(person_in(name).casefold()) in self.shapes:
                return name
        if not unread.may_be_scan:
            return None
        if path.parent == self.root and re.fullmatch(SUBJECT_NUMBER, subject, re.IGNORECASE):
            return subject
        nearest = next((each for each in folders[::-1] if self.cases_under[each]), self.root)
        is_one_patients = self.cases_under[nearest] == 1 and folder_name(nearest).casefold() in self.names
        if is_one_patients or (nearest != self.root and self._is_patients_folder(nearest)):
            return None
        if bare:
            return bare[0].name
        if not self.cases_under[self.root]:
            return subject or folder_name(path.parent)
        # Beside one scan whose name tells no subject, such as `mprage_sag.nii`, another name does not either.
        beside_one = path.parent in self.scan_folders - self.named_in_files and self.cases_under[nearest] == 1
        return None if beside_one and image_suffix(path) else subject or None

    def _is_patients_folder(self, folder: Path) -> bool:
        """Whether it is named as a case is, or holds one case whose files name no subject."""
        if any(person_in(part).casefold() in self.names for part in folder.relative_to(self.root).parts):
            return True
        return self.cases_under[folder] == 1 and not any(
            folder in (each, *each.parents) for each in self.named_in_files
        )


def _folder_of(scan: Source) -> Path:
    return scan.folder if isinstance(scan, Series) else path_of(scan).parent


def _is_slice_name(path: Path) -> bool:
    return path.suffix.lower() in ("", ".dcm", ".ima") or path.suffix[1:].isdigit()


def _subject(path: Path) -> str:
    """What is left of a file's name without its suffixes and the words for a scan."""
    text = stem(path) if stem(path) != path.name else re.sub(r"(\.tar|\.nii)?\.\w+$", "", path.name)
    text = text.partition("_")[0] if text.startswith("sub-") else text
    return (text if (rest := before(SCAN_WORDS, text)) is None else rest).strip(SEPARATORS)


def _shape(name: str) -> str:
    return re.sub(r"\d+", "0", name)
