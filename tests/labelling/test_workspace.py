import numpy as np

from fedpipeline.datasets.grouping import find_cases
from fedpipeline.labelling.workspace import Workspace
from fedpipeline.tasks import TISSUE
from tests.phantoms import phantom, save, voxels_of


def owners(site):
    return {case.name: case.label(TISSUE).name for case in find_cases(site, TISSUE) if case.labelled}


def test_a_submitted_label_follows_its_scan_through_renames_and_uploads(tmp_path):
    site, workspace = tmp_path / "site", Workspace(tmp_path / "site")
    for seed, name in enumerate(["2023/01", "zoe"]):
        save(site / name / "t1.nii.gz", phantom(seed)[0])
    assert workspace.offer_scans(TISSUE, print) == 2
    workspace.keep_upload("t1", save(tmp_path / "upload.nii.gz", phantom(5)[0]), TISSUE)
    for seed, name in ((0, "01"), (5, "t1")):
        save(workspace.studies / f"labels/final/{name}.nii.gz", phantom(seed)[1])
    assert owners(site) == {"01": "01.nii.gz", "t1": "t1.nii.gz"}

    save(site / "2024/01/t1.nii.gz", phantom(3)[0])
    assert owners(site) == {"2023_01": "01.nii.gz", "t1": "t1.nii.gz"}
    (site / "zoe").rename(site / "swap")
    (site / "2023/01").rename(site / "zoe")
    assert owners(site) == {"zoe": "01.nii.gz", "t1": "t1.nii.gz"}
    assert workspace.offer_scans(TISSUE, print) == 4
    for name, seed in (("01", 0), ("zoe", 1), ("01-2", 3)):
        np.testing.assert_array_equal(voxels_of(workspace.studies / f"{name}.nii.gz"), phantom(seed)[0])
