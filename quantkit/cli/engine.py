"""The engine of a command that runs a model. Under torchrun, it is a pipeline."""

import logging
import signal
import threading

from quantkit.cli.progress import progress_bar
from quantkit.opening import open_engine, open_pipeline
from quantkit.runtime.distributed.ranks import started_by_torchrun
from quantkit.runtime.engine import Engine
from quantkit.runtime.options.settings import Settings

_GRACE_SECONDS = 2


def engine_for(model: str, settings: Settings) -> Engine:
    if started_by_torchrun():
        return open_pipeline(model, settings, progress_bar("Preparing"), _end_soon)
    return open_engine(model, settings, progress_bar("Preparing"))


def _end_soon(failure: str) -> None:
    """A step that meets the failure ends the command sooner. This is for an idle chat, and for a server."""

    def end() -> None:
        logging.getLogger("quantkit").error("%s", failure)
        if hasattr(signal, "pthread_kill"):  # only the main thread's own signal wakes it from reading input
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
        else:
            signal.raise_signal(signal.SIGTERM)

    timer = threading.Timer(_GRACE_SECONDS, end)
    timer.daemon = True
    timer.start()
