"""Real servers and sites, each a process, on loopback."""

import json
import shutil
import signal
from contextlib import ExitStack

import nibabel as nib
import psutil
import pytest
import torch

import fedpipeline
from benchmarks import kills
from benchmarks.parties import Party, free_port
from fedpipeline.remote.certificates import Authority
from fedpipeline.remote.kits import Kit
from tests import faults
from tests.faults import MARKER
from tests.phantoms import make_stroke_site, make_structure_site


@pytest.fixture
def start(tmp_path):
    """Start a command whose run folder and log are named `name`."""
    with ExitStack() as stack:

        def call(name, command, kit, *options, prepare=None):
            threads = ["--threads", 1] * (command == "join")
            arguments = command, kit, "--out", tmp_path / name, *threads, *options
            return stack.enter_context(Party(tmp_path / f"{name}.log", *arguments, prepare=prepare))

        yield call


def provision(tmp_path, text, out="kits", port=None):
    (tmp_path / "federation.yaml").write_text(text)
    return fedpipeline.provision(
        tmp_path / "federation.yaml", host="localhost", port=port or free_port(), out=tmp_path / out
    )


def metrics(run):
    return json.loads((run / "metrics.json").read_text())


def test_a_killed_server_and_site_end_with_the_embedded_runs_weights(run, federation_file, tmp_path, start):
    file = federation_file.with_name("compared.yaml")
    file.write_text(federation_file.read_text() + "compare: true\n")
    kit, *others = fedpipeline.provision(file, host="localhost", port=free_port(), out=tmp_path / "kits")
    sites = [start(name, "join", each) for name, each in zip("ab", others, strict=True)]
    sites[0].await_output("Waiting for the server")
    server = start("server", "serve", kit)
    for victim, moment in ((server, "round 1/4"), (sites[1], "round 2/4")):
        server.await_output(moment)
        listeners = [
            [each.laddr.ip for each in psutil.Process(party.process.pid).net_connections() if each.status == "LISTEN"]
            for party in (server, *sites)
        ]
        assert listeners == [["127.0.0.1"], [], []]
        victim.kill()
        victim.start()
    server.await_output("round 3/4")
    server.send(signal.SIGINT)
    assert server.wait(20) == 130
    server.start()
    assert [party.wait() for party in (server, *sites)] == [0, 0, 0]

    for name in ("server", "a", "b"):
        assert kills.same_weights(run.path, tmp_path / name)
    for name, site in metrics(tmp_path / "server")["sites"].items():
        for arm in ("federated", "adapted", "alone"):
            assert site[arm]["refiner"] == pytest.approx(run.metrics["sites"][name][arm]["refiner"], abs=0.01)
    assert kills.same_weights(run.path / "adapted/north", tmp_path / "a/adapted/north")
    assert not (tmp_path / "server/adapted").exists()
    own = metrics(tmp_path / "a")
    assert (own["finished"], own["sites"]) == (True, {"north": metrics(tmp_path / "server")["sites"]["north"]})
    assert own["rounds"][-1]["sites"]["<b>[red]x"] == {}
    audit = [json.loads(line) for line in (tmp_path / "a/audit.jsonl").read_text().splitlines()]
    assert {entry["kind"] for entry in audit} == {"hello", "poll", "answer"}
    assert sum("weights" in entry for entry in audit) >= 4
    assert ["image/png" in (tmp_path / name / "report.html").read_text() for name in ("a", "server")] == [True, False]
    assert start("server", "serve", kit).wait() == 2  # finished, and so never replaced unasked


