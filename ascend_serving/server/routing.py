"""Choose a request's data-parallel rank by its history, where vLLM looks only at the loads."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from ascend_serving.config.sources.request_log import HASH_BLOCK
from ascend_serving.engine.compat.server import CHOOSE_ENGINE
from ascend_serving.scheduler.ranks.affinity import SLOTS, Affinity
from ascend_serving.server.accounting.keyed_hashes import prefix_hashes


def route_by_history(api_processes: int) -> None:
    affinity = Affinity(HASH_BLOCK, _shared_table() if api_processes > 1 else None)

    def choose(original: Any, client: Any, request: Any) -> Any:
        marks, asked = prefix_hashes(request), request.data_parallel_rank
        # vLLM keeps a streamed input, and some pooling requests, on a rank of its own choice.
        is_free = asked is None and request.pooling_params is None and not request.resumable
        if is_free and marks:
            loads = [waiting + running for waiting, running, *_ in client.lb_engines]
            if (rank := affinity.choose(marks, len(request.prompt_token_ids), loads)) is not None:
                client.lb_engines[rank][0] += client.client_count  # until the ranks next report
                request.data_parallel_rank = rank
        engine = original(client, request)
        request.data_parallel_rank = asked
        affinity.sent(marks, client.core_engines.index(engine))
        return engine

    CHOOSE_ENGINE.wrap(choose)


def _shared_table() -> Any:
    """A session's turns may come through any API process. A race costs at most a cache miss."""
    path = Path(os.environ["PROMETHEUS_MULTIPROC_DIR"], f"ranks-{os.getppid()}.bin")
    with path.open("ab") as file:  # a sparse file would kill the process once the disk is full
        os.posix_fallocate(file.fileno(), 0, SLOTS * np.uint64().nbytes)
    return np.memmap(path, np.uint64, "r+")
