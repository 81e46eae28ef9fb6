import json

import pytest
import torch

import fedpipeline
from fedpipeline.errors import UsageError
from fedpipeline.remote.kits import Kit
from fedpipeline.remote.member import with_servers_choice
from fedpipeline.remote.wire import FromServer, FromSite, MalformedError, Poll, decode, encode
from fedpipeline.runs.defaults import checked

FILE = "label: 'ward7/*_seg.nii'\nsites:\n  north: {path: scans/ward7, train: [Smith]}\n  server:\n  ../x:\n"


def test_each_kit_holds_its_own_part_and_a_site_can_be_added(tmp_path, cli):
    (file := tmp_path / "federation.yaml").write_text(FILE)
    kits = tmp_path / "kits"
    assert cli("provision", file, "--host", "fl.example.org", "--out", kits).returncode == 0
    assert sorted(path.name for path in kits.glob("[!.]*")) == ["_._x", "north", "server", "server-2"]
    assert {path.stat().st_mode & 0o777 for path in kits.rglob("*.key")} == {0o600}
    for kit in kits.glob("[!.]*"):
        text = "".join(path.read_text() for path in kit.iterdir())
        assert ("Smith" in text, "scans/ward7" in text) == (kit.name == "north",) * 2
        assert not (kit / "root.key").exists()
    assert "ward7" not in (kits / "server/federation.yaml").read_text()

    before = {path: path.read_bytes() for path in (kits / "north").iterdir()}
    file.write_text(FILE + "  south:\n")
    fedpipeline.provision(file, host="fl.example.org", out=kits)
    assert before == {path: path.read_bytes() for path in before}
    assert "south" in Kit.read(kits / "server", server=True).settings.sites
    assert "Give it with --data" in cli("join", kits / "south").stderr
    assert "is a site's kit" in cli("serve", kits / "south").stderr
    assert "other things" in cli("provision", file, "--host", "a", "--out", tmp_path).stderr


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("secure_aggregation: true\nstrategy: median", "can only average"),
        ("secure_aggregation: true\ntask: stroke\nstrategy: matched", "can only average"),
        ("secure_aggregation: true\npreset: paper", "about 1 GB"),
        ("strategy: trimmed_mean\nquorum: 2", "needs three sites"),
        ("secure_aggregation: true\ntask: stroke\nstrategy: median", "can only average"),
        ("task: stroke\nstrategy: fedma\nrounds: 12", "17 layers"),
        ("strategy: median\nweighted: true", "one vote"),
    ],
)
def test_a_combination_that_cannot_work_is_refused(tmp_path, text, reason):
    (file := tmp_path / "federation.yaml").write_text(FILE + text)
    with pytest.raises(UsageError, match=reason):
        fedpipeline.provision(file, host="localhost", out=tmp_path / "kits")
    assert not (tmp_path / "kits").exists()


def test_a_dry_run_shows_the_messages_and_writes_nothing(stroke_file, tmp_path, monkeypatch, cli):
    north = fedpipeline.provision(stroke_file, host="localhost", out=tmp_path / "kits")[1]
    monkeypatch.chdir(tmp_path)
    done = cli("join", north, "--dry-run")
    assert done.returncode == 0
    assert all(word in done.stdout for word in ('"train": 2', '"sumnet_fantom"', '"loss"', '"dice_core"'))
    assert str(stroke_file.parent) not in done.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["kits"]


def test_a_site_takes_no_expression_from_the_server_and_sends_no_free_text():
    own = checked({"sites": {"north": {}}}, "kit")
    assert with_servers_choice(own, {"rounds": 3, "all_csf": False}).rounds == 3
    with pytest.raises(UsageError, match="steps"):
        with_servers_choice(own, {"steps": "$1+1"})
    for payload, side in ((encode(Poll.model_construct(holds="/ward7/Smith")), FromSite), (b"text", FromServer)):
        with pytest.raises(MalformedError):
            decode(payload, side)
    header, models = decode(encode(Poll(holds="a"), {"m": {"w": torch.ones(2)}}), FromSite)
    assert (json.loads(header.model_dump_json())["holds"], models["m"]["w"].tolist()) == ("a", [1, 1])
