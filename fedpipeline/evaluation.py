"""`evaluate`: score masks against the truth."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from nibabel.filebasedimages import FileBasedImage

from fedpipeline.datasets.bids import acquisition_of
from fedpipeline.datasets.cases import Case, case_name
from fedpipeline.datasets.cohort import site_labelling
from fedpipeline.datasets.file_names import LABEL, STRUCTURES_MARK, before, stem, structures_beside
from fedpipeline.datasets.grouping import find_cases
from fedpipeline.datasets.listing import Listing
from fedpipeline.errors import InputError, UsageError
from fedpipeline.io.label_grids import grid_around
from fedpipeline.io.labels import Label, LabelFiles, classes_of, names_in, read_label
from fedpipeline.io.segmentations import Layer
from fedpipeline.io.volume import Source, Volume, files_of, path_of, read_volume
from fedpipeline.reporting.metrics import all_scores, mean_scores
from fedpipeline.runs.federation_spec import FederationSpec
from fedpipeline.storage import AnyPath
from fedpipeline.tasks import CUSTOM, TISSUE, Task
from fedpipeline.tasks.builtin import ALL_CSF
from fedpipeline.tasks.classes import MAX_CLASSES, class_meant
from fedpipeline.tasks.labellings import merged_groups
from fedpipeline.tasks.sequences import SEQUENCES

CSF_TITLES = {True: ALL_CSF.title, False: TISSUE.title("csf")}
ClassScores = dict[str, dict[str, float]]
Masks = Path | FileBasedImage


@dataclass(frozen=True)
class Evaluation:
    """Scores by case, class and metric; their mean over cases; and what could not be scored."""

    cases: dict[str, ClassScores]
    mean: ClassScores
    failed: dict[str, str]
    not_predicted: list[str]


def evaluate(
    predictions: AnyPath | FileBasedImage, truth: AnyPath | FileBasedImage, *, classes: Sequence[str] | None = None
) -> Evaluation:
    """Score a mask against a label, or a folder of masks against the labels of the same names.

    Args:
        predictions: a mask, as a file or a nibabel image, or a folder of masks.
        truth: likewise; a site's folder; or a federation file, whose sites' labels are read as it says.
        classes: the names of the values 1, 2 and so on. By default they are those that `segment` noted in the masks.
    """
    ours, theirs = (each if isinstance(each, FileBasedImage) else Path(each) for each in (predictions, truth))
    predicted = _masks(ours, TISSUE)
    if is_federation := isinstance(theirs, Path) and theirs.suffix.lower() in (".yaml", ".yml"):
        assert isinstance(theirs, Path)
        task, true = _labels_of_federation(theirs, classes, predicted)
    else:
        task = replace(CUSTOM, classes=classes) if classes else _task_of(predicted, theirs)
        true = _masks(theirs, task)
        if classes and (noted := _noted_task(predicted.values())) and _has_among_its_classes(noted, task):
            true = {name: replace(case, values=case.values or task.usual_labels) for name, case in true.items()}
            task = noted
        unpaired = predicted.keys() - true.keys()
        true = {name if name in predicted else _paired_name(name, unpaired): case for name, case in true.items()}
    predicted = {_whole_name(case, true, predicted): case for case in predicted.values()}
    true = _with_bids_names(true, predicted)
    # A lone mask meets a lone label whatever their names, unless `segment` named it and the truth is a folder.
    named = (is_federation or _is_folder(theirs)) and isinstance(ours, Path) and ours.name.endswith("_dseg.nii.gz")
    if not _is_folder(ours) and len(true) == 1 and not named:
        true = {name: next(iter(true.values())) for name in predicted}
    cases, failed = {}, {}
    for name, case in predicted.items():
        try:
            if name not in true:
                raise InputError(f"The truth holds no label for {name}. Masks and labels are paired by name.")
            if _is_folder(ours) and ours != theirs and _files(case) == _files(true[name]):
                raise InputError(f"the only label for {name} in {truth} is the mask itself. Give the true labels.")
            cases[name] = _score(case, true[name], task)
        except InputError as error:
            failed[name] = str(error)
    titles = dict.fromkeys(title for each in cases.values() for title in each)
    mean = {title: mean_scores([each[title] for each in cases.values() if title in each]) for title in titles}
    return Evaluation(cases, mean, failed, sorted(true.keys() - predicted.keys()))


def _paired_name(label: str, unpaired: Collection[str]) -> str:
    """The case that a label is for. A mask does not say what it was made from, so `01_flair_seg` may be that of 01."""
    plain = before("|".join(kind.spellings for kind in SEQUENCES), label)
    return plain if plain and plain in unpaired else label


def _whole_name(mask: Case, true: Collection[str], predicted: Collection[str]) -> str:
    """A case's own name may end in a word such as `seg` or `scan`, which is left out of any other mask's name."""
    whole = re.sub(f"(_{STRUCTURES_MARK})?_dseg$", "", stem(path_of(_sources(mask)[0])))
    return whole if whole in true and whole not in predicted else mask.name


def _with_bids_names(true: Mapping[str, Case], predicted: Collection[str]) -> dict[str, Case]:
    """The labels under their masks' names, where BIDS's entities differ. One serves each reconstruction of its scan."""

    def fit(first: str, second: str) -> bool:
        one, other = acquisition_of(first).items(), acquisition_of(second).items()
        return one <= other or other <= one

    def by_person(names: Iterable[str]) -> dict[str | None, list[str]]:
        people = defaultdict(list)
        for name in filter(acquisition_of, names):
            people[acquisition_of(name).get("sub")].append(name)
        return people

    labels, drawn, masks = {}, by_person(true), by_person(predicted)
    for mask in (mask for mask in predicted if mask not in true):
        person = acquisition_of(mask).get("sub")
        fitting = [name for name in drawn[person] if fit(name, mask)]
        same = [name for name in fitting if acquisition_of(name) == acquisition_of(mask)]
        # A label that does not say which run or session it is for can only be that of a person's one mask.
        rivals = {str(acquisition_of(each)) for each in masks[person] for name in fitting if fit(name, each)}
        if len(same) == 1 or len(fitting) == len(rivals) == 1:
            labels[mask] = (same or fitting)[0]
    kept = {name: case for name, case in true.items() if name in predicted or name not in labels.values()}
    return kept | {mask: true[name] for mask, name in labels.items()}


def _is_folder(masks: Masks) -> bool:
    return isinstance(masks, Path) and masks.is_dir()


def _sources(case: Case) -> list[Source]:
    """A case's label map, or its mask of each class."""
    return [source for role, sources in case.files.items() if role.startswith(LABEL) for source in sources]


