import subprocess
import sys

import pytest

from data_prep import ibsr
from fedpipeline.runs.federation_spec import FederationSpec

NITRC = ("_ana_strip", "_segTRI_ana", "_ana", "_ana_brainmask", "_seg_ana", "_segTRI_fill_ana")
PUBLIC = (1, 3, 4, 5, 6, 7, 8, 9, 11, 13, 16, 17, 18)


def prepared(folder, numbers, endings):
    for number in numbers:
        (subject := folder / f"download/IBSR_{number:02}").mkdir(parents=True)
        for ending in endings:
            (subject / f"{subject.name}{ending}.nii.gz").write_text(ending)
    subprocess.run([sys.executable, ibsr.__file__, folder / "download", folder / "out"], check=True)
    return {file.stem: FederationSpec.read(file, {}, {}).cohorts for file in (folder / "out").glob("*.yaml")}


@pytest.mark.parametrize(
    ("numbers", "endings", "sizes"),
    [
        (range(1, 19), NITRC, {"scanners": [8, 6, 4], "10-4-4": [10, 4, 4], "6-6-6": [6, 6, 6]}),
        (PUBLIC, ("", "_seg"), {"scanners": [6, 4, 3], "10-4-4": [7, 3, 3], "6-6-6": [5, 4, 4]}),
    ],
)
def test_either_naming_gives_the_sites_and_partitions(tmp_path, numbers, endings, sizes):
    federations = prepared(tmp_path, numbers, endings)
    assert {name: [len(c.train + c.validate) for c in sites.values()] for name, sites in federations.items()} == sizes
    for sites in federations.values():
        records = [record for cohort in sites.values() for record in cohort.train + cohort.validate]
        assert len({record["name"] for record in records}) == len(numbers)
        assert {(record["image"][0].read_text(), record["label"].read_text()) for record in records} == {endings[:2]}
        assert all(cohort.train and cohort.validate for cohort in sites.values())
        assert not {record["name"] for c in sites.values() for record in c.train} & {"IBSR_11", "IBSR_13", "IBSR_17"}
