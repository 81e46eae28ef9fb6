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

from fedpipeline.datasets.cohort import Cohort
from fedpipeline.federation.messages import Models, Reply, Request, Scores
from fedpipeline.training.bundle import Bundle, complete, without_copy
from fedpipeline.training.trainers.base import SliceTrainer
from fedpipeline.training.validation import training_dice
from fedpipeline.training.weights import copy_of, read_tensors, write_tensors

_building = Lock()  # MONAI builds networks from the global random state


class AbortedError(Exception):
    """The site was told to stop."""


class Site(ClientAlgo):
    """Keeps its optimisers, replay buffer and discriminators in `folder`. It sends weights, counts and scores.

    Args:
        local_epochs: epochs of each bundle in a round; `first_epochs` in round 0.
        rate: a factor on the bundles' learning rates.
        own_models: weights that the site has already trained. It starts round 0 from them.
        on_step: called with the share of the round's steps that is done.
        stop: ends the work at hand, as `abort` does, but no transport clears it.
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
        first_epochs: int | None = None,
        rate: float = 1.0,
        own_models: Models | None = None,
        on_step: Callable[[float], None] = lambda share: None,
        stop: Event | None = None,
    ) -> None:
        self.name, self.bundles, self.cohort = name, bundles, cohort
        self.seed = zlib.crc32(f"{seed}/{name}".encode())
        self.local_epochs, self.folder, self.on_step = local_epochs, folder, on_step
        self.first_epochs, self.own_models = first_epochs or local_epochs, own_models or {}
        self.rate = rate
        self.algos: dict[str, MonaiAlgo] = {}
        self.widths: dict[str, list[int]] = {}
        self.next_round: int | None = None  # the round that the state in memory leads into
        self.steps_done, self.steps_due = 0, 1
        self.aborted, self.stop = Event(), stop

    @property
    def trainers(self) -> dict[str, SliceTrainer]:
        return {name: algo.trainer for name, algo in self.algos.items()}  # type: ignore[misc]

    def answer(self, request: Request) -> Reply:
        """Carry out a request. Every transport calls this."""
        try:
            return self._answer(request)
        except BaseException:
            self.algos = {}  # after an error, an Ignite engine's next run does nothing and keeps its old metrics
            raise

    def _answer(self, request: Request) -> Reply:
        started = time.monotonic()
        widths = {name: list(each) for name, each in request.widths.items()}
        if not self.algos or widths != self.widths:
            self.initialize({"widths": widths})
        data = ExchangeObject(weights=request.models, weight_type=WeightType.WEIGHTS)
        if request.action == "evaluate":
            return Reply(scores=self.evaluate(data, vars(request)).metrics, seconds=time.monotonic() - started)
        if request.action == "train":
            self.train(data, vars(request))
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
        extra = extra or {}
        round_ = extra.get("round", self.next_round or 0)
        if round_ != self.next_round:
            self._resume(round_)
        models = {**(data.weights or {}), **(self.own_models if round_ == 0 else {})}
        epochs = self.local_epochs if round_ else self.first_epochs
        self.next_round, self.steps_done = None, 0
        self.steps_due = epochs * sum(len(trainer.data_loader) for trainer in self.trainers.values())
        for name, trainer in self.trainers.items():
            self._prepare(trainer, models, round_)
            if extra.get("fresh_optimizers"):
                trainer.optimizer.state.clear()
            trainer.freeze(extra.get("frozen", {}).get(name, ()))
            trainer.proximal, self.algos[name].local_epochs = extra.get("proximal", 0.0), epochs
            self.algos[name].train(ExchangeObject(weights=complete(name, models)))
            models[name] = self.algos[name].get_weights().weights
        self._save(round_)
        self.next_round = round_ + 1

    def get_weights(self, extra: dict[str, Any] | None = None) -> ExchangeObject:
        weights: Models = {}
        samples: dict[str, int] = {}
        for name, trainer in self.trainers.items():
            parts = {name: without_copy(self.algos[name].get_weights().weights)}
            parts |= {companion: network.state_dict() for companion, network in trainer.companions.items()}
            weights |= {part: copy_of(tensors) for part, tensors in parts.items()}
            samples |= dict.fromkeys(parts, trainer.data_loader.slices)
        scores = {name: dict(trainer.state.metrics) for name, trainer in self.trainers.items()}
        return ExchangeObject(weights=weights, weight_type=WeightType.WEIGHTS, metrics=scores, statistics=samples)

    def evaluate(self, data: ExchangeObject, extra: dict[str, Any] | None = None) -> ExchangeObject:
        """Each bundle's scores on the validation subjects. With `extra["final"]`, also those of `training_dice`."""
        scores: Scores = {}
        models = {name: complete(name, data.weights or {}) for name in self.algos}
        if self.cohort.validate:
            for name, algo in self.algos.items():
                scores[name] = dict(algo.evaluate(ExchangeObject(weights=models[name])).metrics)
        if (extra or {}).get("final"):
            name, trainer = list(self.trainers.items())[-1]
            validated, evaluator = scores.get(name, {}), self.algos[name].evaluator
            assert evaluator
            evaluator.network.load_state_dict(models[name])
            scores[name] = validated | training_dice(evaluator, trainer.data_loader.subjects, validated)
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
        assert isinstance(algo.trainer, SliceTrainer)
        assert algo.evaluator
        algo.trainer.scale_rates(self.rate)
        algo.trainer.add_event_handler(Events.ITERATION_COMPLETED, self._count_step)
        for engine in (algo.trainer, algo.evaluator):
            engine.add_event_handler(Events.ITERATION_STARTED, self._heed_abort)
        return algo

    def _prepare(self, trainer: SliceTrainer, models: Models, round_: int) -> None:
        trainer.go_to_epoch(round_ and self.first_epochs + (round_ - 1) * self.local_epochs)
        for name, network in trainer.companions.items():
            network.load_state_dict(models[name])

    def _calibrate(self, models: Models, round_: int) -> None:
        for name, trainer in self.trainers.items():
            trainer.network.load_state_dict(complete(name, models))
            self._prepare(trainer, models, round_)
            trainer.calibrate()

    def _count_step(self) -> None:
        self.steps_done += 1
        self.on_step(self.steps_done / self.steps_due)

    def _heed_abort(self) -> None:
        if self.aborted.is_set() or (self.stop and self.stop.is_set()):
            raise AbortedError

    def _saved_before(self, round_: int) -> Sequence[Path]:
        stored = {path.name for path in self.folder.glob("*.pt")}  # a user's copies may lie among them
        return [self.folder / name for earlier in range(round_) if (name := f"{earlier}.pt") in stored]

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
                if state["widths"].get(name) != self.widths.get(name):
                    state["trainers"][name]["optimizer"] = trainer.optimizer.state_dict()
                trainer.load_local_state(state["trainers"][name])
