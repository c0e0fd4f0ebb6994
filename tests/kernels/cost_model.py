"""Estimate a launch's time on a 910B1 with the vendor's cost model, msopmodeling.

Its reader of Triton IR knows no branches and moves everything into the innermost loop. So it gets each program
unrolled instead, and the launch takes as long as the slowest program.
"""

import contextlib
import importlib.util
import sys
import tempfile
from pathlib import Path

from tests.kernels.program_trace import trace_programs
from tests.kernels.toolchain import triton_ir

# The package imports its own parts by bare names.
TILESIM = Path(importlib.util.find_spec("tilesim").submodule_search_locations[0])
sys.path.append(str(TILESIM))

from api.operator_api.op_latency_predict import op_latency_predict  # noqa: E402

# These are the model's own figures for the 910B1.
CORES = 24
HBM_BYTES_PER_US = 1.6384e6


def _predict(operations):
    request = {
        "op_name": "TTIR",
        "backend_type": "eng",
        "core_num": CORES,
        "accelerator": str(TILESIM / "core/config/arc_config/910B1/910B1.yaml"),
        "input_dict": {},
        "extra_param": {"ttir_path": "program.ttir"},
    }
    # The model leaves a trace in the working directory.
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("program.ttir").write_text("\n".join(["tt.func public @program(%scalar: i32) {", *operations, "}"]))
        prediction, _ = op_latency_predict(request)
    if "error" in prediction:
        raise RuntimeError(prediction["error_stack"])
    return prediction


def estimate(launch):
    """Return the launch's microseconds, and the bytes that all its programs read from global memory."""
    programs = trace_programs(triton_ir(launch), launch)
    working = [each for each in programs if any("tt.store" in line for line in each)]
    # The model is slow, and programs of one length run the same steps in another order.
    by_length = {len(each): each for each in working}
    predictions = {length: _predict(program) for length, program in by_length.items()}
    volumes = [predictions[len(each)]["mem_volume"] for each in working]
    read = sum(size for volume in volumes for path, size in volume.items() if path.startswith("GM_2_"))
    return max((each["latency"] for each in predictions.values()), default=0.0), read
