"""Install the example extension as a user would, or define extensions that last for one test."""

import contextlib
import shutil
import sys
from pathlib import Path

from ascend_compile import registration
from ascend_compile.ops import OPS
from ascend_compile.rewrite.rule import RULES
from ascend_compile.targets.lowering import LOWERINGS

EXAMPLE = Path(__file__).parents[1] / "examples" / "squared_relu.py"


def install_example(site):
    """What pip would leave in `site` for a package that has the example's entry point."""
    (record := site / "squared_relu-1.0.dist-info").mkdir(parents=True)
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: squared-relu\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text("[ascend_compile.extensions]\nsquared_relu = squared_relu\n")
    shutil.copy(EXAMPLE, site)
    return site


@contextlib.contextmanager
def example_installed(site):
    """For this process, until the block ends."""
    sys.path.insert(0, str(install_example(site)))
    registration.load_extensions.cache_clear()
    try:
        with forgetting_extensions():
            yield site
    finally:
        sys.path.remove(str(site))
        sys.modules.pop("squared_relu", None)


@contextlib.contextmanager
def forgetting_extensions():
    lists, ops = [(each, list(each)) for each in (RULES, LOWERINGS, registration.EXTENSIONS)], dict(OPS)
    try:
        yield
    finally:
        for registry, before in lists:
            registry[:] = before
        for operator in OPS.keys() - ops.keys():
            del OPS[operator]
