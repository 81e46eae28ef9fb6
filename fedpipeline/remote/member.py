"""A site's part in a networked run: what it does with each order, and what it answers."""

import traceback
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal

from pydantic import ValidationError

from fedpipeline.datasets.cohort import Cohort
from fedpipeline.datasets.summaries import SiteSummary
from fedpipeline.errors import InputError, RunError
from fedpipeline.federation.messages import Models, Reply, Request
from fedpipeline.federation.progress import Progress
from fedpipeline.federation.site import AbortedError
from fedpipeline.federation.strategies.averaging import State
from fedpipeline.remote.kits import ENCRYPTION_KEYS, Kit, terms_of
from fedpipeline.remote.wire import Answer, Hello, Order
from fedpipeline.runs.course import Baseline, conclude
from fedpipeline.runs.defaults import checked
from fedpipeline.runs.local_sites import LocalSites
from fedpipeline.runs.recipe import Recipe
from fedpipeline.runs.record import RunRecord
from fedpipeline.runs.run_folder import RunFolder
from fedpipeline.runs.settings import Role, Settings


def hello_of(settings: Settings, cohort: Cohort, summary: SiteSummary) -> Hello:
    return Hello(
        terms=terms_of(settings),
        train=len(cohort.train),
        validation=len(cohort.validate),
        simulated=cohort.simulated,
        summary=summary,
    )


def with_servers_choice(own: Settings, sent: Mapping[str, Any]) -> Settings:
    """The site's settings, with those that the server may choose as it has `sent` them."""
    servers = set(Settings.marked(Role.SITES))
    if others := sorted(sent.keys() - servers):
        raise RunError(f"The server tried to set {', '.join(others)}, which only a site may. This site has left.")
    settings = checked({**own.model_dump(by_alias=True, exclude=servers), **sent}, "the server's settings")
    if settings.unplanned:
        raise RunError(f"The server did not set {', '.join(settings.unplanned)}. This site has left.")
    return settings


class Member:
    """Runs only the installed bundles, on settings that it has checked."""

    def __init__(
        self, kit: Kit, settings: Settings, cohort: Cohort, folder: RunFolder, *, threads: int, progress: Progress
    ) -> None:
        self.kit, self.name, self.progress = kit, str(kit.card.site), progress
        self.record = RunRecord(Recipe(settings), folder, progress)
        self.local = LocalSites(self.record, {self.name: cohort}, threads=threads)
        self.local.count_subjects()
        self.site = self.local.transport.sites[self.name]
        self.site.initialize()
        self.local.stop = self.site.aborted
        self.rounds_done: int | None = None

    def carry_out(self, order: Order, models: Models) -> tuple[Answer, Models] | None:
        """The answer and its update, or None if the order was dropped. A failure's cause stays at the site."""
        try:
            reply = self._reply(order, self.cipher.decrypt(models) if self.cipher else models)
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
            return answer, self.cipher.encrypt(reply.models) if self.cipher and reply.models else reply.models
        except ValidationError, InputError:
            self.progress.note(f"This site's update in round {order.round} is not finite, and is withheld.")
            return Answer(order=order.id, failure="unusable update"), {}

    @cached_property
    def cipher(self) -> Any:
        if not self.record.settings.secure_aggregation:
            return None
        from fedpipeline.remote.encryption import Cipher, read_keys

        return Cipher(read_keys(self.kit.folder / ENCRYPTION_KEYS), self.record.start.models)

    def _reply(self, order: Order, models: Models) -> Reply:
        if _names(models) != _names(self.record.start.models):
            raise RunError("The server's weights do not fit this site's bundles.")
        if order.action in ("alone", "adapt"):
            arm: Literal["adapted", "alone"] = "adapted" if order.action == "adapt" else "alone"
            self.record.metrics["unlearned"] = order.unlearned
            scores = self.local.train_separately(arm, State(models=models, widths=order.widths), order.round)
            self.record.enter_scores(arm, scores)
            return Reply(scores=scores[self.name])
        if order.action == "keep":
            self._keep(order, models)
            return Reply()
        fields = order.model_dump(include={"round", "widths", "frozen", "proximal", "fresh_optimizers", "final"})
        if order.action == "train" and order.round != self.rounds_done:
            self.progress.start("federated", sites=1, done=order.round, rounds=self.record.settings.most_rounds)
        reply = self.site.answer(Request(action=order.action, models=models, **fields))
        if order.action == "train":
            self.rounds_done = order.round + 1
            self.progress.round(self.rounds_done, list(reply.scores.values())[-1]["loss"])
        return reply

    def _keep(self, order: Order, models: Models) -> None:
        """Write the site's own run folder."""
        record, state = self.record, State(models=models, round=order.round, widths=order.widths)
        history = [each.model_dump(exclude_defaults=True) for each in order.history]
        scores = history[-1]["sites"].get(self.name, {}).get("validation") if history else None
        request = Request(action="evaluate", round=order.round, models=models, widths=order.widths)
        record.enter_scores("federated", {self.name: scores or self.site.answer(request).scores})
        record.metrics.update(rounds=history, unlearned=order.unlearned)
        # A site that was restarted has lost the scores of its separate training. That resumes from its checkpoints,
        # so concluding it again is rarely more than a validation.
        adapted = None if "adapted_models" in record.metrics else record.folder.load("adapted")
        adapt_rounds = order.adapt_rounds if adapted and adapted[0].round == order.adapt_rounds else 0
        baselines: list[Baseline] = ["alone"] if record.folder.load("alone") else []
        conclude(record, self.local, state, adapt_rounds, baselines, list(order.subjects.values()))


def _names(models: Models) -> dict[str, set[str]]:
    return {name: set(weights) for name, weights in models.items()}
