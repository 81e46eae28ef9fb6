from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest
import SimpleITK
from scipy.spatial.transform import Rotation

from fedpipeline.errors import InputError
from fedpipeline.io.labels import Label, read_label
from fedpipeline.io.volume import Volume, read_volume, write_volume
from tests.phantoms import AFFINE, phantom, save

IMAGE = phantom()[0]
OBLIQUE = nib.affines.from_matvec(Rotation.from_euler("xz", [12, 100], degrees=True).as_matrix()) @ AFFINE


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".NII.GZ", ".mgz", ".mha", ".nrrd"])
def test_each_format_keeps_voxels_and_an_oblique_affine(tmp_path, suffix):
    write_volume(Volume(IMAGE, OBLIQUE, tmp_path / f"scan{suffix}"))
    volume = read_volume(tmp_path / f"scan{suffix}")
    np.testing.assert_array_equal(volume.voxels, IMAGE)
    np.testing.assert_allclose(volume.affine, OBLIQUE, atol=1e-4)
    assert [path.name for path in tmp_path.iterdir()] == [f"scan{suffix}"]


def test_itk_and_nibabel_agree_on_where_a_scan_lies(tmp_path):
    SimpleITK.WriteImage(SimpleITK.ReadImage(save(tmp_path / "scan.nii", IMAGE, OBLIQUE)), tmp_path / "scan.mha")
    np.testing.assert_allclose(read_volume(tmp_path / "scan.mha").affine, OBLIQUE, atol=1e-4)


@pytest.mark.parametrize("affine", [None, AFFINE + np.diag([0.05, 0, 0], 1)], ids=["unplaced", "sheared"])
def test_what_itk_draws_on_a_written_copy_lies_on_the_scan(tmp_path, affine):
    scan = read_volume(save(tmp_path / "scan.nii", IMAGE, affine))
    write_volume(replace(scan, path=tmp_path / "copy.nii", codes=scan.codes if affine is None else (1, 1)))
    SimpleITK.WriteImage(SimpleITK.ReadImage(tmp_path / "copy.nii") > 50, tmp_path / "label.nii")
    np.testing.assert_array_equal(Label([read_label(tmp_path / "label.nii")], ()).laid_on(scan), IMAGE > 50)


def test_a_mask_of_an_unplaced_scan_overlays_it_in_itk_and_nibabel(tmp_path):
    (image := nib.Nifti1Image(IMAGE, None)).header.set_zooms((1, 1.5, 2))
    image.to_filename(scan := tmp_path / "scan.nii")
    write_volume(replace(read_volume(scan), path=(mask := tmp_path / "mask.nii")))
    np.testing.assert_array_equal(nib.load(mask).affine, nib.load(scan).affine)
    assert SimpleITK.ReadImage(mask).IsSameImageGeometryAs(SimpleITK.ReadImage(scan))


def test_a_broken_qform_beside_a_good_sform_and_64_bit_integers_are_kept_readable(tmp_path):
    write_volume(Volume(IMAGE.astype(np.int64), AFFINE, path := tmp_path / "scan.nii"))
    header = nib.Nifti1Header(path.read_bytes()[:348])
    header["quatern_b"] = header["quatern_c"] = 0.7072
    path.write_bytes(header.binaryblock + path.read_bytes()[348:])
    np.testing.assert_array_equal(read_volume(path).affine, AFFINE)
    np.testing.assert_array_equal(read_volume(path).voxels, IMAGE)


def test_overlapping_segments_from_slicer_are_named(tmp_path):
    layers = SimpleITK.GetImageFromArray(np.zeros((4, 4, 4, 2), np.uint8), isVector=True)
    layers.SetMetaData("Segment0_Layer", "0")
    SimpleITK.WriteImage(layers, tmp_path / "a.seg.nrrd")
    with pytest.raises(InputError, match="segments in several layers"):
        read_volume(tmp_path / "a.seg.nrrd")


def test_a_header_in_metres_gives_the_same_voxel_volume(tmp_path):
    image = nib.Nifti1Image(IMAGE[..., None], np.diag([0.001, 0.001, 0.001, 1]) @ AFFINE)
    image.header.set_xyzt_units("meter")
    image.to_filename(tmp_path / "scan.nii")
    assert read_volume(tmp_path / "scan.nii").voxel_ml == pytest.approx(0.0015)


@pytest.mark.parametrize("voxels", [IMAGE[:, :, 0], IMAGE[:, :, :1], np.stack([IMAGE] * 3, -1)])
def test_anything_but_one_volume_is_refused(tmp_path, voxels):
    with pytest.raises(InputError, match="one 3-D volume is needed"):
        read_volume(save(tmp_path / "scan.nii", voxels))


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".mgz", ".mha", ".nrrd"])
@pytest.mark.parametrize("share", [0, 0.6])
def test_an_empty_or_cut_off_file_is_named(tmp_path, suffix, share):
    write_volume(Volume(IMAGE, AFFINE, path := tmp_path / f"scan{suffix}"))
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(InputError, match=f"scan{suffix} cannot be read"):
        read_volume(path)


def test_a_header_that_claims_too_much_is_refused_unread(tmp_path):
    header = nib.Nifti1Header()
    header.set_data_shape((30000, 30000, 30000))
    (tmp_path / "scan.nii").write_bytes(header.binaryblock + bytes(4))
    with pytest.raises(InputError, match="the limit is 729,000,000"):
        read_volume(tmp_path / "scan.nii")
