"""Make all the weights that the package ships.

    python -m recipes DATA OUT

DATA holds `synthseg20` and `miccai2012/train`. The weights go to OUT/weights, under the paths that they have in a
checkout. Repeat the command to resume: a finished part is skipped, and the federation goes on from its last round.
"""

import argparse
import shutil
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import fedpipeline
from fedpipeline.cli.display import progress_display
from fedpipeline.tasks import SHIPPED_TASK
from recipes.extractor import synthetic_heads, train_extractor
from recipes.orientation import train_orientation
from recipes.quantising import quantise
from recipes.sites import Mix, scans_in, write_federation, write_real, write_synthetic
from recipes.synthesis.sources import Source, miccai_source, synthseg_source

HEADS, EXTRACTOR_STEPS, ORIENTATION_STEPS = 1000, 20_000, 2500
FIRST_ROUNDS, LAST_ROUNDS, LAST_RATE = 1100, 90, 0.15
FIRST_MIX = Mix({"mild": 7, "t1": 4, "t1c": 2, "t2": 3, "flair": 3}, {"t1": 6, "t1c": 1, "t2": 4, "flair": 4}, 1)
# The two sources draw the deep structures differently. More real scans at the end let the manual labels decide.
LAST_MIX = Mix({"mild": 6, "t1": 2, "t1c": 1, "t2": 2, "flair": 3}, {"t1": 3, "t1c": 1, "t2": 3, "flair": 3}, 8)


def make_weights(data: Path, out: Path, *, share: float = 1.0) -> None:
    """`share` shortens every schedule, to try the command out."""
    brains, maps = sorted((data / "miccai2012/train").iterdir()), sorted((data / "synthseg20").glob("*.nii.gz"))
    readers = [*(partial(miccai_source, each) for each in brains), *(partial(synthseg_source, each) for each in maps)]
    first, run, weights = out / "first-run", out / "run", out / "weights"
    (small := weights / "fedpipeline/preprocessing").mkdir(parents=True, exist_ok=True)

    @cache
    def source(number: int) -> Source:
        return readers[number]()

    def shortened(count: int) -> int:
        return max(round(share * count), 1)

    if not (small / "extractor.onnx").exists():
        heads = synthetic_heads([source(number) for number in range(len(brains), len(readers))], shortened(HEADS))
        train_extractor(heads, shortened(EXTRACTOR_STEPS), small / "extractor.onnx")

    def sites(name: str, mix: Mix, rounds: int, **settings: object) -> Path:
        if not (out / name / "federation.yaml").exists():
            for number, folder in enumerate(brains):
                write_real(folder, number, replace(mix, copies=shortened(mix.copies)), out / name)
            for number in range(len(readers)):
                write_synthetic(source(number), number, mix, out / name, share)
            settings |= {"steps": 1} if share * rounds < 1 else {}
            write_federation(out / name, shortened(rounds), **settings)
        return out / name

    first_sites = sites("first-sites", FIRST_MIX, FIRST_ROUNDS)
    last_sites = sites("last-sites", LAST_MIX, LAST_ROUNDS, start_from=str(first.resolve()), rate=LAST_RATE)
    source.cache_clear()
    if not (small / "orientation.onnx").exists():
        train_orientation(scans_in(first_sites), shortened(ORIENTATION_STEPS), small / "orientation.onnx")
    for folder, result in ((first_sites, first), (last_sites, run)):
        if not (result / "report.html").exists():
            with progress_display() as progress:
                fedpipeline.run_federation(folder / "federation.yaml", out=result, progress=progress)
    for name in SHIPPED_TASK.bundles:
        shutil.copytree(run / f"bundles/{name}/models", weights / f"bundles/{name}/models", dirs_exist_ok=True)
    quantise(run, scans_in(last_sites), weights / "bundles/refiner/models")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--share", type=float, default=1.0, help="of the scans and the schedules, to try it out")
    given = parser.parse_args()
    make_weights(given.data, given.out, share=given.share)


if __name__ == "__main__":
    main()
