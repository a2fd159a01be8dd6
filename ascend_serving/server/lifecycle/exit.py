"""vLLM returns alike after a signal and after its engine has died. Tell the two apart."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from ascend_serving.engine.compat import server as compat


def watch_exit() -> Callable[[], bool]:
    """The result says, once the server has returned, whether it stopped by itself."""
    started, signalled = threading.Event(), threading.Event()

    def note(event: threading.Event, original: Any, *args: Any, **kwargs: Any) -> Any:
        event.set()
        return original(*args, **kwargs)

    def stop_engine(original: Any, *args: Any, **kwargs: Any) -> Any:
        # Only after a signal does vLLM stop its engine from another thread.
        if threading.current_thread() is not threading.main_thread():
            signalled.set()
        return original(*args, **kwargs)

    compat.HTTP_STARTUP.wrap(partial(note, started))
    compat.HTTP_SIGNAL.wrap(partial(note, signalled))
    compat.ENGINE_SHUTDOWN.wrap(stop_engine)
    return lambda: started.is_set() and not signalled.is_set()
