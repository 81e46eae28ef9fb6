"""A line of text in an .mgz file, which has no header field for one.

FreeSurfer lists the commands that made a file in tags after its voxels. nibabel neither reads nor writes those.
"""

import gzip
import struct
from pathlib import Path

from nibabel.freesurfer.mghformat import MGHHeader, footer_dtype

from fedpipeline.io.nibabel_writing import COMPRESSION
from fedpipeline.storage import atomically

COMMAND_TAG = 3
TAG_HEAD = struct.Struct(">iq")  # the tag's kind, and the number of bytes that follow
MOST_BYTES = 2**20  # of tags that are searched


def add_comment(path: Path, key: str, text: str) -> None:
    """Add a line that begins with `key`. The file is packed anew, since some viewers read only one gzip member."""
    line = f"{key} {text}\0".encode()
    content = gzip.decompress(path.read_bytes()) + TAG_HEAD.pack(COMMAND_TAG, len(line)) + line
    with atomically(path) as draft:
        draft.write_bytes(gzip.compress(content, COMPRESSION))


def read_comment(path: Path, key: str) -> str:
    """The text of the first line that begins with `key`, or ""."""
    with gzip.open(path) as file:
        file.seek(MGHHeader.from_fileobj(file).get_footer_offset() + footer_dtype.itemsize)
        tags = file.read(MOST_BYTES)
    return tags.partition(f"{key} ".encode())[2].partition(b"\0")[0].decode(errors="replace")
