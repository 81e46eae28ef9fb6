"""Kill the runner, the server and the sites at random moments, and check what each kill leaves and costs.

python -m benchmarks.kills FILE OUT --kills 20
"""

import argparse
import json
import random
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

import fedpipeline
from benchmarks.parties import Party, free_port
from fedpipeline.runs.defaults import checked
from fedpipeline.runs.run_folder import RunFolder
from fedpipeline.runs.settings_file import read_file
from fedpipeline.training.weights import read_tensors


def rounds_stored(run: Path) -> int:
    """Open every file of a run folder, which raises if one is broken."""
    for path in run.rglob("[!.]*"):
        if path.suffix == ".pt":
            read_tensors(path)
        elif path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.name == "federation.yaml":
            checked(read_file(path), path)
    stored = RunFolder(run).load("federated")
    return stored[0].round if stored else 0


def harass(parties: Mapping[Path, Party], *, kills: int, longest: float, seed: int = 0) -> int:
    """Kill and restart parties, given by their run folders, the runner or the server first. Returns the kills made.

    The round that is under way may be lost, but none that was announced.
    """
    chance, (run, leader) = random.Random(seed), next(iter(parties.items()))
    made = 0
    while made < kills:
        time.sleep(chance.uniform(0.05, 1) * longest)
        folder, victim = (run, leader) if made % 2 == 0 else chance.choice(list(parties.items())[1:] or [(run, leader)])
        if RunFolder(run).is_over():
            break
        victim.kill()
        made += 1
        lines = [line for line in leader.output.splitlines() if line.startswith("federated: round")]
        announced = int(lines[-1].split()[2].partition("/")[0]) if lines else 0
        if rounds_stored(run) < announced or len(lines) > announced:
            raise RuntimeError(f"Kill {made} lost a whole round.")
        rounds_stored(folder)
        victim.start()
    for party in parties.values():
        if party.wait(1800) and "holds a finished run" not in party.output:
            raise RuntimeError(party.output)
    return made


def embedded(file: Path, run: Path) -> Party:
    return Party(run.with_suffix(".log"), "run-federation", file, "--out", run)


def networked(file: Path, out: Path, stack: ExitStack) -> dict[Path, Party]:
    server, *sites = fedpipeline.provision(file, host="localhost", port=free_port(), out=out / "kits")
    parties = {out / "server": Party(out / "server.log", "serve", server, "--out", out / "server")}
    for number, kit in enumerate(sites):
        run = out / f"site-{number}"
        parties[run] = Party(run.with_suffix(".log"), "join", kit, "--out", run, "--threads", 1)
    return {run: stack.enter_context(party) for run, party in parties.items()}


def same_weights(first: Path, second: Path) -> bool:
    files = [path.relative_to(first) for path in first.glob("bundles/*/models/model.pt")]
    pairs = [(read_tensors(first / file), read_tensors(second / file)) for file in files]
    return bool(pairs) and all(value.equal(theirs[key]) for ours, theirs in pairs for key, value in ours.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--longest", type=float, default=4, help="seconds between kills")
    given = parser.parse_args()
    given.out.mkdir(parents=True)
    with ExitStack() as stack:
        stack.enter_context(embedded(given.file, given.out / "unbroken")).wait(1800)
        for name in ("embedded", "networked"):
            run = given.out / name
            parties = {run: stack.enter_context(embedded(given.file, run))} if name == "embedded" else None
            parties = parties or networked(given.file, run, stack)
            made = harass(parties, kills=given.kills, longest=given.longest)
            same = all(same_weights(given.out / "unbroken", folder) for folder in parties)
            print(f"{name}: {made} kills, no whole round lost, no file broken; the unbroken run's weights: {same}")


if __name__ == "__main__":
    main()