def test_a_faulty_site_is_left_out_returns_and_leaks_nothing(tmp_path, start):
    make_stroke_site(tmp_path / "good", [1, 2])
    for path in sorted(make_stroke_site(tmp_path / MARKER, [3, 4]).glob("*/*")):
        image = nib.load(path)
        image.header["descrip"] = MARKER
        image.to_filename(tmp_path / MARKER / f"{MARKER}{path.name}")
        path.unlink()
    settings = "task: stroke\nstrategy: fedavg\nrounds: 7\nsteps: 2\nfirst_epochs: 1\ndeadline: 5\nquorum: 1\n"
    sites = f"sites:\n  good:\n  bad: {{path: {MARKER}, train: [{MARKER}03]}}\n"
    kit, good, bad = provision(tmp_path, settings + sites)
    parties = [
        start("server", "serve", kit),
        start("a", "join", good, "--data", tmp_path / "good"),
        start("b", "join", bad, prepare=faults.misbehave),
    ]
    assert [party.wait() for party in parties] == [0, 0, 0]
    assert [record["absent"].get("bad") for record in metrics(tmp_path / "server")["rounds"]] == [
        "it failed; its own output says why",
        "its weights are not finite",
        "its weights have the wrong names or shapes",
        "its sample count is absurd",
        "it failed; its own output says why",
        "it missed the deadline",
        None,
    ]
    assert kills.same_weights(tmp_path / "server", tmp_path / "b")
    assert "bad was left out of round 5" in parties[0].output
    assert all(cause in parties[2].output for cause in (MARKER, "Traceback", "No space left"))
    servers = [tmp_path / "server.log", *(tmp_path / "server").rglob("*"), *kit.iterdir(), tmp_path / "b/audit.jsonl"]
    assert [path for path in servers if path.is_file() and MARKER.encode() in path.read_bytes()] == []


def test_secure_aggregation_gives_the_plain_mean_and_the_server_no_model(stroke_file, tmp_path):
    file, secure = stroke_file.with_name("secure.yaml"), "first_epochs: 1\ncompare: true\nsecure_aggregation: true"
    file.write_text(stroke_file.read_text().replace("rounds: 4", "rounds: 2") + secure)
    with ExitStack() as stack:
        assert [party.wait() for party in kills.networked(file, tmp_path, stack).values()] == [0, 0, 0]
    plain = fedpipeline.run_federation(file, out=tmp_path / "plain")
    ours, theirs = (
        torch.load(run / "bundles/sumnet_fantom/models/model.pt") for run in (tmp_path / "site-0", plain.path)
    )
    assert max((ours[key] - theirs[key]).abs().mean() for key in ours) < 1e-3
    assert not (tmp_path / "server/bundles").exists()
    stored = torch.load(tmp_path / "server/checkpoints/federated.pt")["state"]["models"]["sumnet_fantom"]

    import tenseal

    keys = tenseal.context_from((tmp_path / "kits/server/context.tenseal").read_bytes())
    with pytest.raises(ValueError, match="secret"):
        tenseal.ckks_vector_from(keys, stored["sealed.0"].numpy().tobytes()).decrypt()


def test_wrong_kits_are_refused_with_the_cause_and_ctrl_c_leaves_nothing(stroke_file, tmp_path, start):
    text = f"task: stroke\nsites:\n  north: {stroke_file.parent / 'north'}\n  south: {stroke_file.parent / 'south'}\n"
    port = free_port()
    kit, north, _ = provision(tmp_path, text, port=port)
    server = start("server", "serve", kit)
    server.await_output("Listening")

    def edited(name, file, old, new):
        copy = shutil.copytree(north, tmp_path / "edited" / name)
        (copy / file).write_text((copy / file).read_text().replace(old, new))
        return copy

    expired, mixed = (edited(name, "kit.json", "", "") for name in ("expired", "mixed"))
    Authority(tmp_path / "kits/.authority").equip(Kit.read(expired, server=False).credentials, days=0)
    foreign = provision(tmp_path, text, "foreign", port)[1]
    for name in ("client.crt", "client.key"):
        shutil.copy(foreign / name, mixed)
    refused = [
        (foreign, None, "belongs to another federation"),
        (mixed, None, "issued by another federation"),
        (expired, None, "expired on"),
        (edited("host", "kit.json", "localhost", "127.0.0.1"), None, "has another host name"),
        (edited("classes", "federation.yaml", "penumbra", "rim"), None, "['rim', 'core'] at the site, but ['penumbra'"),
        (north, faults.other_version, f"version is 0.0.1 at the site, but {fedpipeline.__version__} at the server"),
        (provision(tmp_path, text.replace("north:", "late:"), port=port)[1], None, "not in the server's kit"),
    ]
    for number, (each, prepare, cause) in enumerate(refused):
        site = start(str(number), "join", each, prepare=prepare)
        assert site.wait() == 1
        assert cause in site.output
    assert "north was refused: classes is" in server.output

    site = start("north", "join", north)  # its kit still works, though the kits were made again
    server.await_output("north has joined")
    for party in (server, site):
        assert psutil.Process(party.process.pid).children() == []
        party.send(signal.SIGINT)
        assert party.wait(20) == 130


