"""Labels as 3D Slicer and DICOM tools store them."""

import highdicom
import numpy as np
import pydicom
import SimpleITK
from nibabel import affines

from fedpipeline.io.volume import as_itk
from tests.phantoms import AFFINE


def save_slicers(path, layers, segments, affine=AFFINE, *, cropped=False):
    """`segments` lists each one's name, layer and value. Slicer 4.10 stored only the name."""
    marked = np.argwhere(np.any(layers, axis=0))
    start, stop = (marked.min(0), marked.max(0) + 1) if cropped else ((0, 0, 0), layers[0].shape)
    moved = affine @ affines.from_matvec(np.eye(3), start)
    images = [as_itk(np.uint8(each[tuple(map(slice, start, stop, strict=True))]), moved) for each in layers]
    image = SimpleITK.Compose(images) if len(images) > 1 else images[0]
    for number, segment in enumerate(segments):
        for key, value in zip(("Name", "Layer", "LabelValue"), segment, strict=False):
            image.SetMetaData(f"Segment{number}_{key}", str(value))
    path.parent.mkdir(parents=True, exist_ok=True)
    SimpleITK.WriteImage(image, path, useCompression=True)
    return path


def save_dicom_seg(path, slices, masks, kind="BINARY", *, coded=False):
    """`masks` gives the segments by name. If `coded`, only their types bear it. Empty frames are left out."""
    sources = [pydicom.dcmread(each) for each in slices]
    for source in sources:
        source.update(dict.fromkeys(["PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID", "StudyDate"], ""))
        source.StudyTime = ""
    tissue = highdicom.sr.CodedConcept("85756007", "SCT", "Tissue")
    segments = []
    for number, name in enumerate(masks, 1):
        code = highdicom.sr.CodedConcept(str(number), "99TEST", name)
        label, kind_of_segment = (f"Segment {number}", code) if coded else (name, tissue)
        segments.append(highdicom.seg.SegmentDescription(number, label, tissue, kind_of_segment, "MANUAL"))
    frames = np.stack([each.T for each in masks.values()], -1).astype(np.float32 if kind == "FRACTIONAL" else np.uint8)
    identity = (highdicom.UID(), 99, highdicom.UID(), 1, "maker", "model", "1", "1")
    path.parent.mkdir(parents=True, exist_ok=True)
    highdicom.seg.Segmentation(sources, frames, kind, segments, *identity).save_as(path)
    return path
