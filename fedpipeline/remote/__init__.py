"""A federation across real hospitals, on NVFLARE's certificates, CellNet and homomorphic encryption."""

from importlib.util import find_spec

from fedpipeline.errors import UsageError

if not find_spec("nvflare"):
    raise UsageError("This needs the extra `network`. Install it with: pip install 'fedpipeline[network]'")
