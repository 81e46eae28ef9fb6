"""A kit: all that one party needs to take part. Kits are stored data, with a format version."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fedpipeline import __version__
from fedpipeline.errors import UsageError
from fedpipeline.remote.certificates import Credentials
from fedpipeline.runs.defaults import checked
from fedpipeline.runs.settings import Role, Settings
from fedpipeline.runs.settings_file import read_file
from fedpipeline.storage import write_private

FORMAT = 1
SERVER = "server"
FIRST_WEIGHTS = "start.pt"
ENCRYPTION_KEYS = "context.tenseal"


class Card(BaseModel):
    """`kit.json`. `site` is None in the server's.

    `separate_starts` says that some site starts from a model of its own, and `unlearned` lists the classes that the
    server's first weights did not learn.
    """

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    format: int = FORMAT
    site: str | None
    host: Annotated[str, Field(pattern=r"^[A-Za-z0-9]([A-Za-z0-9.-]{0,251}[A-Za-z0-9])?$")]
    port: Annotated[int, Field(ge=1, le=65535)]
    separate_starts: bool = Field(default=False, validation_alias="apart", serialization_alias="apart")
    unlearned: list[str] = []


@dataclass(frozen=True)
class Kit:
    folder: Path
    card: Card
    settings: Settings

    @classmethod
    def read(cls, folder: Path, *, server: bool) -> Self:
        try:
            content = json.loads((folder / "kit.json").read_bytes())
            if content["format"] != FORMAT:
                raise UsageError(f"{folder} has format {content['format']}, but this release reads {FORMAT}. Upgrade.")
            card = Card.model_validate(content)
        except (OSError, ValueError, KeyError, TypeError, ValidationError) as error:
            raise UsageError(
                f"{folder} is not a whole kit. Give a folder that `fedpipeline provision` made."
            ) from error
        if server != (card.site is None):
            raise UsageError(
                f"{folder} is {'a site' if server else 'the server'}'s kit. Use `{'join' if server else 'serve'}`."
            )
        kit = cls(folder, card, checked(read_file(folder / "federation.yaml"), folder / "federation.yaml"))
        if card.site is not None and list(kit.settings.sites) != [card.site]:
            raise UsageError(f"{folder / 'federation.yaml'} must list one site, '{card.site}'.")
        kit.credentials.require_valid()
        for secret in (kit.credentials.key, folder / ENCRYPTION_KEYS):
            if secret.exists() and secret.stat().st_mode & 0o077:  # mail and archives lose permissions
                secret.chmod(0o600)
        return kit

    @property
    def credentials(self) -> Credentials:
        if self.card.site is None:
            return Credentials(self.folder, "server", SERVER)
        return Credentials(self.folder, "client", identity_of(self.card.site))

    def write(self) -> None:
        write_private(self.folder / "federation.yaml", self.settings.as_yaml().encode())
        write_private(self.folder / "kit.json", self.card.model_dump_json(indent=2).encode())


def identity_of(site: str) -> str:
    """A site's name in certificates and on the wire, which allow few characters."""
    return f"site-{hashlib.sha256(site.encode()).hexdigest()[:16]}"


def terms_of(settings: Settings) -> dict[str, Any]:
    """What all parties must agree on. A site takes these from its own kit, never from the server."""
    task = settings.model_task()
    # Patterns stay at their site, and a preset's own channels and classes count as if they were given.
    return {
        "version": __version__,
        **settings.those(Role.AGREED),
        "channels": list(task.channels),
        "classes": list(task.classes),
    }
