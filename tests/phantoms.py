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
