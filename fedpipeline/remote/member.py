"""A site's part in a networked run: what it does with each order, and what it answers."""

import traceback
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from pydantic import ValidationError

from fedpipeline.datasets.cohort import Cohort
from fedpipeline.errors import InputError, RunError
from fedpipeline.federation.messages import Models, Reply, Request, Scores
from fedpipeline.federation.progress import Progress
from fedpipeline.federation.site import AbortedError
from fedpipeline.federation.strategies.averaging import State
from fedpipeline.remote.kits import ENCRYPTION_KEYS, Kit, terms_of
from fedpipeline.remote.wire import Answer, Hello, Order
from fedpipeline.runs.local_sites import LocalExperiment
from fedpipeline.runs.recipe import Recipe
from fedpipeline.runs.run_folder import RunFolder
from fedpipeline.runs.settings import Settings, checked

# The settings that a site takes from the server: numbers, and choices from fixed lists.
SERVERS_CHOICE = {
    *("strategy", "weighted", "proximal", "trim", "matching", "discriminators", "batch_norm", "transposed", "planes"),
    *("rounds", "patience", "local_epochs", "first_epochs", "steps", "validate_every", "seed", "compare", "rate"),
}


def hello_of(settings: Settings, cohort: Cohort) -> Hello:
    return Hello(
        terms=terms_of(settings), train=len(cohort.train), validation=len(cohort.validate), simulated=cohort.simulated
    )


def with_servers_choice(own: Settings, sent: Mapping[str, Any]) -> Settings:
    if others := sorted(sent.keys() - SERVERS_CHOICE):
        raise RunError(f"The server tried to set {', '.join(others)}, which only a site may. This site has left.")
    return checked({**own.model_dump(by_alias=True, exclude=SERVERS_CHOICE), **sent}, "the server's settings")


class Member:
    """Runs only the installed bundles, on settings that it has checked."""

    def __init__(
        self, kit: Kit, settings: Settings, cohort: Cohort, folder: RunFolder, *, threads: int, progress: Progress
    ) -> None:
        self.kit, self.name, self.progress = kit, str(kit.card.site), progress
        self.experiment = LocalExperiment(
            Recipe(settings), folder, {self.name: cohort}, threads=threads, progress=progress
        )
        self.site = self.experiment.site("federated", self.name)
        self.site.initialize()
        self.experiment.stop = self.site.aborted
        self.rounds_done: int | None = None

    def carry_out(self, order: Order, models: Models) -> tuple[Answer, Models] | None:
        """The answer and its update, or None if the order was dropped. A failure's cause stays at the site."""
        try:
            reply = self._reply(order, self.sealer.unseal(models) if self.sealer else models)
        except AbortedError:
            return None
        except Exception as error:
            cause = str(error) if isinstance(error, InputError | RunError | OSError) else traceback.format_exc()
            self.progress.note(
                f"This site failed in round {order.round}. The server is told no more than that.\n{cause}"
            )
            return Answer(order=order.id, failure="error"), {}
        try:
            answer = Answer(order=order.id, samples=reply.samples, scores=reply.scores, seconds=reply.seconds)
            return answer, self.sealer.seal(reply.models) if self.sealer and reply.models else reply.models
        except (ValidationError, InputError):
            self.progress.note(f"This site's update in round {order.round} is not finite, and is withheld.")
            return Answer(order=order.id, failure="unusable update"), {}

    @cached_property
    def sealer(self) -> Any:
        if not self.experiment.settings.secure_aggregation:
            return None
        from fedpipeline.remote.encryption import Sealer, read_keys

        return Sealer(read_keys(self.kit.folder / ENCRYPTION_KEYS), self.experiment.start.models)

    def _reply(self, order: Order, models: Models) -> Reply:
        if _names(models) != _names(self.experiment.start.models):
            raise RunError("The server's weights do not fit this site's bundles.")
        if order.action == "alone":
            self.experiment.start = State(models=models, widths=order.widths)
            return Reply(scores=self.experiment.train_alone(order.round)[self.name])
        if order.action == "adapt":
            return Reply(scores=self._adapt(State(models=models, widths=order.widths), order.round))
        if order.action == "keep":
            self._keep(order, models)
            return Reply()
        fields = order.model_dump(include={"round", "widths", "frozen", "proximal", "fresh_optimizers"})
        if order.action == "train" and order.round != self.rounds_done:
            self.progress.start("federated", sites=1, done=order.round, rounds=self.experiment.settings.rounds)
        reply = self.site.answer(Request(action=order.action, models=models, **fields))
        if order.action == "train":
            self.rounds_done = order.round + 1
            self.progress.round(self.rounds_done, list(reply.scores.values())[-1]["loss"])
        return reply

    def _adapt(self, start: State, rounds: int) -> Scores:
        self.experiment.write_adapted(self.experiment.adapt(start, rounds))
        return dict(self.experiment.metrics["sites"][self.name]["adapted"])

    def _keep(self, order: Order, models: Models) -> None:
        """Write the site's own run folder."""
        experiment, request = self.experiment, Request(action="evaluate", round=order.round, models=models)
        history = [record.model_dump(exclude_defaults=True) for record in order.history]
        scores = history[-1]["sites"].get(self.name, {}).get("validation") if history else None
        scores = scores or self.site.answer(replace(request, widths=order.widths)).scores
        experiment.metrics["rounds"], experiment.metrics["sites"][self.name]["federated"] = history, scores
        # A site that was restarted has lost these scores. Both resume, so they are rarely more than a validation.
        adapted = None if "adapted_models" in experiment.metrics else experiment.folder.load("adapted")
        if adapted and adapted[0].round == order.adapt_rounds:
            self._adapt(State(models=models, widths=order.widths), order.adapt_rounds)
        if experiment.folder.load("alone"):
            experiment.train_alone(order.round)
        state = State(models=models, round=order.round, widths=order.widths)
        experiment.write_bundles(state, subjects=list(order.subjects.values()))
        experiment.finish()


def _names(models: Models) -> dict[str, set[str]]:
    return {name: set(weights) for name, weights in models.items()}
