"""Our counters on the `/metrics` page of vLLM's server.

They are counted in the workers, which are other processes, so the server asks for them when the page is read.
"""

import asyncio
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client.core import CounterMetricFamily
from vllm.v1.engine.exceptions import EngineDeadError

logger = logging.getLogger(__name__)

_PATIENCE_SECONDS = 2
_MEANINGS = {
    "replays": "Replays of a captured graph.",
    "host_updates": "Ops whose arguments the host has refreshed before a step.",
    "fallbacks": "Distinct parts of the model that could not be fused or captured. The engine's log says why.",
    "captures": "Graphs that have been captured.",
    "compiles": "Graphs that have been compiled.",
    "cache_hits": "Graphs that have been loaded from the compile cache.",
}


class _Counters:
    """A Prometheus collector."""

    def __init__(self) -> None:
        self._by_worker: list[dict[str, int]] = []
        self._asking: asyncio.Task[None] | None = None

    async def refresh(self, engine: Any) -> None:
        """An engine answers between its steps. During a long one, the page shows the last values."""
        if self._asking is None or self._asking.done():
            self._asking = asyncio.create_task(self._ask(engine))
        await asyncio.wait([self._asking], timeout=_PATIENCE_SECONDS)

    async def _ask(self, engine: Any) -> None:
        try:
            reports = await engine.collective_rpc("ascend_report")
        except EngineDeadError:
            logger.warning("The engine has died, so ascend_compile's metrics keep their last values")
            return
        self._by_worker = [{**each["stats"], "fallbacks": len(each["fallbacks"])} for each in reports]

    def collect(self) -> Iterator[CounterMetricFamily]:
        for name, meaning in _MEANINGS.items():
            family = CounterMetricFamily(f"ascend_compile_{name}", meaning, labels=["worker"])
            for worker, counts in enumerate(self._by_worker):
                family.add_metric([str(worker)], counts[name])
            yield family


def _refreshing(app: Callable[..., Any], counters: _Counters) -> Callable[..., Any]:
    """ASGI middleware."""

    async def serve(scope: dict[str, Any], receive: Any, send: Any) -> None:
        is_for_metrics = scope["type"] == "http" and scope["path"].rstrip("/").endswith("/metrics")
        # A server that only renders prompts has no engine.
        if is_for_metrics and (engine := getattr(scope["app"].state, "engine_client", None)):
            await counters.refresh(engine)
        await app(scope, receive, send)

    return serve


_COUNTERS = _Counters()


@functools.cache
def registry_with_counters(get_registry: Callable[[], Any]) -> Any:
    (registry := get_registry()).register(_COUNTERS)
    return registry


def attach_and_refresh(attach_router: Callable[[Any], None], app: Any) -> None:
    attach_router(app)
    app.add_middleware(_refreshing, _COUNTERS)
