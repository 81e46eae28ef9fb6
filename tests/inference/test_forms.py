"""One scan, saved in each of the ways that people save it, gives one mask."""

import resource
import shutil
import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest
import SimpleITK
from nibabel import processing
from scipy import ndimage

import fedpipeline
from fedpipeline.io.volume import read_volume
from tests.phantoms import dice, save, voxels_of

MOVED = nib.affines.from_matvec(np.eye(3), [20, 0, 0])


@pytest.fixture(scope="module")
def clean(brain, tmp_path_factory):
    return voxels_of(fedpipeline.segment(brain, tmp_path_factory.mktemp("clean"))[0].mask)


def with_forms(voxels, sform, qform):
    image = nib.Nifti1Image(voxels, None)
    image.set_qform(qform, int(qform is not None))
    image.set_sform(sform, 2 * (sform is not None))
    return image


def scaled(voxels, affine):
    image = nib.Nifti1Image(voxels * 0.37 + 12, affine)
    image.set_data_dtype(">i2")
    return image


def hot(voxels, affine):
    voxels = np.where(voxels > 0, voxels / 1000, np.nan)
    voxels[40:100:10, 60, 80] = voxels[3, 3, 3] = 1e4
    return nib.Nifti1Image(voxels, affine)


FORMS = {
    "qform.nii": lambda v, a: with_forms(v[..., None].astype(np.uint16), None, a),
    "differing.NII.GZ": lambda v, a: with_forms(v * 275.0, a, MOVED @ a),
    "uint8.mgz": lambda v, a: nib.MGHImage(np.ceil(v * (255 / v.max())).astype(np.uint8), a),
    "pair.HDR": lambda v, a: nib.Nifti1Pair(v, a),
    "slope.nii": scaled,
    "hot.nii": hot,
}


@pytest.mark.parametrize("name", FORMS)
def test_the_way_a_file_is_stored_changes_nothing(brain, clean, tmp_path, name):
    FORMS[name](voxels_of(brain), nib.load(brain).affine).to_filename(scan := tmp_path / name)
    [result] = fedpipeline.segment(tmp_path, tmp_path / "out")
    mask, source = nib.load(result.mask), nib.load(scan)
    assert result.problem is None
    assert min(dice(np.asarray(mask.dataobj) == value, clean == value) for value in (1, 2, 3)) >= 0.97
    np.testing.assert_allclose(mask.affine, source.affine, atol=1e-4)
    if isinstance(source, nib.Nifti1Pair):  # and so ITK, which may follow the qform, puts both in one place
        np.testing.assert_allclose(mask.get_qform(), source.get_qform(), atol=1e-4)


@pytest.mark.parametrize(("spacing", "least"), [((0.7, 0.7, 0.7), 0.93), ((2, 2, 2), 0.88), ((1.1, 1.6, 5), 0.85)])
def test_other_voxel_sizes_give_a_good_mask(brain, clean, tmp_path, spacing, least):
    image = nib.load(brain)
    zoom = np.divide(image.header.get_zooms(), spacing)
    blurred = ndimage.gaussian_filter(image.get_fdata(dtype=np.float32), (0.4 / zoom) * (zoom < 0.9))
    scan = processing.resample_to_output(nib.Nifti1Image(blurred.round(), image.affine), spacing, order=1)
    scan.to_filename(tmp_path / "scan.nii")
    [result] = fedpipeline.segment(tmp_path / "scan.nii", tmp_path / "mask.nii")
    expected = np.asarray(processing.resample_from_to(nib.Nifti1Image(clean, image.affine), scan, order=0).dataobj)
    assert result.problem is None
    assert min(dice(voxels_of(result.mask) == value, expected == value) for value in (2, 3)) >= least


def test_a_label_drawn_on_the_qform_is_accepted(brain, tmp_path):
    affine = nib.load(brain).affine
    with_forms(voxels_of(brain), affine, MOVED @ affine).to_filename(tmp_path / "01.nii")
    save(tmp_path / "01_seg.nii", voxels_of(brain.with_name("west-01_seg.nii.gz")), MOVED @ affine)
    assert fedpipeline.check(tmp_path).problems == []


def test_what_is_not_a_t1_never_passes(brain, tmp_path, cli):
    voxels, affine, random = voxels_of(brain), nib.load(brain).affine, np.random.default_rng(0)
    scans = {
        "inverted": (1.3 * voxels.max() - voxels) * (voxels > 0),
        "noise": random.random(voxels.shape),
        "masked": random.random(voxels.shape) * (voxels > 0),
        "cut": voxels[:, :, :110],
        "zeros": voxels * 0,
        "colour": np.zeros(voxels.shape, [(channel, "u1") for channel in "RGB"]),
    }
    for name, each in scans.items():
        save(tmp_path / f"{name}.nii", each, affine)
    done = cli("segment", tmp_path, "--out", tmp_path / "out")
    assert done.returncode == 1
    assert sorted(line.split()[0] for line in done.stderr.splitlines()) == sorted(scans)


def test_claims_of_great_size_are_refused_under_a_memory_cap(tmp_path):
    for name, side in (("huge", 30000), ("hollow", 890)):
        header = nib.Nifti1Header()
        header.set_data_shape((side,) * 3)
        header.set_data_dtype(np.float64)
        (tmp_path / f"{name}.nii").write_bytes(header.binaryblock + bytes(4000))
    SimpleITK.WriteImage(SimpleITK.Image(7, 7, 7, SimpleITK.sitkFloat32), meta := tmp_path / "meta.mha")
    meta.write_bytes(meta.read_bytes().replace(b"7 7 7", b"9000 9000 9000"))
    files = {
        "large.yaml": ("#" * 2**21, "larger than 1,048,576 bytes"),
        "deep.yaml": ("sites: " + "[" * 10**5, "nested more than 12 deep"),
        "aliases.yaml": ("".join(f"k{n + 1}: &k{n + 1} [{f'*k{n},' * 9 if n else 1}]\n" for n in range(30)), "expands"),
    }
    for name, (text, _) in files.items():
        (tmp_path / name).write_text(text)

    def refusal(*arguments):
        def cap():
            resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))

        done = subprocess.run([sys.executable, "-m", "fedpipeline", *arguments], capture_output=True, preexec_fn=cap)
        assert done.returncode
        return done.stderr.decode()

    hollow, huge, meta = refusal("segment", tmp_path, "--out", tmp_path / "out").splitlines()
    assert "too short for 890" in hollow
    assert "the limit is" in huge
    assert "the limit is" in meta
    for name, (_, cause) in files.items():
        assert cause in refusal("check", tmp_path / name)


def test_no_real_scan_that_is_not_a_t1_passes(real_data, tmp_path):
    sources = [
        *(path for start in ("ct_", "ds0", "fmri") for path in (real_data / "odd").glob(f"{start}*")),
        *(real_data / "isles2022").glob("sub*0001/*/dwi/*.nii.gz"),
    ]
    scans = [shutil.copy(source, tmp_path / f"{number}.nii.gz") for number, source in enumerate(sources)]
    ct = nib.load(sources[0])  # the template is larger than a real head
    scans.append(save(tmp_path / "small.nii", np.asarray(ct.dataobj), ct.affine @ np.diag([0.85, 0.85, 0.85, 1])))
    results = fedpipeline.segment(scans, tmp_path / "masks")
    assert [result.case for result in results if not result.problem] == []
    assert (results[1].mask, "× 105 mm, which is too small" in results[1].problem) == (None, True)
    assert read_volume(results[0].mask).voxels.shape == nib.load(sources[0]).shape  # written, though it failed
