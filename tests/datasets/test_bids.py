"""BIDS data sets: which scan a label belongs to, and how its `dseg.tsv` is read."""

from dataclasses import replace

import numpy as np
import pytest

import fedpipeline
from fedpipeline.datasets.cohort import find_cohort
from fedpipeline.errors import InputError
from fedpipeline.tasks import CUSTOM, TISSUE
from tests.datasets.test_cohort import touch
from tests.phantoms import STRUCTURE_AFFINE, phantom, save, structure_phantom

IMAGE, LABEL = phantom()
BIDS_ORDER = np.uint8([0, 3, 1, 2])
TABLE = "index\tname\n1\tGray Matter\n2\tWhite Matter\n3\tCSF\n"


def cohort_of(site, scans, labels, task=TISSUE):
    touch(site, *(f"sub-01/anat/sub-01_{name}.nii" for name in scans))
    touch(site, *("derivatives/{}/sub-01/anat/sub-01_{}.nii".format(*name.split("/")) for name in labels))
    return find_cohort(site, task)


@pytest.mark.parametrize(
    ("scans", "labels"),  # the first of each are the pair
    [
        (["T1w", "ce-gad_T1w", "inplaneT2", "T1map", "inv-2_MP2RAGE", "acq-fast_T1w"], ["a/dseg"]),
        (["rec-norm_T1w", "rec-nonorm_T1w", "rec-orig_T1w"], ["a/dseg"]),
        (["rec-orig_T1w", "rec-norm_T1w"], ["a/rec-orig_dseg"]),
        (["part-mag_T1w", "part-phase_T1w"], ["a/dseg"]),
        (["echo-1_T1w", "echo-2_T1w", "echo-10_T1w"], ["a/dseg"]),
        (["echo-2_T1w", "echo-1_T1w"], ["a/echo-2_dseg"]),
        (["ce-gad_T1w", "T1w"], ["a/ce-gad_dseg"]),
        (["run-2_T1w", "run-1_T1w"], ["a/run-2_desc-tissue_dseg"]),
        (["T1w"], ["manual/dseg", "fmriprep/dseg", "fmriprep/desc-brain_mask", "fmriprep/label-GM_probseg"]),
        (["T1w"], ["a/desc-manual_dseg", "a/desc-uncorrected_dseg"]),
        (["T1w"], ["a/space-orig_dseg", "a/space-MNI152NLin6Asym_dseg"]),
        (["T1w"], ["a/dseg", "manual/label-lesion_mask"]),
    ],
)
def test_a_label_finds_its_scan(tmp_path, scans, labels):
    [record] = cohort_of(tmp_path, scans, labels).train
    folder, name = labels[0].split("/")
    assert record["image"] == [tmp_path / f"sub-01/anat/sub-01_{scans[0]}.nii"]
    assert record["label"] == tmp_path / f"derivatives/{folder}/sub-01/anat/sub-01_{name}.nii"


def test_several_sequences_are_one_case_despite_a_second_reconstruction(tmp_path):
    task = replace(CUSTOM, channels=dict.fromkeys(["t1", "flair"]), classes=["left_caudate", "right_caudate"])
    masks = ["a/hemi-L_label-caudate_mask", "a/hemi-R_label-caudate_mask"]
    [record] = cohort_of(tmp_path, ["rec-norm_T1w", "rec-orig_T1w", "FLAIR"], masks, task).train
    assert [path.name for path in record["image"]] == ["sub-01_rec-norm_T1w.nii", "sub-01_FLAIR.nii"]
    assert record["label"]["right_caudate"].name == "sub-01_hemi-R_label-caudate_mask.nii"


@pytest.mark.parametrize(
    ("scans", "labels"), [(["run-1_T1w", "run-2_T1w"], ["a/dseg"]), (["T1w"], ["a/dseg", "b/dseg"])]
)
def test_a_pairing_that_would_be_a_guess_is_refused(tmp_path, scans, labels):
    touch(tmp_path, "sub-02/anat/sub-02_T1w.nii", "derivatives/a/sub-02/anat/sub-02_dseg.nii")
    assert "It is unclear which of the labels" in cohort_of(tmp_path, scans, labels).problem


