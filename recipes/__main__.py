"""Make all the weights that the package ships.

    python -m recipes DATA OUT

DATA holds `synthseg20` and `miccai2012/train`. The weights go to OUT/weights, under the paths that they have in a
checkout. Repeat the command to resume: a finished part is skipped, and the federation goes on from its last round.
"""

import argparse
import shutil
from functools import cache, partial
from pathlib import Path

import fedpipeline
from fedpipeline.cli.display import progress_display
from fedpipeline.tasks import SHIPPED_TASK
from recipes.extractor import synthetic_heads, train_extractor
from recipes.orientation import train_orientation
from recipes.quantising import quantise
from recipes.sites import link_for_finishing, write_federation, write_real, write_synthetic
from recipes.synthesis.sources import Source, miccai_source, synthseg_source

ROUNDS, HEADS, EXTRACTOR_STEPS, ORIENTATION_STEPS = 1100, 1000, 20_000, 2500
FINISHING_ROUNDS, FINISHING_RATE = 90, 0.15


def make_weights(data: Path, out: Path, *, share: float = 1.0) -> None:
    """`share` shortens every schedule, to try the command out."""
    brains, maps = sorted((data / "miccai2012/train").iterdir()), sorted((data / "synthseg20").glob("*.nii.gz"))
    readers = [*(partial(miccai_source, each) for each in brains), *(partial(synthseg_source, each) for each in maps)]
    sites, first, run, weights = (out / name for name in ("sites", "first-run", "run", "weights"))
    (small := weights / "fedpipeline/preprocessing").mkdir(parents=True, exist_ok=True)

    @cache
    def source(number: int) -> Source:
        return readers[number]()

    def shortened(count: int) -> int:
        return max(round(share * count), 1)

    if not (small / "extractor.onnx").exists():
        heads = synthetic_heads([source(number) for number in range(len(brains), len(readers))], shortened(HEADS))
        train_extractor(heads, shortened(EXTRACTOR_STEPS), small / "extractor.onnx")
    if not (sites / "federation.yaml").exists():
        for number, folder in enumerate(brains):
            write_real(folder, number, sites)
        for number in range(len(readers)):
            write_synthetic(source(number), number, sites, share)
        write_federation(sites, shortened(ROUNDS))
    source.cache_clear()
    scans = sorted(path for path in sites.glob("*/*.nii") if not path.stem.endswith("_seg"))
    if not (small / "orientation.onnx").exists():
        train_orientation(scans, shortened(ORIENTATION_STEPS), small / "orientation.onnx")
    link_for_finishing(sites, finishing := out / "finishing-sites")
    write_federation(finishing, shortened(FINISHING_ROUNDS), start_from=str(first.resolve()), rate=FINISHING_RATE)
    for folder, result in ((sites, first), (finishing, run)):
        if not (result / "report.html").exists():
            with progress_display() as progress:
                fedpipeline.run_federation(folder / "federation.yaml", out=result, progress=progress)
    for name in SHIPPED_TASK.bundles:
        shutil.copytree(run / f"bundles/{name}/models", weights / f"bundles/{name}/models", dirs_exist_ok=True)
    quantise(run, scans, weights / "bundles/refiner/models/model.onnx")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--share", type=float, default=1.0, help="of the scans and the schedules, to try it out")
    given = parser.parse_args()
    make_weights(given.data, given.out, share=given.share)


if __name__ == "__main__":
    main()
