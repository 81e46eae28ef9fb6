"""Measurements that are kept as they are made, so that a long benchmark can be stopped and resumed."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from urllib.parse import quote

from benchmarks.process import Cost
from fedpipeline.storage import write_text


@dataclass(frozen=True)
class Ledger:
    folder: Path

    def cost(self, name: str, run: Callable[[], Cost], *, repeats: int = 1) -> Cost:
        """The median run, or the faster of two, with the highest peak of all."""
        path = self.folder / f"{quote(name, safe=' ,')}.json"
        if not path.exists():
            runs = sorted((run() for _ in range(repeats)), key=lambda cost: cost.seconds)
            peak = max(cost.peak_mib for cost in runs)
            write_text(path, json.dumps(asdict(runs[(repeats - 1) // 2]) | {"peak_mib": peak}))
            print(f"{name}: {runs[(repeats - 1) // 2].seconds:.2f} s", flush=True)
        return Cost(**json.loads(path.read_bytes()))
