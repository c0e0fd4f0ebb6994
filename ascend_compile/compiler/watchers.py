"""Show a compile as it goes."""

import logging
import re
import tempfile
import time
from pathlib import Path

from ascend_compile.compiler.driver import Finished

logger = logging.getLogger(__name__)

_QUIET_SECONDS = 10


class Progress:
    def __init__(self) -> None:
        self._last_heard_of = time.monotonic()

    def __call__(self, finished: Finished) -> None:
        if time.monotonic() - self._last_heard_of > _QUIET_SECONDS:
            self._last_heard_of = time.monotonic()
            state = f"{finished.name} is done, and {len(finished.module.graph.nodes)} nodes are left"
            logger.warning('Backend "ascend" is still compiling: %s.', state)


class Dump:
    """Each graph gets a folder of its own, since ranks and graph breaks share one `dump_dir`."""

    def __init__(self, dump_dir: Path) -> None:
        dump_dir.mkdir(parents=True, exist_ok=True)
        number = sum(1 for _ in dump_dir.glob("graph_*"))
        self._folder, self._files = Path(tempfile.mkdtemp(prefix=f"graph_{number}_", dir=dump_dir)), 0

    def __call__(self, finished: Finished) -> None:
        code = finished.module.graph.python_code("self", verbose=True, include_stride=True).src.strip()
        outcome = "" if finished.changed else " and changed nothing"
        timing = "" if finished.seconds is None else f", which took {1e3 * finished.seconds:.1f} ms{outcome}"
        heading = f"# After {finished.name}{timing}."
        name = re.sub(r"\W", "_", finished.name)
        (self._folder / f"{self._files:03}_{name}.py").write_text(f"{heading}\n{code}\n", "utf-8", "backslashreplace")
        self._files += 1