def test_a_pattern_chooses_among_derivatives(tmp_path):
    task = replace(TISSUE, label="derivatives/b/**/*_dseg.nii")
    [record] = cohort_of(tmp_path, ["rec-norm_T1w"], ["a/dseg", "b/dseg"], task).train
    assert "b" in record["label"].parts


def test_a_person_stays_on_one_side_of_the_split(tmp_path):
    names = [f"sub-{n}_{entity}" for n in range(5) for entity in ("rec-norm", "rec-orig", "ce-gad", "task-rest")]
    touch(tmp_path, *(f"{name}_{suffix}.nii" for name in names for suffix in ("T1w", "dseg")))
    validated = [record["name"] for record in find_cohort(tmp_path, TISSUE).validate]
    assert (len(validated), len({name[:5] for name in validated})) == (4, 1)
    with pytest.raises(InputError, match="sub-0 would be both"):
        find_cohort(tmp_path, TISSUE, train=names[:1], validate=names[1:2])


def tabled(folder, table, name="dseg.tsv", label=BIDS_ORDER[LABEL]):
    """A site with one subject, and a folder with its perfect mask."""
    save(folder / "site/sub-01/anat/sub-01_rec-norm_T1w.nii", IMAGE)
    save(folder / "site/derivatives/manual/sub-01/anat/sub-01_desc-manual_dseg.nii", label)
    (folder / "site/derivatives/manual" / name).write_bytes(table if isinstance(table, bytes) else table.encode())
    return folder / "site", save(folder / "masks/sub-01_rec-orig_dseg.nii.gz", LABEL).parent


@pytest.mark.parametrize(
    ("table", "name"),
    [
        (TABLE, "dseg.tsv"),
        (TABLE, "desc-manual_dseg.tsv"),
        (TABLE, "sub-01/anat/sub-01_desc-manual_dseg.tsv"),
        (TABLE.replace("\n", "\r\n").encode("utf-8-sig"), "dseg.tsv"),
        ('Tissues;\n;\n"Name";"Index"\nCSF ;3,0\n"grey matter";01\nWM;2\n;\n', "dseg.tsv"),
        (
            "# typed\nindex name color\n0 Background #000\n1  Gray Matter #888\n2 White Matter #fff\n3 CSF #00f",
            "dseg.tsv",
        ),
        ("color\tindex\tname\n#888\t1\tGM\n#fff\t2\tWM\n#00f\t3\tCSF\n#f00\t4\tLésion\n".encode("cp1252"), "dseg.tsv"),
        ("index\tname\tabbreviation\tmapping\n1\tGrau\tGM\tn/a\n2\tWeiß\t\t2\n3\tLiquor\tL\t3\n", "dseg.tsv"),
    ],
)
def test_a_label_is_read_by_its_table_however_that_was_saved(tmp_path, table, name):
    site, masks = tabled(tmp_path, table, name)
    (site / "derivatives/manual/desc-other_dseg.tsv").write_text("index\tname\n1\tCSF\n")
    [case] = fedpipeline.check(site).cases
    assert list(case.volumes_ml.values()) == pytest.approx(np.bincount(LABEL.ravel())[1:] * 0.0015)
    result = fedpipeline.evaluate(masks, site)
    assert ([each["dice"] for each in result.mean.values()], result.not_predicted) == ([1, 1, 1], [])


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (TABLE.encode("utf-16"), "tab-separated UTF-8"),
        (TABLE + "3\tWM\n", "line 5: 3 is already 'CSF'"),
        (TABLE.replace("2\t", "2 "), "line 3: it needs a whole number"),
        (TABLE.replace("CSF", "Liquor"), "calls 3 'Liquor'"),
        (TABLE.replace("3\tCSF\n", ""), "does not list 3"),
    ],
)
def test_a_table_that_is_unclear_is_named(tmp_path, table, cause):
    site, masks = tabled(tmp_path, table)
    for message in (*fedpipeline.check(site).problems, *fedpipeline.evaluate(masks, site).failed.values()):
        assert "dseg.tsv" in message
        assert cause in message
    assert fedpipeline.evaluate(masks, site).cases == {}


