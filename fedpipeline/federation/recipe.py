"""What a federation's settings ask for: its bundles, its strategy and its first weights."""

from collections.abc import Mapping
from pathlib import Path

from fedpipeline.errors import InputError, UsageError
from fedpipeline.federation.matched import FedMA, MatchedAverage
from fedpipeline.federation.messages import Models
from fedpipeline.federation.settings import ROBUST, Settings
from fedpipeline.federation.strategies import FedAvg, State, Strategy, TrimmedMean
from fedpipeline.networks import SUMNet
from fedpipeline.networks.discriminators import Discriminators
from fedpipeline.tasks import BUNDLES
from fedpipeline.training.bundle import Bundle, without_copy
from fedpipeline.training.hardware import seeded
from fedpipeline.training.weights import copy_of, load_weights

BUNDLE_KEYS = ("steps", "planes", "channels", "label", "classes", "discriminators", "batch_norm", "transposed")


class Recipe:
    """`apart` tells a server, whose settings hold no paths, that some site starts from a model of its own."""

    def __init__(self, settings: Settings, *, apart: bool = False) -> None:
        self.settings, self.apart = settings, apart or any(site.start_from for site in settings.sites.values())
        chosen = {key: value for key in BUNDLE_KEYS if (value := getattr(settings, key)) is not None}
        chosen |= {
            "rule": settings.rule,
            "epochs": settings.first_epochs + (settings.rounds - 1) * settings.local_epochs,
        }
        self.bundles = {name: Bundle.shipped(name, settings.preset).having(**chosen) for name in BUNDLES[settings.task]}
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
        """Random weights, the same for every site."""
        seed = self.settings.seed
        models = {
            name: copy_of(without_copy(bundle.network(seed).state_dict())) for name, bundle in self.bundles.items()
        }
        if self.settings.discriminators == "shared":
            width = self.final.config("train")["discriminator_width"]
            with seeded(seed):
                judges = Discriminators(sequences=len(self.task.channels), classes=len(self.task.classes), width=width)
            models["discriminators"] = copy_of(judges.state_dict())
        return State(models=models)

    def own_models(self) -> Mapping[str, Models]:
        """The trained weights that sites bring with them."""
        return {name: self._stored(site.start_from) for name, site in self.settings.sites.items() if site.start_from}

    def _stored(self, run: Path) -> Models:
        models = {}
        for name, bundle in self.bundles.items():
            stored = Bundle(run / "bundles" / name)
            if not (stored.root / "configs/train.json").is_file():
                raise UsageError(f"{run} holds no {name} bundle. `start_from` takes a finished {self.task.name} run.")
            theirs, ours = ([list(task.channels), list(task.classes)] for task in (stored.task, self.task))
            if theirs != ours:
                raise InputError(
                    f"{run} reads {theirs[0]} and labels {theirs[1]}, but this federation has {ours[0]} and {ours[1]}."
                )
            for key in ("sizes", "batch_norm", "transposed"):
                if (found := stored.config("train").get(key)) != (wanted := bundle.config("train").get(key)):
                    raise InputError(
                        f"{run} has the {key} {found}, but this federation has {wanted}. "
                        "A site can bring only a network of the same settings, which matching has not grown."
                    )
            models[name] = copy_of(
                without_copy(load_weights(bundle.network(), stored.root / "models/model.pt").state_dict())
            )
        return models
