"""Make all the weights that the package ships. It wants Linux and a GPU: two CPU cores would take days.

    python -m recipes DATA OUT

DATA holds `synthseg20` and `miccai2012/train`. The weights go to OUT/weights, under the paths that they have in a
checkout. Repeat the command to resume: a finished part is skipped, and the federation goes on from its last round.
"""

import argparse
import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fedpipeline.tasks import SHIPPED_TASK
from recipes.extractor import synthetic_heads, train_extractor
from recipes.federation import federate
from recipes.orientation import train_orientation
from recipes.quantising import quantise
from recipes.sites import scans_in, write_federation, write_real, write_synthetic
from recipes.synthesis.sources import Source, miccai_source, synthseg_source
from recipes.workers import in_workers

PARTS = ("extractor", "sites", "orientation", "model", "int8")
ROUNDS, STEPS = 300, 80
HEADS, EXTRACTOR_STEPS, ORIENTATION_STEPS = 2400, 30_000, 4000


@dataclass(frozen=True)
class Weights:
    """Each public method makes one part. `share` shortens every schedule, to try the command out."""

    data: Path
    out: Path
    share: float = 1.0

    def extractor(self) -> None:
        if not (file := self._file("fedpipeline/preprocessing/extractor.onnx")).exists():
            heads = synthetic_heads(self._sources(real=False), self._shortened(HEADS))
            train_extractor(heads, self._shortened(EXTRACTOR_STEPS), file)

    def sites(self) -> None:
        if not (sites := self.out / "sites").joinpath("federation.yaml").exists():
            for number, folder in enumerate(self._real_brains()):
                write_real(folder, number, sites)
            write_synthetic(self._sources(real=True), sites, self.share)
            write_federation(sites, self._shortened(ROUNDS))

    def orientation(self) -> None:
        if not (file := self._file("fedpipeline/preprocessing/orientation.onnx")).exists():
            train_orientation(scans_in(self.out / "sites"), self._shortened(ORIENTATION_STEPS), file)

    def model(self) -> None:
        if not (run := self.out / "run").joinpath("report.html").exists():
            federate(self.out / "sites/federation.yaml", run, self._shortened(STEPS))
        for name in SHIPPED_TASK.bundles:
            shutil.copytree(run / f"bundles/{name}/models", self._file(f"bundles/{name}/models"), dirs_exist_ok=True)

    def int8(self) -> None:
        quantise(self.out / "run", scans_in(self.out / "sites"), self._file("bundles/refiner/models"))

    def _real_brains(self) -> list[Path]:
        return sorted((self.data / "miccai2012/train").iterdir())

    def _sources(self, *, real: bool) -> list[Source]:
        readers = [partial(miccai_source, each) for each in self._real_brains() if real]
        readers += [partial(synthseg_source, each) for each in sorted((self.data / "synthseg20").glob("*.nii.gz"))]
        return list(in_workers(lambda number: readers[number](), range(len(readers))))

    def _file(self, path: str) -> Path:
        (file := self.out / "weights" / path).parent.mkdir(parents=True, exist_ok=True)
        return file

    def _shortened(self, count: int) -> int:
        return max(round(self.share * count), 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--share", type=float, default=1.0, help="of the scans and the schedules, to try it out")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="the extractor needs no other part")
    given = parser.parse_args()
    for part in given.only:
        getattr(Weights(given.data, given.out, given.share), part)()


if __name__ == "__main__":
    main()
