"""The tables that give the name and colour of each value of the masks in a folder, as BIDS lists them."""

from pathlib import Path

from fedpipeline.inference.stamps import is_vacant
from fedpipeline.io.label_tables import table_text
from fedpipeline.io.volume import without_suffix
from fedpipeline.storage import write_text
from fedpipeline.tasks import Task


def write_value_names(shared: Path, mask: Path, task: Task) -> Path | None:
    """Write the folder's `shared` table. One that is there stays, since it may be a user's.

    If it does not name the values as the mask means them, the mask gets a table of its own, which BIDS ranks higher.
    That table is returned.
    """
    described, text = task.described.values(), table_text(task)
    if is_vacant(shared):
        write_text(shared, text)
        return None
    lines = shared.read_text("utf-8-sig", "replace").splitlines() if shared.is_file() else []
    if {(str(each.value), each.title) for each in described} <= {tuple(line.split("\t")[:2]) for line in lines}:
        return None
    if is_vacant(own := mask.with_name(f"{without_suffix(mask.name)}.tsv")):
        write_text(own, text)
    return own
