"""`provision`: make a kit for each party. It reads no scan."""

import io
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from fedpipeline.errors import UsageError
from fedpipeline.remote.certificates import Authority
from fedpipeline.remote.kits import ENCRYPTION_KEYS, FIRST_WEIGHTS, SERVER, Card, Kit
from fedpipeline.runs.defaults import checked
from fedpipeline.runs.recipe import Recipe
from fedpipeline.runs.settings import SiteSettings
from fedpipeline.runs.settings_file import read_file, with_inherited
from fedpipeline.storage import AnyPath, folder_names, write_private
from fedpipeline.tasks import TISSUE

PORT = 8002
AUTHORITY = ".authority"


def provision(file: AnyPath, *, host: str, out: AnyPath, port: int | None = None) -> list[Path]:
    """Write `out/server` and `out/<site>`, and return them in that order.

    Repeat it on the same `out` to add a site, change settings or renew certificates. Kits that were handed out
    keep working.

    Args:
        file: a federation file. A site's `path` may be left out.
        host: the name or IPv4 address under which the sites reach the server.
        port: the one TCP port that the server listens on. The default is that of the kits in `out`, or 8002.
    """
    file, out = Path(file), Path(out)
    settings = checked(with_inherited(_with_earlier_task(read_file(file), out / SERVER)), file)
    settings.require_enough_sites()
    recipe = Recipe(settings)  # it refuses what no party could run
    if port is None:
        earlier = out / SERVER / "kit.json"
        port = Card.model_validate_json(earlier.read_bytes()).port if earlier.exists() else PORT
    try:
        card = Card(site=None, host=host, port=port, separate_starts=recipe.separate_starts)
    except ValidationError as error:
        raise UsageError(f"'{host}:{port}' is no address. Give a host name or IPv4 address, and a port.") from error
    if out.exists() and not (out / AUTHORITY).is_dir() and (out.is_file() or any(out.iterdir())):
        raise UsageError(f"{out} holds other things than kits. Choose another --out.")
    start = _first_weights(recipe) if settings.start_from else None
    card = card.model_copy(update={"unlearned": recipe.unlearned_at_start()})
    settings = settings.model_copy(update={"start_from": None})
    keys = _encryption_keys(out / AUTHORITY) if settings.secure_aggregation else {}

    nameless = {  # patterns may hold the names of folders
        "sites": dict.fromkeys(settings.sites, SiteSettings(validate=None)),
        "channels": settings.channels and dict.fromkeys(settings.channels),
        "label": None,
    }
    kits = [Kit(out / SERVER, card, settings.model_copy(update=nameless))]
    for name, folder in _folders(out, list(settings.sites)).items():
        own = settings.model_copy(update={"sites": {name: settings.sites[name]}})
        kits.append(Kit(folder, card.model_copy(update={"site": name}), own))
    authority = Authority(out / AUTHORITY)
    for kit in kits:
        authority.equip(kit.credentials, host=host if kit.card.site is None else None)
        if keys:
            write_private(kit.folder / ENCRYPTION_KEYS, keys[kit.credentials.role])
        kit.write()
    (out / SERVER / FIRST_WEIGHTS).unlink(missing_ok=True)
    if start:
        write_private(out / SERVER / FIRST_WEIGHTS, start)
    return [kit.folder for kit in kits]


def _with_earlier_task(content: dict[str, Any], server: Path) -> dict[str, Any]:
    """Kits that were made when three tissues were shipped keep that task, so that those handed out still join."""
    earlier = read_file(file) if (file := server / "federation.yaml").is_file() else {}
    fine_tuned = earlier.get("task") == TISSUE.name and "all_csf" not in earlier and (server / FIRST_WEIGHTS).exists()
    if fine_tuned and content.get("start_from") == "shipped":
        return {"task": TISSUE.name, "versions": {}} | content
    return content


def _first_weights(recipe: Recipe) -> bytes:
    torch.save(vars(recipe.first_state()), content := io.BytesIO())
    return content.getvalue()


def _folders(out: Path, sites: list[str]) -> dict[str, Path]:
    """A site keeps its folder. A new one gets its name, as far as that can name a folder."""
    known = {Card.model_validate_json(path.read_bytes()).site: path.parent for path in out.glob("*/kit.json")}
    new = folder_names([site for site in sites if site not in known], [SERVER, *(each.name for each in known.values())])
    return {site: known.get(site) or out / new[site] for site in sites}


def _encryption_keys(authority: Path) -> dict[str, bytes]:
    """The sites' secret keys and the server's, which can only add and scale. They are made once."""
    from fedpipeline.remote.encryption import new_keys

    paths = {role: authority / f"{role}.tenseal" for role in ("client", "server")}
    if not all(path.exists() for path in paths.values()):
        for role, keys in new_keys().items():
            write_private(paths[role], keys)
    return {role: path.read_bytes() for role, path in paths.items()}
