"""What a federation's settings ask for: its bundles, its strategy and its first weights."""

from collections.abc import Mapping

from fedpipeline.errors import UsageError
from fedpipeline.federation.messages import Models
from fedpipeline.federation.strategies.averaging import FedAvg, State, Strategy, TrimmedMean
from fedpipeline.federation.strategies.matched_averaging import FedMA, MatchedAverage
from fedpipeline.networks import SUMNet
from fedpipeline.networks.discriminators import Discriminators
from fedpipeline.runs.settings import ROBUST, Settings
from fedpipeline.runs.starting_weights import stored_state
from fedpipeline.tasks import BUNDLES, Task
from fedpipeline.training.bundle import Bundle, without_copy
from fedpipeline.training.hardware import seeded
from fedpipeline.training.weights import copy_of

BUNDLE_KEYS = ("steps", "planes", "channels", "label", "classes", "discriminators", "batch_norm", "transposed")


def bundles_of(settings: Settings) -> dict[str, Bundle]:
    """The task's bundles in training order, with the settings in place of their own."""
    chosen = {key: value for key in BUNDLE_KEYS if (value := getattr(settings, key)) is not None}
    chosen |= {"rule": settings.rule, "epochs": settings.first_epochs + (settings.rounds - 1) * settings.local_epochs}
    return {name: Bundle.shipped(name, settings.preset).having(**chosen) for name in BUNDLES[settings.task]}


def task_of(settings: Settings) -> Task:
    return list(bundles_of(settings).values())[-1].task


class Recipe:
    """`apart` tells a server, whose settings hold no paths, that some site starts from a model of its own."""

    def __init__(self, settings: Settings, *, apart: bool = False) -> None:
        self.settings, self.apart = settings, apart or any(site.start_from for site in settings.sites.values())
        self.bundles = bundles_of(settings)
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
        if settings.strategy == "fedma" and settings.rounds < len(network.layers):
            raise UsageError(
                f"`fedma` takes a round for each of {len(network.layers)} layers. Give at least that many `rounds`."
            )
        return (FedMA if settings.strategy == "fedma" else MatchedAverage)(
            weighted=settings.weighted,
            bundle=self.final_name,
            layers=network.layers,
            groups=network.groups,
            apart=self.apart,
            grow=settings.matching == "growing",
        )

    def first_state(self) -> State:
        """The same for every site: the weights of `start_from`, or else random ones."""
        settings, seed = self.settings, self.settings.seed
        if settings.start_from:
            flexible = settings.strategy != "fedma" and not settings.secure_aggregation
            state = stored_state(settings.start_from, self.bundles, may_be_wider=flexible)
        else:
            networks = {name: bundle.network(seed) for name, bundle in self.bundles.items()}
            state = State(models={name: copy_of(without_copy(each.state_dict())) for name, each in networks.items()})
        if self.settings.discriminators == "shared":
            width = self.final.config("train")["discriminator_width"]
            with seeded(seed):
                judges = Discriminators(sequences=len(self.task.channels), classes=len(self.task.classes), width=width)
            state.models["discriminators"] = copy_of(judges.state_dict())
        return state

    def own_models(self) -> Mapping[str, Models]:
        """The trained weights that sites bring with them."""
        starts = {name: site.start_from for name, site in self.settings.sites.items() if site.start_from}
        return {name: stored_state(run, self.bundles, may_be_wider=False).models for name, run in starts.items()}
