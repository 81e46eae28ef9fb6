"""The `fedpipeline` command."""

import os
import sys

if sys.argv[1:2] == ["segment"]:
    # It keeps the cores busy itself, and NumPy's own threads would spin beside it. This must precede NumPy's import.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
