"""DICOM series of known voxels, as scanners and archives store them."""

import numpy as np
import pydicom
from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset

MARKER = "Marker^Zyzzyva"


def item(**values):
    dataset = Dataset()
    dataset.update(values)
    return dataset


def header(voxels, sop_class, number, **tags):
    dataset = item(
        SOPClassUID=sop_class,
        SOPInstanceUID=uid.generate_uid(),
        PatientName=MARKER,
        PatientID="Zyzzyva",
        StudyInstanceUID="1.2.3",
        SeriesInstanceUID=f"1.2.3.{number}",
        FrameOfReferenceUID="1.2.4",
        SeriesNumber=number,
        SeriesDescription="t1_mprage Zyzzyva",
        Modality="MR",
        ImageType=["ORIGINAL", "PRIMARY"],
        Columns=voxels.shape[0],
        Rows=voxels.shape[1],
        SamplesPerPixel=1,
        PhotometricInterpretation="MONOCHROME2",
        BitsAllocated=16,
        BitsStored=16,
        HighBit=15,
        PixelRepresentation=0,
    )
    dataset.update(tags)
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    return dataset


def geometry(affine, index):
    lps = np.diag([-1, -1, 1, 1]) @ affine
    spacing = np.linalg.norm(lps[:3, :3], axis=0)
    return (
        {"PixelSpacing": spacing[1::-1].round(6).tolist(), "SliceThickness": round(spacing[2], 6)},
        {"ImageOrientationPatient": (lps[:3, :2] / spacing[:2]).T.ravel().round(6).tolist()},
        {"ImagePositionPatient": (lps @ [0, 0, index, 1])[:3].round(4).tolist()},
    )


def pixels(plane):
    return np.ascontiguousarray(plane.T).astype("<u2").tobytes()


def save_series(folder, voxels, affine, number=1, *, name="{}.dcm", syntax=None, edit=None, **tags):
    """A file for each slice, with names in a shuffled order. Returns the files in the slices' order."""
    paths = []
    for index, shuffled in enumerate(np.random.default_rng(number).permutation(voxels.shape[2])):
        measures, orientation, position = geometry(affine, index)
        slope = 1 / (1 + index % 2)
        dataset = header(voxels, uid.MRImageStorage, number, **measures, **orientation, **position, **tags)
        dataset.update({"RescaleSlope": slope, "RescaleIntercept": 0, "PixelData": pixels(voxels[..., index] / slope)})
        if edit:
            edit(dataset)
        if syntax:
            dataset.compress(syntax)
        paths.append(path := folder / name.format(f"{number}x{shuffled}", shuffled % 3))
        path.parent.mkdir(parents=True, exist_ok=True)
        pydicom.dcmwrite(path, dataset, enforce_file_format=True)
    return paths


def save_enhanced(folder, voxels, affine, *, per_frame=False, files=1):
    """Frames in a shuffled order, each with a slope of its own and, `per_frame`, with its own geometry."""
    measures, orientation, _ = geometry(affine, 0)
    placing = {"PixelMeasuresSequence": [item(**measures)], "PlaneOrientationSequence": [item(**orientation)]}
    folder.mkdir(parents=True, exist_ok=True)
    for number, order in enumerate(np.array_split(np.random.default_rng(0).permutation(voxels.shape[2]), files)):
        dataset = header(voxels, uid.EnhancedMRImageStorage, 1, NumberOfFrames=len(order))
        dataset.SharedFunctionalGroupsSequence = [item(**{} if per_frame else placing)]
        dataset.PerFrameFunctionalGroupsSequence = [
            item(
                PlanePositionSequence=[item(**geometry(affine, index)[2])],
                PixelValueTransformationSequence=[item(RescaleSlope=1 / (2 + 2 * (index % 2)), RescaleIntercept=0)],
                **placing if per_frame else {},
            )
            for index in order.tolist()
        ]
        dataset.PixelData = b"".join(pixels(voxels[..., index] * (2 + 2 * (index % 2))) for index in order)
        pydicom.dcmwrite(folder / f"IM_{number}", dataset, enforce_file_format=True)
    return sorted(folder.iterdir())


def private(creator, group, place, vr, value, *, implicit=False):
    """An `edit` that adds a vendor's attribute."""

    def edit(dataset):
        dataset.private_block(group, creator, create=True).add_new(place, vr, value)
        if implicit:
            dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian

    return edit


def save_mosaic(path, voxels, affine, b_value):
    """All slices side by side in one image, whose corner lies as if they were one slice in its middle."""
    columns, rows, count = voxels.shape
    tiles = int(np.ceil(np.sqrt(count)))
    plane = np.zeros((columns * tiles, rows * tiles))
    for index in range(count):
        row, column = divmod(index, tiles)
        plane[column * columns : (column + 1) * columns, row * rows : (row + 1) * rows] = voxels[..., index]
    corner = affine.copy()
    corner[:, 3] = affine @ [(columns - plane.shape[0]) / 2, (rows - plane.shape[1]) / 2, 0, 1]
    measures, orientation, position = geometry(corner, 0)
    kinds = ["ORIGINAL", "PRIMARY", "DIFFUSION", "NONE", "MOSAIC"]
    dataset = header(plane, uid.MRImageStorage, 1, ImageType=kinds, **measures, **orientation, **position)
    dataset.update({"SeriesDescription": "", "PixelData": pixels(plane)})
    private("SIEMENS MR HEADER", 0x19, 0x0A, "US", count)(dataset)
    private("SIEMENS MR HEADER", 0x19, 0x0C, "IS", b_value)(dataset)
    path.parent.mkdir(parents=True, exist_ok=True)
    pydicom.dcmwrite(path, dataset, enforce_file_format=True)


def save_parametric_map(path, sources, voxels, quantity, unit):
    """highdicom's map of floats that were halved, on the grid of the files `sources`."""
    import highdicom

    images = [pydicom.dcmread(source) for source in sources]
    for image in images:
        image.update(dict.fromkeys(["PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID", "StudyDate"], ""))
        image.StudyTime = ""
    mapping = highdicom.pm.RealWorldValueMapping(
        lut_label="map",
        lut_explanation="map",
        unit=highdicom.sr.CodedConcept(unit, "UCUM", unit),
        value_range=(0.0, float(voxels.max())),
        slope=2,
        intercept=0,
        quantity_definition=highdicom.sr.CodedConcept("1", "99TEST", quantity),
    )
    highdicom.pm.ParametricMap(
        source_images=images,
        pixel_array=np.ascontiguousarray(voxels.T / 2, np.float32),
        series_instance_uid=uid.generate_uid(),
        series_number=50,
        sop_instance_uid=uid.generate_uid(),
        instance_number=1,
        manufacturer="x",
        manufacturer_model_name="x",
        software_versions="1",
        device_serial_number="1",
        contains_recognizable_visual_features=False,
        real_world_value_mappings=[mapping],
        window_center=1,
        window_width=2,
    ).save_as(path)
