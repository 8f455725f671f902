"""The log of a long-lived process, on standard error and in a file."""

import logging
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import RotatingFileHandler
from pathlib import Path

log = logging.getLogger("surlon")


@contextmanager
def running_as_service(log_file: Path) -> Iterator[None]:
    """Log to `log_file` and standard error, and end quietly on Ctrl-C or SIGTERM."""
    handlers = logging.StreamHandler(sys.stderr), RotatingFileHandler(log_file, "a", 2**24, 5, "utf-8")
    for handler in handlers:
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        log.info("Stopped.")
    finally:
        for handler in handlers:
            log.removeHandler(handler)
            handler.close()
