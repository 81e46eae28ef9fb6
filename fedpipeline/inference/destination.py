"""Finding a case's place, and putting its files there without anything being lost.

The files are written in a hidden folder, with no lock held. The output folder is locked only to see that the place is
as it was found, and to move them in. So calls at once do not wait for each other, and a failed write replaces nothing.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from fedpipeline.datasets.file_names import STRUCTURES_MARK
from fedpipeline.errors import InputError
from fedpipeline.inference.outputs import Outputs, Prediction, Segmentation
from fedpipeline.inference.stamps import MASK_ENDING, Earlier, Stamp
from fedpipeline.inference.value_names import write_value_names
from fedpipeline.io.volume import Source, image_suffix
from fedpipeline.storage import locked, staging
from fedpipeline.tasks import Task


class _Place:
    """A name for a case, and the state that its files were in before any of them was read."""

    def __init__(self, case: str, outputs: Outputs) -> None:
        self.case, self.outputs = case, outputs
        self._found = self._state()

    @property
    def changed(self) -> bool:
        return self._state() != self._found

    def _state(self) -> dict[Path, tuple[int, ...]]:
        state: dict[Path, tuple[int, ...]] = {}
        for path in self.outputs.files:
            with suppress(FileNotFoundError):
                status = path.lstat()
                state[path] = status.st_ino, status.st_size, status.st_mtime_ns
        return state


@dataclass(frozen=True)
class Destination:
    """Where masks go.

    Args:
        out: a folder or, for one case, the mask's file.
        model: the digest of the model. Without one, no case counts as done.
        names: those of all cases of the call, which no other case may be renamed to.
        spare_core: whether a second thread may help to write a case.
    """

    out: Path
    task: Task
    model: str = ""
    names: frozenset[str] = frozenset()
    overlay: bool = False
    maps: bool = False
    spare_core: bool = False

    def store(
        self, case: str, sources: Sequence[Source], sequence: str, predict: Callable[[], Prediction]
    ) -> Segmentation:
        """Write all of a case's files, unless an earlier call has. `predict` is called only if they are due."""
        stamp = Stamp.of(sources, self.model)
        place, settled = self._find_place(case, sources[0], stamp)
        if settled:
            return replace(settled, sequence=sequence if settled.mask else None)
        folder = place.outputs.mask.parent
        try:
            prediction = predict()
            with staging(folder) as stage:
                drafts = place.outputs.within(stage)
                volumes, problem = drafts.write(prediction, stamp, spare_core=self.spare_core)
                with locked(folder):
                    if place.changed:  # by another call, or by the user
                        place, settled = self._find_place(case, sources[0], stamp, contested=True)
                    if settled:
                        return replace(settled, sequence=sequence if settled.mask else None)
                    notes = tuple(self._name_values(place.outputs))
                    pairs = zip(drafts.files, place.outputs.files, strict=True)
                    *others, mask = [draft.replace(path) for draft, path in pairs if draft.exists()]
        except (InputError, MemoryError) as error:
            return Segmentation.failed(place.case, error)  # under the name that its mask would have had
        return Segmentation(
            place.case,
            mask,
            volumes,
            problem,
            tuple(others),
            sequence=prediction.sequence,
            series=str(prediction.scan.series) if prediction.scan.series else None,
            task=self.task,
            notes=notes,
        )

    def _find_place(
        self, case: str, scan: Source, stamp: Stamp, *, contested: bool = False
    ) -> tuple[_Place, Segmentation | None]:
        """The first place that holds no other scan's mask, and the outcome if nothing is to be written there.

        A file that is given as `out` has no second choice. It gives up another scan's mask, unless it is `contested`:
        then that mask came during this call, and its own caller is about to read it.
        """
        for name, mask in self._candidates(case):
            place = _Place(name, Outputs.beside(mask, scan, self.task, overlay=self.overlay, maps=self.maps))
            try:
                earlier, structures = Earlier.at(mask), place.outputs.structures
                holder = earlier or (structures and Earlier.at(structures))
                if holder and holder.is_of_other_scans(stamp, just_written=contested):
                    if mask != self.out:
                        continue
                    if contested:
                        raise InputError(
                            f"{mask} has just got another scan's mask from another call. Give each its own --out."
                        )
                if earlier and (done := place.outputs.done_before(name, earlier, stamp, self.task)):
                    return place, done
                place.outputs.require_replaceable(earlier)
            except InputError as error:
                return place, Segmentation.failed(name, error)
            break
        return place, None

    def _candidates(self, case: str) -> Iterator[tuple[str, Path]]:
        """The file that was asked for or, in a folder, the masks of `case`, `case-2` and so on."""
        if image_suffix(self.out):
            yield case, self.out
            return
        yield case, self.out / f"{case}{MASK_ENDING}"
        for name in (f"{case}-{number}" for number in count(2)):
            if name not in self.names:
                yield name, self.out / f"{name}{MASK_ENDING}"

    def _name_values(self, outputs: Outputs) -> Iterator[str]:
        """Write a folder's tables of values. Yields a note for each that is there and says otherwise."""
        if not (self.task.tissues and outputs.structures) or image_suffix(self.out):
            return
        for name, mask, task in (
            ("dseg.tsv", outputs.mask, self.task.tissues),
            (f"{STRUCTURES_MARK}_dseg.tsv", outputs.structures, self.task),
        ):
            if own := write_value_names(self.out / name, mask, task):
                yield f"{self.out / name} names the values otherwise, and is left as it is. For this mask, see {own}."
