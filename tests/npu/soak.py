"""A random stream of requests with aborts, and the checks that its steps and its tokens must pass."""

import itertools
import random

import torch

from tests.npu.engines import TOLERANCE

MOST_LAUNCHES = 8
# So few blocks preempt requests, and so few tokens cut most prompts in two.
CRAMPED = {"max_model_len": 512, "num_gpu_blocks_override": 6, "max_num_seqs": 5, "max_num_batched_tokens": 96}
# None of them changes a greedy token here, and each makes vLLM's own code run the steps of its request.
RARE_OPTIONS = [{"min_tokens": 1}, {"logit_bias": {0: -1e-6}}, {"presence_penalty": 1e-6}]
SOMETIMES_RARE = [each for rare in RARE_OPTIONS for each in (rare, *[{}] * 6)]


def soak(llm, steps, *, seed=0, options=({},), shared=128):
    """Gives each request's prompt and the tokens that it got before it ended or was aborted."""
    from vllm import SamplingParams

    engine, draw, served, names = llm.llm_engine, random.Random(seed), {}, map(str, itertools.count())
    prefix, running, options = draw.choices(range(3, 256), k=shared), set(), itertools.cycle(options)

    def add(has_prefix, own, answer):
        prompt, name = prefix * has_prefix + draw.choices(range(3, 256), k=own), next(names)
        wanted = SamplingParams(temperature=0, max_tokens=answer, ignore_eos=True, **next(options))
        engine.add_request(name, {"prompt_token_ids": prompt}, wanted)
        served[name] = prompt, []
        running.add(name)

    # The second has the first's prefix.
    add(True, 1, 3), add(True, 127, 6), add(False, 7, 9), add(False, 2, 9)
    for step in range(steps):
        if step % 50 == 9:
            # This preempts every request that is running.
            engine.reset_prefix_cache(reset_running_requests=True)
        while draw.random() < (0.3 if len(running) < 5 else 0.05):
            add(draw.random() < 0.4, draw.choice([1, 2, 7, 7, 40, 124]), draw.randint(1, 14))
        if running and draw.random() < 0.06:
            running.remove(name := draw.choice(sorted(running)))
            engine.abort_request([name])
        for output in engine.step() if running else ():
            served[output.request_id][1][:] = output.outputs[0].token_ids
            running -= {output.request_id} if output.finished else set()
    engine.abort_request(list(running))
    return [each for each in served.values() if each[1]]


def worst_shortfall(served, model):
    """How far the log-probability of a served token is behind the best, by transformers."""
    found = []
    for prompt, tokens in served:
        logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        found += (logits.max(-1).values - logits[range(len(tokens)), tokens]).tolist()
    return max(found)


def assert_right_tokens(served, model):
    assert (shortfall := worst_shortfall(served, model)) < TOLERANCE, shortfall


def assert_each_step_is_one_replay(events, fewest_steps):
    """`events` are pairs of a kind and a name. Every step books its tokens with one kernel."""
    kinds = [kind for kind, _ in events]
    booked = [kind for kind, name in events if name == "triton::_post_update_kernel"]
    assert booked == ["replayed_launch"] * kinds.count("replay") and len(booked) >= fewest_steps
    assert not {"host_update", "capture"} & set(kinds)
    outside = (event for event in events if event[0] != "replayed_launch")
    for kind, run in itertools.groupby(outside, lambda event: event[0]):
        assert kind == "replay" or len(run := list(run)) <= MOST_LAUNCHES, run
