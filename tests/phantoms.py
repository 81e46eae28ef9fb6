"""Tiny brains: a dark ventricle in white matter in grey matter, off centre so that a flip shows."""

import nibabel as nib
import numpy as np

AFFINE = nib.affines.from_matvec(np.diag([1.0, 1.5, 1.0]), [-20, -25, -18])


def phantom(seed=0, shape=(44, 24, 40)):
    random = np.random.default_rng(seed)
    places = np.stack(np.meshgrid(*(np.linspace(-1, 1, size) for size in shape), indexing="ij"), -1)
    label = np.zeros(shape, np.uint8)
    for value, radius, centre in ((2, 0.82, 0.0), (3, 0.55, 0.08), (1, 0.24, 0.15)):
        label[np.linalg.norm(places - centre - random.uniform(-0.05, 0.05, 3), axis=-1) < radius] = value
    image = (np.array([0, 30, 65, 100])[label] + random.normal(0, 3, shape)) * (label > 0)
    return image.round().astype(np.int16), label


def save(path, voxels, affine=AFFINE):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.Nifti1Image(voxels, affine).to_filename(path)
    return path


def make_site(folder, seeds):
    for seed in seeds:
        image, label = phantom(seed)
        save(folder / f"{seed:02}" / f"{seed:02}_T1w.nii.gz", image)
        save(folder / f"{seed:02}" / f"{seed:02}_seg.nii.gz", label)
    return folder


def voxels_of(path):
    return np.asarray(nib.load(path).dataobj)


def dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())


def stroke_phantom(seed=0, shape=(40, 44, 10)):
    """DWI, Tmax and TTP in seconds, and a label of penumbra around a core."""
    random = np.random.default_rng(seed)
    places = np.stack(np.meshgrid(*(np.linspace(-1, 1, size) for size in shape), indexing="ij"), -1)
    brain = np.linalg.norm(places, axis=-1) < 0.95
    distance = np.linalg.norm((places - random.uniform(-0.3, 0.3, 3)) * [1, 1, 0.6], axis=-1)
    label = ((distance < 0.45).astype(np.uint8) + (distance < 0.25)) * brain
    means = {"dwi": [200, 200, 380], "tmax": [2.5, 9, 12], "ttp": [20, 27, 30]}
    scans = {name: np.array(each)[label] * random.normal(1, 0.04, shape) * brain for name, each in means.items()}
    return {name: voxels.astype(np.float32) for name, voxels in scans.items()}, label


STROKE_AFFINE = np.diag([2.0, 2.0, 5.0, 1.0])


def make_stroke_site(folder, seeds):
    for seed in seeds:
        scans, label = stroke_phantom(seed)
        for ending, voxels in (scans | {"seg": label}).items():
            save(folder / f"{seed:02}" / f"{seed:02}_{ending}.nii.gz", voxels, STROKE_AFFINE)
    return folder


def make_spes(folder, seeds, *, nested=False):
    """ISLES 2015 SPES as on Zenodo or, `nested`, with a folder for each image and one label, OT."""
    for seed in seeds:
        scans, label = stroke_phantom(seed)
        images = {"MR_DWI": scans["dwi"], "MR_Tmax": 10 * scans["tmax"], "MR_TTP": 10 * scans["ttp"]}
        images |= {"MR_T1c": scans["dwi"], "MR_CBF": scans["dwi"]}
        labels = {"corelabel": label == 2, "penumbralabel": label > 0, "mergedlabels": label * 7}
        for number, (kind, voxels) in enumerate((images | ({"OT": label > 0} if nested else labels)).items()):
            name = f"VSD.Brain.XX.O.{kind if kind in images else 'OT'}.{70000 + 10 * seed + number}"
            place = (
                f"{seed}/{name}/{name}.nii" if nested else f"Nr{seed}/{kind if kind in labels else ''}/{name}.000.nii"
            )
            save(folder / place, voxels.astype(np.float32), STROKE_AFFINE)
    return folder


STRUCTURES = ["left_hippocampus", "right_hippocampus", "brainstem"]
STRUCTURE_AFFINE = np.diag([1.0, 1.0, 1.0, 1.0])


def structure_phantom(seed=0, shape=(40, 20, 32)):
    """A T1 and a label of `STRUCTURES`. Only their places tell the two hippocampi apart."""
    random = np.random.default_rng(seed)
    places = np.stack(np.meshgrid(*(np.linspace(-1, 1, size) for size in shape), indexing="ij"), -1)
    label = np.zeros(shape, np.uint8)
    for value, centre in enumerate(((-0.45, 0, 0.25), (0.45, 0, 0.25), (0, 0, -0.45)), 1):
        offsets = (places - centre - random.uniform(-0.06, 0.06, 3)) * [1, 0.5, 1]
        label[np.linalg.norm(offsets, axis=-1) < 0.27] = value
    image = (np.array([100, 55, 55, 150])[label] + random.normal(0, 3, shape)) * (
        np.linalg.norm(places, axis=-1) < 0.98
    )
    return image.round().astype(np.int16), label


def make_structure_site(folder, seeds, values=(1, 2, 3), scale=1):
    """A site whose labels hold `values` for the `STRUCTURES`."""
    for seed in seeds:
        image, label = structure_phantom(seed)
        save(folder / f"{seed:02}" / f"{seed:02}_T1w.nii.gz", image * np.int16(scale), STRUCTURE_AFFINE)
        save(folder / f"{seed:02}" / f"{seed:02}_seg.nii.gz", np.uint8([0, *values])[label], STRUCTURE_AFFINE)
    return folder