def _files(case: Case) -> list[Path]:
    return [path.resolve() for source in _sources(case) for path in files_of(source)]


def _masks(given: Masks, task: Task) -> dict[str, Case]:
    if isinstance(given, FileBasedImage) or given.is_file():
        return {case_name(given): Case(case_name(given), {LABEL: [given]})}
    if not given.exists():
        raise UsageError(f"{given}: no such file or folder. Check the path.")
    listing = Listing.of(given)
    masks = [case for case in find_cases(given, task, listing) if case.labelled]
    # Where no file is named as a label, as in nnU-Net's output, every image is a mask.
    cases = [] if masks else find_cases(given, TISSUE, replace(listing, series=[]))
    masks = masks or [Case(case.name, {LABEL: case.files["t1"]}, case.values) for case in cases if "t1" in case.files]
    if not masks:
        raise UsageError(f"{given} holds no mask. Give a folder of images, such as .nii.gz.")
    return {case.name: case for case in masks}


def _task_of(predicted: Mapping[str, Case], truth: Masks) -> Task:
    """What the masks' headers, segments or tables say. Otherwise they are tissue if a 3 occurs, or just numbered."""
    true, highest = _masks(truth, TISSUE), 1
    if any(LABEL not in case.files for case in predicted.values()):  # it has a mask for each tissue
        return TISSUE
    if task := _noted_task(predicted.values()) or _named_task(predicted.values(), true.values()):
        return task
    for case in [*predicted.values(), *true.values()]:
        if LABEL not in case.files:
            return TISSUE
        if (mask := _first_label([case])) is None:
            continue
        if noted := classes_of(mask):
            return noted
        if (value := int(np.max(mask.voxels))) != 255:
            highest = max(highest, value)
        if highest >= max(TISSUE.values.values()):
            return TISSUE
    return replace(CUSTOM, classes=[f"label_{value + 1}" for value in range(highest)])


def _named_task(predicted: Iterable[Case], true: Iterable[Case]) -> Task | None:
    """The classes that other tools' masks and the labels name in their segments or tables."""
    labels = [label for cases in (predicted, true) if (label := _first_label(cases))]
    try:
        named = [names for label in labels if (names := names_in(label))]
    except InputError:  # scoring names it
        return None
    if any(map(classes_of, labels)):
        return None
    if any(class_meant(name, ["gm", "wm"]) for names in named for name in names.values()):
        return TISSUE
    if len(named) < 2:  # one side's names say nothing of the other's values
        return None
    classes = [re.sub(r"\W+", "_", name).strip("_").lower() for name in named[0].values()]
    say_nothing = any(re.fullmatch(r"(segment|label)?_?\d*", name) for name in classes)
    if say_nothing or not len(classes) == len(set(classes)) <= MAX_CLASSES:
        return None
    return replace(CUSTOM, classes=classes)


def _labels_of_federation(
    file: Path, classes: Sequence[str] | None, predicted: Mapping[str, Case]
) -> tuple[Task, dict[str, Case]]:
    """The file's task, and all its sites' labelled cases, each with what its values mean."""
    spec = FederationSpec.read(file, {}, {"classes": classes and list(classes)})
    task, cases = spec.settings.model_task(), {}
    noted, usual = _noted_task(predicted.values()), None
    if noted and _has_among_its_classes(noted, task):
        usual = None if task.structure_classes else task.usual_labels
    elif noted and list(noted.classes) != list(task.classes):
        raise UsageError(f"The masks hold {list(noted.classes)}, but {file} has the classes {list(task.classes)}.")
    for site in spec.settings.sites.values():
        assert site.path
        for case in (case for case in find_cases(site.path, task) if case.labelled):
            if case.name in cases and case.name in predicted:
                raise UsageError(f"Two sites of {file} have a case {case.name}. Give a file with one of them.")
            values = site_labelling(site.path, task, site.labels) or case.values or usual
            cases[case.name] = replace(case, values=values)
    return noted if noted and noted.structure_classes else task, cases


