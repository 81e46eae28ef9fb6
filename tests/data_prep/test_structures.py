import subprocess
import sys
from pathlib import Path

import numpy as np

import fedpipeline
from tests.phantoms import STRUCTURE_AFFINE, save, structure_phantom

SCRIPT = Path(__file__).parents[2] / "data_prep/structures.py"


def test_the_decathlon_is_dealt_to_three_sites_and_a_test_set_that_share_no_case(tmp_path):
    for seed in range(7):
        image, label = structure_phantom(seed)
        save(tmp_path / f"task/imagesTr/hippocampus_{seed:03}.nii.gz", image, STRUCTURE_AFFINE)
        save(tmp_path / f"task/labelsTr/hippocampus_{seed:03}.nii.gz", np.minimum(label, 2), STRUCTURE_AFFINE)
    subprocess.run([sys.executable, SCRIPT, "hippocampus", tmp_path / "task", tmp_path / "out"], check=True)
    train, test = (fedpipeline.check(tmp_path / f"out/{name}.yaml") for name in ("hippocampus", "hippocampus-test"))
    assert (train.problems, test.problems, len({case.site for case in train.cases})) == ([], [], 3)
    assert [sorted(int(case.name[-1]) for case in each.cases) for each in (train, test)] == [[1, 2, 3, 4, 6], [0, 5]]
