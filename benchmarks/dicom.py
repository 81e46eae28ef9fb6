"""The time and memory of sorting large DICOM studies, and of taking a real series to its masks and its SEG.

    python -m benchmarks.dicom                                        # sorting
    python -m benchmarks.dicom --series FOLDER [--before CHECKOUT]    # the real series

`--before` is a checkout of another commit, which is timed on the real series too.
"""

import argparse
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.process import Cost, measure

SERIES, FILES, REPEATS = 30, 5000, 3
STUDY = "1.2.826.0.1.9000"  # other studies differ in its last digit
PLACE = 77000  # that of a series' first slice, in mm and in its UID; other slices count on from it
SORT = """
import sys
from pathlib import Path
from fedpipeline.datasets.inputs import find_scans
from fedpipeline.tasks import SHIPPED_TASK as task
print(*(case.scans(task)[0].number for case in find_scans([Path(sys.argv[1])], task)))
"""
TO_NIFTI = """
import sys
from dataclasses import replace
from pathlib import Path
from fedpipeline.datasets.inputs import find_scans
from fedpipeline.io.volume import read_volume, write_volume
from fedpipeline.tasks import SHIPPED_TASK as task
write_volume(replace(read_volume(find_scans([Path(sys.argv[1])], task)[0].scans(task)[0]), path=Path(sys.argv[2])))
"""


def write_studies(folder: Path, count: int) -> None:
    """Studies with one T1, series 1, whose headers have as many attributes as a scanner's: 200, and 20 kB."""
    import io

    import pydicom

    image = pydicom.Dataset()
    image.update({"SOPClassUID": pydicom.uid.MRImageStorage, "Modality": "MR", "StudyInstanceUID": STUDY})
    image.update({"PatientID": STUDY, "ImageType": ["ORIGINAL", "PRIMARY", "M"], "ScanningSequence": "SE"})
    image.update({"ImageOrientationPatient": [1, 0, 0, 0, 1, 0], "PixelSpacing": [1, 1], "Rows": 16, "Columns": 16})
    image.update({"BitsAllocated": 16, "BitsStored": 16, "PixelRepresentation": 0, "PixelData": bytes(512)})
    for element in range(175):
        image.private_block(0x21, "FILLER", create=True).add_new(element, "LO", "x" * 64)
    image.private_block(0x29, "FILLER", create=True).add_new(0, "OB", bytes(8000))
    image.ensure_file_meta()
    image.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
    templates = []
    for number in range(1, SERIES + 1):
        image.update({"SeriesNumber": number, "SeriesInstanceUID": f"{STUDY}.{number}", "SeriesDescription": "scan"})
        image.update({"EchoTime": 10 if number == 1 else 90, "RepetitionTime": 500 if number == 1 else 4000})
        image.update({"SOPInstanceUID": f"{STUDY}.{number}.{PLACE}", "ImagePositionPatient": ["0", "0", str(PLACE)]})
        image.save_as(file := io.BytesIO(), enforce_file_format=True)
        templates.append(file.getvalue())
    for study in range(count):
        (folder / f"p{study}").mkdir()
        own = [each.replace(STUDY.encode(), f"{STUDY[:-1]}{study}".encode()) for each in templates]
        for index in range(FILES):
            content = own[index % SERIES].replace(b"%d" % PLACE, b"%d" % (PLACE + index // SERIES))
            (folder / f"p{study}/IM{index:05}").write_bytes(content)


def sorting(scratch: Path) -> None:
    with ProcessPoolExecutor(1) as pool:  # so that this process stays small
        pool.submit(write_studies, scratch, 10).result()
    for count, folder in ((1, scratch / "p0"), (10, scratch)):
        cost = measure(sys.executable, "-c", SORT, folder)
        assert cost.printed.split() == ["1"] * count
        print(
            f"Sorting {count} × {FILES:,} files in {SERIES} series: "
            f"{cost.seconds:.1f} s, {cost.cpu_seconds:.1f} CPU s, {cost.peak_mib:.0f} MiB"
        )


def segmenting(series: Path, before: Path | None, scratch: Path) -> None:
    measure(sys.executable, "-c", TO_NIFTI, series, nifti := scratch / "scan.nii")
    here = Path(__file__).parents[1]
    runs = {"DICOM to masks and SEG": (series, here), "The same as .nii to masks": (nifti, here)}
    if before:
        runs["DICOM before"] = series, before.resolve()
    costs: dict[str, list[Cost]] = {name: [] for name in runs}
    for _ in range(REPEATS):
        for name, (scan, checkout) in runs.items():
            out = scratch / str(time.monotonic_ns())
            command = sys.executable, "-P", "-m", "fedpipeline", "segment", scan, "--out", out
            costs[name].append(measure(*command, variables={"PYTHONPATH": str(checkout)}))
    for name, each in costs.items():
        seconds, cpu = median(cost.seconds for cost in each), median(cost.cpu_seconds for cost in each)
        print(f"{name}: {seconds:.1f} s, {cpu:.1f} CPU s, {each[0].peak_mib:.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--series", type=Path, help="a folder with one real series")
    parser.add_argument("--before", type=Path)
    given = parser.parse_args()
    with TemporaryDirectory() as scratch:
        if given.series:
            segmenting(given.series, given.before, Path(scratch))
        else:
            sorting(Path(scratch))


if __name__ == "__main__":
    main()
