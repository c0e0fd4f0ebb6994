"""A second start loads the first one's trace, also of a model that vLLM takes from transformers."""

import torch

from tests.models import tiny
from tests.vllm.engines import assert_matches, engine, saved, serve, workload


def test_a_trace_is_loaded_unless_the_model_has_changed(tmp_path):
    from vllm.compilation.counter import compilation_counter

    def loads_a_trace(model):
        before = compilation_counter.num_aot_artifacts_loaded
        with engine(saved(model, tmp_path), max_num_seqs=1) as llm:
            assert_matches(serve(llm, workload(256, 1)), model)
        return compilation_counter.num_aot_artifacts_loaded > before

    models = [tiny("llama", torch.float32, rms_norm_eps=each) for each in (1e-6, 1e-6, 0.5)]
    models[1].model.layers[0].mlp.down_proj.weight.data.neg_()
    assert list(map(loads_a_trace, models)) == [False, True, False]
