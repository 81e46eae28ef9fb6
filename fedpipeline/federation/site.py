"""A site: a MONAI FL client that trains the task's bundles, each through an unmodified `MonaiAlgo`."""

import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from threading import Event, Lock
from typing import Any

from ignite.engine import Events
from monai.fl.client import ClientAlgo, MonaiAlgo
from monai.fl.utils.constants import ExtraItems, WeightType
from monai.fl.utils.exchange_object import ExchangeObject

from fedpipeline.federation.messages import Models, Reply, Request, Scores
from fedpipeline.imaging.cohort import Cohort
from fedpipeline.training.bundle import Bundle, complete, without_copy
from fedpipeline.training.trainer import SliceTrainer
from fedpipeline.training.weights import copy_of, read_tensors, write_tensors

_building = Lock()  # MONAI builds networks from the global random state


class AbortedError(Exception):
    """The site was told to stop."""


class Site(ClientAlgo):
    """Keeps its optimisers and replay buffer in `folder`, and hands out only weights, counts and scores.

    Args:
        local_epochs: epochs of each bundle in a round.
        on_step: called with the share of the round's steps that is done.
    """

    def __init__(
        self,
        name: str,
        bundles: Mapping[str, Bundle],
        cohort: Cohort,
        *,
        seed: int,
        local_epochs: int,
        folder: Path,
        on_step: Callable[[float], None] = lambda share: None,
    ) -> None:
        self.name, self.bundles, self.cohort = name, bundles, cohort
        self.seed = zlib.crc32(f"{seed}/{name}".encode())
        self.local_epochs, self.folder, self.on_step = local_epochs, folder, on_step
        self.algos: dict[str, MonaiAlgo] = {}
        self.widths: dict[str, list[int]] = {}
        self.next_round: int | None = None  # the round that the state in memory leads into
        self.steps_done = 0
        self.aborted = Event()

    @property
    def trainers(self) -> dict[str, SliceTrainer]:
        return {name: algo.trainer for name, algo in self.algos.items()}  # type: ignore[misc]

    def answer(self, request: Request) -> Reply:
        """Carry out a request. Every transport calls this."""
        started = time.monotonic()
        widths = {name: list(each) for name, each in request.widths.items()}
        if not self.algos or widths != self.widths:
            self.initialize({"widths": widths})
        data = ExchangeObject(weights=request.models, weight_type=WeightType.WEIGHTS)
        if request.action == "evaluate":
            return Reply(scores=self.evaluate(data).metrics, seconds=time.monotonic() - started)
        if request.action == "train":
            self.train(data, {"round": request.round, "frozen": request.frozen})
        else:
            self._calibrate(request.models, request.round)
        update = self.get_weights()
        return Reply(
            models=update.weights or {},
            samples=update.statistics,
            scores=update.metrics,
            seconds=time.monotonic() - started,
        )

    def initialize(self, extra: dict[str, Any] | None = None) -> None:
        """Build every bundle afresh, at `extra["widths"]` where it names one."""
        self.widths, self.next_round = (extra or {}).get("widths", {}), None
        with _building:
            self.algos = {
                name: self._algo(bundle.widened(self.widths.get(name))) for name, bundle in self.bundles.items()
            }

    def train(self, data: ExchangeObject, extra: dict[str, Any] | None = None) -> None:
        """Train each bundle in turn, so that the refiner sees the masks of this round's ThreshNet."""
        round_, frozen = (extra or {}).get("round", self.next_round or 0), (extra or {}).get("frozen", {})
        if round_ != self.next_round:
            self._resume(round_)
        models, self.next_round, self.steps_done = dict(data.weights or {}), None, 0
        for name, trainer in self.trainers.items():
            trainer.go_to_epoch(round_ * self.local_epochs)
            trainer.freeze(frozen.get(name, ()))
            self.algos[name].train(ExchangeObject(weights=complete(name, models)))
            models[name] = self.algos[name].get_weights().weights
        self._save(round_)
        self.next_round = round_ + 1

    def get_weights(self, extra: dict[str, Any] | None = None) -> ExchangeObject:
        return ExchangeObject(
            weights={name: copy_of(without_copy(algo.get_weights().weights)) for name, algo in self.algos.items()},
            weight_type=WeightType.WEIGHTS,
            metrics={name: dict(trainer.state.metrics) for name, trainer in self.trainers.items()},
            statistics={name: trainer.data_loader.slices for name, trainer in self.trainers.items()},
        )

    def evaluate(self, data: ExchangeObject, extra: dict[str, Any] | None = None) -> ExchangeObject:
        scores: Scores = {}
        if self.cohort.validate:
            for name, algo in self.algos.items():
                scores[name] = dict(algo.evaluate(ExchangeObject(weights=complete(name, data.weights or {}))).metrics)
        return ExchangeObject(metrics=scores)

    def abort(self, extra: dict[str, Any] | None = None) -> None:
        """Stop at the next step. Safe to call from another thread."""
        self.aborted.set()

    def _algo(self, bundle: Bundle) -> MonaiAlgo:
        overrides: dict[str, Any] = {"train#handlers": [], "initialize": []}
        workflow = bundle.having(cohort=self.cohort, seed=self.seed, threshnet_weights=None, **overrides).workflow()
        algo = MonaiAlgo(
            str(bundle.root), self.local_epochs, send_weight_diff=False, train_workflow=workflow, eval_workflow=workflow
        )
        algo.initialize({ExtraItems.CLIENT_NAME: self.name})
        assert algo.trainer
        assert algo.evaluator
        algo.trainer.add_event_handler(Events.ITERATION_COMPLETED, self._count_step)
        for engine in (algo.trainer, algo.evaluator):
            engine.add_event_handler(Events.ITERATION_STARTED, self._heed_abort)
        return algo

    def _calibrate(self, models: Models, round_: int) -> None:
        for name, trainer in self.trainers.items():
            trainer.network.load_state_dict(complete(name, models))
            trainer.go_to_epoch(round_ * self.local_epochs)
            trainer.calibrate()

    def _count_step(self) -> None:
        self.steps_done += 1
        self.on_step(self.steps_done / self.local_epochs / sum(len(t.data_loader) for t in self.trainers.values()))

    def _heed_abort(self) -> None:
        if self.aborted.is_set():
            raise AbortedError

    def _saved_before(self, round_: int) -> Sequence[Path]:
        return sorted(
            (path for path in self.folder.glob("[0-9]*.pt") if int(path.stem) < round_), key=lambda p: int(p.stem)
        )

    def _save(self, round_: int) -> None:
        """Keep the round before too: the server may be killed before it stores this one."""
        states = {name: trainer.local_state() for name, trainer in self.trainers.items()}
        write_tensors(self.folder / f"{round_}.pt", {"widths": self.widths, "trainers": states})
        for path in self._saved_before(round_)[:-1]:
            path.unlink()

    def _resume(self, round_: int) -> None:
        """Go back to the last whole round before `round_`. An optimiser of other widths starts afresh."""
        if any(trainer.state.iteration for trainer in self.trainers.values()):
            self.initialize({"widths": self.widths})
        if saved := self._saved_before(round_):
            state = read_tensors(saved[-1])
            for name, trainer in self.trainers.items():
                if state["widths"].get(name) == self.widths.get(name):
                    trainer.load_local_state(state["trainers"][name])
