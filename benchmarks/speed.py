"""The tables of `benchmarks.compare` that time each feature through each interface."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

from benchmarks import interfaces
from benchmarks.interfaces import COMMAND, WAYS, in_bundle, in_python
from benchmarks.ledger import Ledger
from benchmarks.page import table
from benchmarks.peers import Peers
from benchmarks.process import Cost, measure
from fedpipeline.machine import shipped_bundle
from fedpipeline.tasks import TASKS

CASES = {
    "ibsr": "IBSR 11",
    "oasis": "OASIS 1001",
    "thick": "OASIS 1002 in 5 mm slices",
    "head-1mm": "a 1 mm head",
    "head": "a 0.5 mm head",
    "stroke": "ISLES 2022 case 4",
}
MODELS = {
    ("tissue", "compact"): ("ibsr", "oasis", "thick"),
    ("tissue", "paper"): ("ibsr",),
    ("stroke", "compact"): ("stroke",),
    ("stroke", "paper"): ("stroke",),
}
SHIPPED = ("ibsr", "oasis", "thick", "head-1mm", "head")
STEPS = {"compact": 40, "paper": 1}
STROKE = {"channels": ["dwi", "adc"], "classes": ["lesion"]}
PEER_REPEATS = {"ibsr": 2}  # the first case also warms a peer's files
REPEATS = {"command": 5, "Python": 3, "bundle": 1}
MANY = 100
LABEL = "MONAI Label"


@dataclass(frozen=True)
class Speed:
    out: Path
    ledger: Ledger

    def shipped(self) -> str:
        """The shipped model with all its outputs. Atropos cannot remove a skull, so heads are set beside IBSR 11."""
        cases, bundle = {case: self._input("cases", case) for case in SHIPPED}, shipped_bundle("refiner")
        rows = {}
        for case, scan in cases.items():
            runs = {way: partial(interfaces.segment, way, scan, bundle) for way in WAYS}
            rows[case] = [self.ledger.cost(f"shipped {case}, {way}", runs[way], repeats=REPEATS[way]) for way in WAYS]
        with interfaces.labelling(cases, bundle) as server:
            for case, row in rows.items():
                row.append(self.ledger.cost(f"shipped {case}, {LABEL}", partial(server.infer, case), repeats=3))
        lines = []
        for case, row in rows.items():
            peer = None if case.startswith("head") else self._atropos(case)
            ratio = f"{peer.seconds / row[0].seconds:.1f}" if peer else ""
            lines.append([CASES[case], *map(cell, [*row, peer]), ratio])
        return table(["scan", *WAYS, LABEL, "Atropos", "× Atropos"], lines)

    def segmenting(self) -> str:
        rows = []
        for (task, preset), cases in MODELS.items():
            served = self._served(task, preset)
            for case in cases:
                peers = self._peers(case, task)
                repeats = 3 if preset == "compact" else 1
                ours = {
                    way: self.ledger.cost(
                        f"segment {case}, {preset}, {way}",
                        partial(interfaces.segment, way, self._input("cases", case), self._trained(task, preset)),
                        repeats=repeats if way != "bundle" else 1,
                    )
                    for way in WAYS
                }
                ratios = [f"{peer.seconds / ours['command'].seconds:.1f}" if peer else "" for peer in peers]
                cells = [cell(cost) for cost in (*ours.values(), served[case], *peers)]
                rows.append([f"{task}, `{preset}`", CASES[case], *cells, *ratios])
        return table(["model", "scan", *WAYS, LABEL, "Atropos", "nnU-Net", "× Atropos", "× nnU-Net"], rows)

    def many(self) -> str:
        site, bundle = self._input("sites", "many"), self._trained("tissue", "compact")
        atropos = self._atropos_on_many()
        rows = []
        for way in ("command", "bundle"):
            cost = self.ledger.cost(f"segment many, {way}", partial(interfaces.segment, way, site, bundle, masks=MANY))
            rows.append([f"segment, by {way}", cell(cost), f"{atropos / cost.seconds:.1f}"])
        rows.append(["`check`", cell(self.ledger.cost("check many", partial(measure, COMMAND, "check", site))), ""])
        file = self._file("many", rounds=2, sites={"a": str(site)})
        cost = self.ledger.cost("train many", partial(interfaces.train, "command", file, site, bundle))
        rows.append(["`run-federation`, two rounds", cell(cost), ""])
        return table([f"{MANY} cases", "seconds (MiB)", "× Atropos"], rows)

    def others(self) -> str:
        rows = [*self._training_rows()]
        site, bundle = self._input("sites", "tissue"), self._trained("tissue", "compact")
        scan, label = site / "a_T1w.nii.gz", site / "a_seg.nii.gz"
        with TemporaryDirectory() as scratch:
            measure(
                COMMAND,
                "segment",
                scan,
                "--model",
                bundle,
                "--out",
                mask := Path(scratch, "mask.nii.gz"),
                statuses=(0, 1),
            )
            for part in (scan, label):  # of two subjects, the bundle validates on one
                Path(scratch, "site").mkdir(exist_ok=True)
                Path(scratch, "site", part.name).symlink_to(part)
                Path(scratch, "site", f"b{part.name[1:]}").symlink_to(self._input("sites", f"many/0{part.name[1:]}"))
            features = {
                "check a case": {"command": [COMMAND, "check", site], "Python": in_python("check", site)},
                "evaluate a case": {
                    "command": [COMMAND, "evaluate", mask, label],
                    "Python": in_python("evaluate", mask, label),
                    "bundle": in_bundle(bundle, "evaluate", "--dataset_dir", Path(scratch, "site")),
                },
            }
            for feature, ways in features.items():
                costs = {way: self.ledger.cost(f"{feature}, {way}", partial(measure, *ways[way])) for way in ways}
                rows.append([feature, *(cell(costs.get(way)) for way in (*WAYS, LABEL))])
        return table(["feature", *WAYS, LABEL], rows)

    def _training_rows(self) -> Iterator[list[str]]:
        for task, preset in MODELS:
            train = partial(interfaces.train, file=self._brief(task, preset), site=self._input("sites", task))
            costs = [self._first_run(task, preset)] + [
                self.ledger.cost(
                    f"train {task}, {preset}, {way}", partial(train, way, bundle=self._trained(task, preset))
                )
                for way in WAYS[1:]
            ]
            feature = f"train {task}, `{preset}`, {STEPS[preset]} step{'s' * (STEPS[preset] > 1)}"
            yield [feature, *map(cell, [*costs, self._served(task, preset)["train"]])]

    def _served(self, task: str, preset: str) -> dict[str, Cost]:
        """One server answers all of a model's requests. It starts only if one of them is still to be measured."""
        cases = {case: self._input("cases", case) for case in MODELS[task, preset]}
        with ExitStack() as stack:

            @cache
            def server() -> interfaces.Label:
                site = cases | {"labelled": self._input("sites", task)}
                return stack.enter_context(interfaces.labelling(site, self._trained(task, preset)))

            requests: dict[str, Callable[[], Cost]] = {case: lambda c=case: server().infer(c) for case in cases}  # type: ignore[misc]
            requests["train"] = lambda: server().train()
            return {
                name: self.ledger.cost(
                    f"{LABEL}, {task}, {preset}, {name}",
                    request,
                    repeats=3 if preset == "compact" and name != "train" else 1,
                )
                for name, request in requests.items()
            }

    def _peers(self, case: str, task: str) -> tuple[Cost | None, Cost]:
        nnunet = partial(Peers(self.out).nnunet, self._input("peers", case), task)
        atropos = self._atropos(case) if task == "tissue" else None
        return atropos, self.ledger.cost(f"nnU-Net, {case}", nnunet, repeats=PEER_REPEATS.get(case, 1))

    def _atropos(self, case: str) -> Cost:
        atropos = partial(Peers(self.out).atropos, self._input("peers", case))
        return self.ledger.cost(f"Atropos, {case}", atropos, repeats=PEER_REPEATS.get(case, 1))

    def _atropos_on_many(self) -> float:
        return MANY * mean(float(self._atropos(case).printed) for case in ("ibsr", "oasis"))

    def _trained(self, task: str, preset: str) -> Path:
        self._first_run(task, preset)
        return self.out / f"runs/{task}-{preset}/bundles" / TASKS[task].bundles[-1]

    def _first_run(self, task: str, preset: str) -> Cost:
        options = self._brief(task, preset), "--out", self.out / f"runs/{task}-{preset}", "--overwrite"
        return self.ledger.cost(
            f"train {task}, {preset}, command", partial(measure, COMMAND, "run-federation", *options)
        )

    def _brief(self, task: str, preset: str) -> Path:
        schedule = {"rounds": 1, "local_epochs": 1, "first_epochs": 1, "steps": STEPS[preset]}
        settings = {"task": task, "preset": preset, **schedule, **(STROKE if task == "stroke" else {})}
        return self._file(f"{task}-{preset}", **settings, sites={"a": str(self._input("sites", task))})

    def _file(self, name: str, **settings: object) -> Path:
        (path := self.out / f"inputs/{name}.yaml").write_text(json.dumps(settings))
        return path

    def _input(self, kind: str, name: str) -> Path:
        return self.out / "inputs" / kind / name


def cell(cost: Cost | None) -> str:
    return f"{cost.seconds:.{2 if cost.seconds < 10 else 1}f} ({cost.peak_mib:,.0f})" if cost else ""