def _has_among_its_classes(noted: Task, task: Task) -> bool:
    """Whether masks of tissues and structures hold all classes of `task`."""
    return set(task.classes) <= {each.name for each in (*noted.tissue_classes, *noted.structure_classes)}


def _noted_task(cases: Iterable[Case]) -> Task | None:
    """What the first mask that can be read says of its classes."""
    mask = _first_label(cases)
    return classes_of(mask) if mask else None


def _first_label(cases: Iterable[Case]) -> Volume | None:
    """The first that can be read. Scoring names the others."""
    for case in cases:
        with suppress(InputError):
            return read_label(_sources(case)[0])
    return None


def _score(predicted: Case, true: Case, task: Task) -> ClassScores:
    """The scores of each class, or group of classes, that the true label has drawn."""
    ours = Label.read(source := predicted.label(task, predicted.values), task, predicted.values)
    finest = task.structures or task
    theirs = Label.read(true.label(finest, true.values), finest, true.values)
    grid = _grid_of([*ours.maps, *theirs.maps], true, task)
    prediction, truth, groups = ours.laid_on(grid), theirs.laid_on(grid), theirs.groups
    tissues = replace(grid, voxels=prediction)
    if task.structures and (structures := _structures_of(source, tissues, task.structures)) is not None:
        task, prediction = task.structures, structures
    elif task.structures:
        groups = merged_groups(groups, finest.tissue_channels)
        truth = np.array(groups, np.uint8)[list(finest.tissue_channels)][truth]
    prediction, scores = task.as_drawn(prediction, truth, groups), {}
    _require_same_numbering(prediction, truth, task.drawn_in(groups), true, task)
    for key, (channel, *_) in task.drawn_in(groups).items():
        title = CSF_TITLES[theirs.all_csf] if key == "csf" and theirs.all_csf is not None else task.title(key)
        scores[title] = all_scores(prediction == channel, truth == channel, grid.spacing.tolist(), grid.voxel_ml)
    if not scores:
        raise InputError(
            f"{true.name} is labelled with structures. Give the mask of structures, `*_{STRUCTURES_MARK}_dseg`."
        )
    return scores


def _grid_of(maps: Sequence[Volume], true: Case, task: Task) -> Volume:
    """That of the first map that is a whole image. Two cropped segmentations are laid on their scan, if it is there."""
    if whole := [each for each in maps if not isinstance(each, Layer)]:
        return whole[0]
    scans = true.files.get(next(iter(task.channels)), ())
    return read_volume(scans[0]) if len(scans) == 1 else grid_around(maps)


def _require_same_numbering(
    prediction: np.ndarray, truth: np.ndarray, drawn: Mapping[str, Sequence[int]], true: Case, task: Task
) -> None:
    """Refuse to score tissues that agree only under another order of their values, such as BIDS's own."""
    names = [name for name in ("csf", "gm", "wm") if name in drawn]
    if not {"gm", "wm"} <= set(names):
        return
    ours, theirs = ([each[::2, ::2, ::2] == drawn[name][0] for name in names] for each in (prediction, truth))
    if not all(each.any() for each in (*ours[-2:], *theirs[-2:])):
        return
    overlaps = [[(mask & label).sum() / (label.sum() or 1) for mask in ours] for label in theirs]
    meant = np.argmax(overlaps, axis=1).tolist()
    if len(set(meant)) == len(meant) and meant != sorted(meant) and np.max(overlaps, axis=1).min() > 0.5:
        pairs = (
            f"its {task.title(name)} is the mask's {task.title(names[n])}"
            for name, n in zip(names, meant, strict=True)
            if name != names[n]
        )
        raise InputError(
            f"{path_of(_sources(true)[0])} numbers the tissues otherwise than its mask: {', '.join(pairs)}. Name the "
            "values in a `dseg.tsv` beside it, or give as the truth a federation file with the site's `labels`."
        )


def _structures_of(mask: LabelFiles, tissues: Volume, task: Task) -> np.ndarray | None:
    """The output channels of the structures that go with a mask of tissues, unless they are gone or it was edited."""
    source = mask.extra.get(STRUCTURES_MARK) if isinstance(mask, FileBasedImage) else None
    if isinstance(mask, Path) and structures_beside(mask).is_file():
        source = structures_beside(mask)
    if source is None:
        return None
    structures = Label.read(source, task, task.usual_labels).laid_on(tissues)
    return structures if np.array_equal(np.array(task.tissue_channels, np.uint8)[structures], tissues.voxels) else None