def test_a_sites_labels_say_what_a_table_in_another_language_cannot(tmp_path):
    _, masks = tabled(tmp_path, "index\tname\n1\tGrau\n2\tWeiß\n3\tLiquor\n")
    (file := tmp_path / "federation.yaml").write_text("sites:\n  a: {path: site, labels: {gm: 1, wm: 2, csf: 3}}")
    assert [each["dice"] for each in fedpipeline.evaluate(masks, file).mean.values()] == [1, 1, 1]


def test_tissues_in_another_order_without_a_table_are_not_scored(tmp_path):
    site, masks = tabled(tmp_path, "", "README")
    [message] = fedpipeline.evaluate(masks, site).failed.values()
    assert "its white matter is the mask's ventricular CSF" in message


@pytest.mark.parametrize("name", ["01_seg.nii", "01/seg.nii", "labels/01.nii"])
def test_a_table_also_serves_labels_outside_bids(tmp_path, name):
    save(tmp_path / "site" / name, BIDS_ORDER[LABEL])
    (tmp_path / "site/dseg.tsv").write_text(TABLE)
    result = fedpipeline.evaluate(save(tmp_path / "01_dseg.nii.gz", LABEL), tmp_path / "site")
    assert [each["dice"] for each in result.mean.values()] == [1, 1, 1]


def test_a_sites_labels_overrule_a_wrong_table(tmp_path):
    _, masks = tabled(tmp_path, "index\tname\n1\tCSF\n2\tGM\n3\tWM\n")
    (file := tmp_path / "federation.yaml").write_text("sites:\n  a: {path: site, labels: {gm: 1, wm: 2, csf: 3}}")
    assert [each["dice"] for each in fedpipeline.evaluate(masks, file).mean.values()] == [1, 1, 1]


def test_another_tools_masks_are_scored_by_their_own_table(tmp_path):
    for folder, values, rows in (
        ("a", [0, 1, 0, 2], "1\tTumour\n2\tOedema"),
        ("b", [0, 7, 0, 1], "1\tedema\n7\ttumor"),
    ):
        save(tmp_path / folder / "sub-01_dseg.nii", np.uint8(values)[LABEL])
        (tmp_path / folder / "dseg.tsv").write_text(f"index\tname\n{rows}")
    scores = fedpipeline.evaluate(tmp_path / "a", tmp_path / "b").mean
    assert {title: each["dice"] for title, each in scores.items()} == {"tumour": 1, "oedema": 1}


def test_a_mask_of_something_else_is_not_taken_for_the_only_class(tmp_path):
    task = replace(CUSTOM, channels={"t1": None}, classes=["lesion"])
    assert cohort_of(tmp_path / "a", ["T1w"], ["a/label-L_desc-T1lesion_mask"], task).train
    assert not cohort_of(tmp_path / "b", ["T1w"], ["a/label-brain_mask"], task).train
    [record] = cohort_of(tmp_path / "c", ["T1w"], ["a/label-lesion_mask", "a/label-pons_mask"], task).train
    assert "label-lesion" in str(record["label"])


def test_one_class_is_picked_out_of_an_atlas_by_its_name(tmp_path):
    image, label = structure_phantom()
    save(tmp_path / "site/01_T1w.nii", image, STRUCTURE_AFFINE)
    save(tmp_path / "site/01_dseg.nii", label, STRUCTURE_AFFINE)
    (tmp_path / "site/dseg.tsv").write_text("index\tname\n1\tHippocampus (L)\n2\tHippocampus (R)\n3\tBrain-Stem\n")
    text = "task: custom\nclasses: [right_hippocampus]\nsites:\n  a: {path: site, labels: {background: other}}"
    (file := tmp_path / "federation.yaml").write_text(text)
    [case] = fedpipeline.check(file).cases
    assert (case.problems, case.volumes_ml) == ([], {"right_hippocampus": pytest.approx((label == 2).sum() / 1000)})