def test_a_site_added_later_joins_a_run_that_fine_tunes_with_the_median(stroke_run, stroke_file, tmp_path, start):
    folder, port = stroke_file.parent / "south", free_port()
    text = f"start_from: {stroke_run.path}\nstrategy: median\nrounds: 6\nsteps: 1\nfirst_epochs: 1\nsites:\n"
    kit, *kits = provision(tmp_path, text := text + "".join(f"  {name}: {folder}\n" for name in "abc"), port=port)
    server, sites = start("server", "serve", kit), [start(each.name, "join", each) for each in kits]
    server.await_output("round 1/6")
    server.kill()
    sites.append(start("d", "join", provision(tmp_path, f"{text}  d: {folder}\n", port=port)[-1]))
    server.start()
    assert [party.wait() for party in (server, *sites)] == [0] * 5
    result = metrics(tmp_path / "server")
    assert [sorted(result["rounds"][index]["sites"]) for index in (0, -1)] == [list("abc"), list("abcd")]
    assert result["sites"]["d"]["federated"]["sumnet_fantom"]["whole_dice"] > 0.8


def test_sites_with_unlike_labels_are_planned_for_and_end_with_the_embedded_weights(
    custom_file, custom_run, tmp_path, start
):
    kit, *others = fedpipeline.provision(custom_file, host="localhost", port=free_port(), out=tmp_path / "kits")
    server, sites = start("server", "serve", kit), [start(each.name, "join", each) for each in others[:2]]
    sites[0].await_output("Waiting for the other sites")
    sites.append(start("west", "join", others[2]))
    server.await_output("round 2/10")
    server.kill()
    server.start()
    assert [party.wait() for party in (server, *sites)] == [0] * 4
    assert all(kills.same_weights(custom_run.path, tmp_path / name) for name in ("server", "south"))
    config = "bundles/unet/configs/inference.json"
    assert (tmp_path / "south" / config).read_text() == (custom_run.path / config).read_text()
    hello = json.loads((tmp_path / "west/audit.jsonl").read_text().splitlines()[0])
    assert list(hello["summary"]["classes"]) == ["left_hippocampus+right_hippocampus", "brainstem"]


def test_a_class_that_no_site_has_is_named_to_all_before_training(tmp_path, start):
    make_structure_site(tmp_path / "a", [1], (1, 2, 0))
    kit, own = provision(tmp_path, "task: custom\nclasses: [left_x, right_x, pons]\nsites: {a: a}\n")
    for party in (start("server", "serve", kit), start("site", "join", own)):
        assert party.wait() == 1
        assert "No training label marks any pons" in party.output
    assert not list(tmp_path.glob("*/checkpoints/**/*.pt"))


def test_a_server_never_takes_over_another_federations_run(stroke_file, stroke_run, tmp_path, cli):
    out = shutil.copytree(stroke_run.path, tmp_path / "run")
    (out / "metrics.json").write_text(json.dumps(stroke_run.metrics | {"finished": False}))
    kit = fedpipeline.provision(stroke_file, host="localhost", port=free_port(), out=tmp_path / "kits")[0]
    assert "a run of another federation" in cli("serve", kit, "--out", out).stderr


def test_a_site_leaves_a_server_that_overreaches(federation_file, tmp_path, start):
    kit, north = provision(tmp_path, f"sites:\n  north: {federation_file.parent / 'north'}\n")
    start("server", "serve", kit, prepare=faults.overreach)
    site = start("north", "join", north)
    assert site.wait() == 1
    assert "tried to set secure_aggregation" in site.output


def test_a_runner_that_is_killed_at_random_ends_with_unbroken_weights(stroke_file, stroke_run, tmp_path):
    with kills.embedded(stroke_file, tmp_path / "run") as runner:
        runner.await_output("round 1/4")
        assert kills.harass({tmp_path / "run": runner}, kills=4, longest=1.5) >= 1
    assert kills.same_weights(stroke_run.path, tmp_path / "run")
