"""Every message between a site and the server: a header that is validated on arrival, and tensors.

No field of a site's message can hold free text, so no path, subject name or traceback can leave by mistake.
"""

from typing import Annotated, Any, Literal

import safetensors.torch
import torch
from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, NonNegativeInt, RootModel, ValidationError
from safetensors import SafetensorError

from fedpipeline.datasets.summaries import SiteSummary
from fedpipeline.federation.messages import Action, Models

Word = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.]{0,100}$")]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_+]+$")]  # of channels, classes or their scores, so of any length
Scores = dict[Word, dict[Name, float]]
Numbers = list[float] | list[list[float]] | dict[Name, float]
HEADER = "header"


class MalformedError(Exception):
    """A message is not of the form that is due."""


class Header(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Hello(Header):
    """A site's first message: what it takes the federation to be, how many subjects it has, and their summary."""

    kind: Literal["hello"] = "hello"
    terms: dict[Word, Annotated[str, Field(pattern=r"^[\w.+-]{1,60}$")] | bool | list[Name]]
    train: NonNegativeInt
    validation: NonNegativeInt
    simulated: bool
    summary: SiteSummary


class Poll(Header):
    """Asks for an order other than the one that the site `holds`."""

    kind: Literal["poll"] = "poll"
    holds: Word


class Answer(Header):
    """The outcome of an `order`. Its tensors are the update."""

    kind: Literal["answer"] = "answer"
    order: Word
    failure: Literal["error", "unusable update"] | None = None
    samples: dict[Word, int] = Field(default_factory=dict)
    scores: Scores = Field(default_factory=dict)
    seconds: NonNegativeFloat = 0


class Welcome(Header):
    """`settings` are checked again at the site, which takes only those that it lists."""

    kind: Literal["welcome"] = "welcome"
    run: Word
    settings: dict[Word, str | bool | int | float | list[Name] | Numbers]


class Signal(Header):
    """`wait`: nothing new. `rest`: drop the order at hand. `who`: say hello again. `refused`: see `reason`."""

    kind: Literal["wait", "rest", "who", "refused"]
    reason: Annotated[str, Field(max_length=2000)] = ""


class Attendance(Header):
    seconds: NonNegativeFloat = 0
    bytes_down: NonNegativeInt = 0
    bytes_up: NonNegativeInt = 0
    samples: dict[Word, int] | None = None
    training: Scores | None = None
    validation: Scores | None = None


class PastRound(Header):
    round: NonNegativeInt
    seconds: NonNegativeFloat
    sites: dict[str, Attendance]
    absent: dict[str, str]


class Order(Header):
    """A `Request`, or else: `adapt` or train `alone` for `round` rounds, or `keep` the final models and `history`."""

    kind: Literal["order"] = "order"
    id: Word
    action: Action | Literal["adapt", "alone", "keep"]
    round: Annotated[int, Field(ge=0, le=10**6)]
    widths: dict[Word, Annotated[list[Annotated[int, Field(ge=1, le=8192)]], Field(max_length=100)]] = {}
    frozen: dict[Word, list[Word]] = {}
    proximal: NonNegativeFloat = 0
    fresh_optimizers: bool = False
    final: bool = False
    unlearned: list[Name] = []
    history: list[PastRound] = []
    adapt_rounds: NonNegativeInt = 0
    subjects: dict[str, NonNegativeInt] = {}


class FromSite(RootModel[Annotated[Hello | Poll | Answer, Field(discriminator="kind")]]):
    pass


class FromServer(RootModel[Annotated[Welcome | Signal | Order, Field(discriminator="kind")]]):
    pass


def encode(header: Header, models: Models | None = None) -> bytes:
    tensors = {
        f"{name}/{key}": tensor.detach().cpu().contiguous()
        for name, weights in (models or {}).items()
        for key, tensor in weights.items()
    }
    text = bytearray(header.model_dump_json(exclude_none=True).encode())
    return safetensors.torch.save(tensors | {HEADER: torch.frombuffer(text, dtype=torch.uint8)})


def decode[Side: (FromSite, FromServer)](payload: bytes, side: type[Side]) -> tuple[Any, Models]:
    """The header and the models. Nothing in a message is ever run."""
    try:
        tensors = safetensors.torch.load(bytes(payload))
        header = side.model_validate_json(tensors.pop(HEADER).numpy().tobytes()).root
    except (SafetensorError, ValidationError, KeyError, TypeError) as error:
        raise MalformedError from error
    models: Models = {}
    for path, tensor in tensors.items():
        name, _, key = path.partition("/")
        models.setdefault(name, {})[key] = tensor
    return header, models
