"""Keeping the libraries' logs out of a run's output."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

LIBRARIES = ("monai", "ignite", "nvflare")


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Silence the loggers of MONAI, Ignite and NVFLARE, which report each call. The caller's own are left alone.

    MONAI also warns of configs that come from a server, but a site runs only the installed ones.
    """
    # MONAI gives its modules' loggers levels of their own, so that of their parent is not enough.
    names = {*LIBRARIES, *(name for name in list(logging.root.manager.loggerDict) if name.startswith(LIBRARIES))}
    levels = {logger: logger.level for logger in map(logging.getLogger, names)}
    for logger in levels:
        logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "executing the bundle config")
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
