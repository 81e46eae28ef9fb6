"""What a federation's settings ask for: its bundles, its strategy and its first weights."""

from collections.abc import Mapping

from fedpipeline.errors import UsageError
from fedpipeline.federation.messages import Models
from fedpipeline.federation.strategies.averaging import FedAvg, State, Strategy, TrimmedMean
from fedpipeline.federation.strategies.matched_averaging import FedMA, MatchedAverage
from fedpipeline.networks import SUMNet
from fedpipeline.networks.discriminators import Discriminators
from fedpipeline.runs.settings import ROBUST, Settings
from fedpipeline.runs.starting_weights import stored_bundle, stored_state
from fedpipeline.training.bundle import Bundle, without_copy
from fedpipeline.training.hardware import seeded
from fedpipeline.training.weights import copy_of


class Recipe:
    """`separate_starts` tells a server, whose settings hold no paths, that some site starts from a model of its own."""

    def __init__(self, settings: Settings, *, separate_starts: bool = False) -> None:
        self.settings = settings
        self.separate_starts = separate_starts or any(site.start_from for site in settings.sites.values())
        self.bundles = {name: Bundle(each.root, each.overrides) for name, each in settings.bundle_configs().items()}
        self.final_name, self.final = list(self.bundles.items())[-1]
        self.task = self.final.task
        self.strategy = self._strategy()

    def _strategy(self) -> Strategy:
        settings = self.settings
        if settings.strategy in ("fedavg", "fedprox"):
            return FedAvg(weighted=settings.weighted, proximal=settings.proximal or 0)
        if settings.strategy in ROBUST:
            return TrimmedMean(trim=settings.trim or 0.5)
        network = self.final.network()
        assert isinstance(network, SUMNet)
        if settings.strategy == "fedma" and settings.most_rounds < len(network.layers):
            raise UsageError(
                f"`fedma` takes a round for each of {len(network.layers)} layers. Give at least that many `rounds`."
            )
        return (FedMA if settings.strategy == "fedma" else MatchedAverage)(
            weighted=settings.weighted,
            bundle=self.final_name,
            layers=network.layers,
            groups=network.groups,
            separate_starts=self.separate_starts,
            grow=settings.matching == "growing",
        )

    def first_state(self) -> State:
        """What every site starts from: the weights of `start_from`, or else random ones."""
        settings, seed = self.settings, self.settings.seed
        if settings.start_from:
            grows = Settings.applies("matching", self.task)
            flexible = grows and settings.strategy != "fedma" and not settings.secure_aggregation
            state = stored_state(settings.start_from, self.bundles, may_be_wider=flexible)
        else:
            networks = {name: bundle.network(seed) for name, bundle in self.bundles.items()}
            state = State(models={name: copy_of(without_copy(each.state_dict())) for name, each in networks.items()})
        if self.settings.discriminators == "shared":
            width = self.final.config("train")["discriminator_width"]
            with seeded(seed):
                discriminators = Discriminators(
                    sequences=len(self.task.channels), classes=len(self.task.classes), width=width
                )
            state.models["discriminators"] = copy_of(discriminators.state_dict())
        return state

    def unlearned_at_start(self) -> list[str]:
        """The classes that the model of `start_from` did not learn. They stay so until some scores say otherwise."""
        run = self.settings.start_from
        return list(stored_bundle(run, self.final_name, self.task).task.unlearned) if run else []

    def own_models(self) -> Mapping[str, Models]:
        """The trained weights that sites bring with them."""
        starts = {name: site.start_from for name, site in self.settings.sites.items() if site.start_from}
        return {name: stored_state(run, self.bundles, may_be_wider=False).models for name, run in starts.items()}
