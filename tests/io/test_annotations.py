import json

import numpy as np
import pytest
import SimpleITK

from fedpipeline.datasets.cohort import find_cohort, load_record
from fedpipeline.errors import InputError
from fedpipeline.tasks import TISSUE
from tests.phantoms import phantom, save

IMAGE, LABEL = phantom()
REVERSED = np.array([0, 3, 2, 1], np.uint8)[LABEL]


def truth_in(site):
    [record] = find_cohort(site, TISSUE).train
    return load_record(record, TISSUE).truth


def submitted(site, names):
    """As MONAI Label leaves a flat folder that it serves itself."""
    save(site / "01_T1w.nii.gz", IMAGE)
    save(site / "01_seg.nii.gz", LABEL.clip(0, 2))
    save(site / "labels/original/01_T1w.nii.gz", LABEL * 0)
    save(site / "labels/final/01_T1w.nii.gz", REVERSED)
    info = {"label_info": [{"name": name, "idx": index} for index, name in names.items()]}
    (site / "datastore_v2.json").write_text(json.dumps({"objects": {"01_T1w": {"labels": {"final": {"info": info}}}}}))
    return site


@pytest.mark.parametrize("indices", [(1, 2, 3), (1, 3, 4)])
def test_a_submitted_label_replaces_others_and_is_read_by_name(tmp_path, indices):
    names = dict(zip(indices, ["white matter", "Gray Matter", "ventricular csf"], strict=True))
    np.testing.assert_array_equal(truth_in(submitted(tmp_path, names | {9: "empty"})), LABEL)


def test_a_segment_of_no_class_is_named(tmp_path):
    with pytest.raises(InputError, match="segment 'tumour'"):
        truth_in(submitted(tmp_path, {1: "white matter", 2: "grey matter", 3: "tumour"}))


def test_slicers_own_format_is_read_by_name(tmp_path):
    image = SimpleITK.ReadImage(save(tmp_path / "label.nii", REVERSED))
    for number, name in enumerate(["WM", "GM", "ventricles"]):
        image.SetMetaData(f"Segment{number}_Name", name)
        image.SetMetaData(f"Segment{number}_LabelValue", str(number + 1))
    SimpleITK.WriteImage(image, save(tmp_path / "site/01.nii", IMAGE).with_name("01.seg.nrrd"))
    np.testing.assert_array_equal(truth_in(tmp_path / "site"), LABEL)
