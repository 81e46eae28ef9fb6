"""Writing nibabel's images so that a full disk gives one error.

`to_filename` leaves its streams open after a failed write, and each prints a traceback when it is collected.
"""

import gzip
import io
from pathlib import Path

from nibabel.filebasedimages import SerializableImage

COMPRESSION = 1  # as nibabel's own


def write_image(image: SerializableImage, path: Path) -> None:
    """Write a .nii, .nii.gz or .mgz file. The same image always gives the same bytes."""
    if path.suffix.lower() == ".nii":
        with path.open("wb") as file:
            image.to_stream(file)
        return
    with gzip.GzipFile("", "wb", COMPRESSION, packed := io.BytesIO(), mtime=0) as stream:
        image.to_stream(stream)
    path.write_bytes(packed.getvalue())
