"""What follows from the data when nobody tunes."""

import nibabel as nib
import numpy as np
import pytest

from fedpipeline.runs.federation_spec import FederationSpec
from tests.phantoms import STRUCTURES, make_structure_site, save, structure_phantom, voxels_of


def planned(classes, **sites):
    spec, inspection = FederationSpec.read(None, sites, {"classes": classes}).inspected()
    return spec.settings, inspection.require_sound().subjects


def with_voxel_size(folder, seeds, spacing):
    for seed in seeds:
        shape = tuple(round(mm / size) for mm, size in zip((60, 48, 60), spacing, strict=True))
        for kind, voxels in zip(("T1w", "seg"), structure_phantom(seed, shape), strict=True):
            save(folder / f"{seed}_{kind}.nii", voxels, np.diag([*spacing, 1]))
    return folder


def test_most_subjects_give_the_voxel_size_and_the_others_are_resampled(tmp_path):
    fine, coarse = (
        with_voxel_size(tmp_path / "a", range(4), [0.6] * 3),
        with_voxel_size(tmp_path / "b", [5, 6], [1.5] * 3),
    )
    settings, subjects = planned(STRUCTURES, a=fine, b=coarse)
    assert settings.voxel_size == [0.6] * 3
    np.testing.assert_allclose([each.geometry.conformed_spacing for each in subjects], 0.6, atol=0.01)


@pytest.mark.parametrize(("spacing", "plane"), [((1, 1, 4), "axial"), ((1, 3, 1), "coronal"), ((3, 1, 1), "sagittal")])
def test_thick_slices_are_kept_and_seen_in_their_own_plane(tmp_path, spacing, plane):
    settings, _ = planned(STRUCTURES, a=with_voxel_size(tmp_path, [1, 2], spacing))
    assert (settings.voxel_size, settings.planes) == (list(spacing), [plane])


def test_more_labels_get_more_rounds(tmp_path):
    few, many = (with_voxel_size(tmp_path / str(count), range(count), [1] * 3) for count in (2, 8))
    assert planned(STRUCTURES, a=many)[0].rounds > 2 * planned(STRUCTURES, a=few)[0].rounds


@pytest.mark.parametrize(
    ("classes", "one_sided", "mirrored"),
    [
        (STRUCTURES, [], [0, 2, 1, 3]),
        (["Hippocampus_L", "Hippocampus_R", "stem"], [], [0, 2, 1, 3]),
        (["LeftAmygdala", "RightAmygdala", "stem"], [], [0, 2, 1, 3]),
        (["lefttumor", "righttumor", "stem"], [], [0, 2, 1, 3]),
        (["left_amygdala", "right_putamen", "stem"], [], None),
        (["links", "rechts", "stem"], ["links", "rechts"], None),
        (["tumour", "oedema", "stem"], [], [0, 1, 2, 3]),
    ],
)
def test_names_and_places_decide_what_a_mirror_does(tmp_path, classes, one_sided, mirrored):
    settings, _ = planned(classes, a=make_structure_site(tmp_path, [1, 2, 3]))
    channels = settings.model_task().mirror_channels
    assert (settings.one_sided, channels and list(channels)) == (one_sided, mirrored)


def test_a_crop_from_inside_the_brain_keeps_every_voxel(tmp_path):
    image, label = (voxels[8:32, 4:12, 6:26] for voxels in structure_phantom())
    save(tmp_path / "imagesTr/a.nii", image.astype(np.uint8), np.eye(4))
    save(tmp_path / "labelsTr/a.nii", label, np.eye(4))
    settings, [subject] = planned(STRUCTURES, a=tmp_path)
    assert (settings.remove_skull, np.count_nonzero(subject.image)) == (False, np.count_nonzero(image))


@pytest.mark.parametrize("outside", [False, True])
def test_the_skull_is_removed_unless_a_class_lies_outside_the_brain(real_data, tmp_path, outside):
    head = real_data / "odd/MNI152_T1_2mm.nii.gz"
    label = np.zeros(nib.load(head).shape, np.uint8)
    label[40:50, *((slice(102, 106), slice(20, 30)) if outside else (slice(50, 60), slice(40, 50)))] = 1
    for kind, voxels in (("T1w", voxels_of(head)), ("seg", label)):
        save(tmp_path / f"a_{kind}.nii", voxels, nib.load(head).affine)
    settings, [subject] = planned(["target"], a=tmp_path)
    assert (settings.remove_skull, subject.geometry.extracted) == (not outside, not outside)
    assert np.count_nonzero(subject.image[0][subject.label == 1]) == label.sum()
