"""Decide once how each layer attends in each kind of step. The start-up check, lifter and lowering read the result."""

import dataclasses

from ascend_compile import ops
from ascend_compile.diagnostics.report import LayerPlan
from ascend_compile.integrations.vllm.adapter import PlatformAdapter, Variant
from ascend_compile.integrations.vllm.config import layerwise_connector
from ascend_compile.integrations.vllm.layers import AttentionLayer


def plan_of(adapter: PlatformAdapter, variant: Variant, layer: AttentionLayer) -> LayerPlan:
    plans, key = adapter.engine.plans, (adapter.is_main_model, variant.label, layer.name)
    if key not in plans:
        plans[key] = _decide(adapter, variant, layer)
    return plans[key]


def confirmed_plan(adapter: PlatformAdapter, variant: Variant, layer: AttentionLayer, obstacle: str) -> LayerPlan:
    """A step and a graph may show what a layer does not. The platform's attention then stays, as no other was tried."""
    plan = plan_of(adapter, variant, layer)
    if plan.is_ours and not (obstacle := obstacle or layer.step_refusal() or ""):
        target = dataclasses.replace(adapter.target(variant), planned_routes=frozenset([plan.route]))
        route = target.choose(layer.largest_call(variant.most_tokens, in_this_step=True))
        obstacle = route if isinstance(route, str) else ""
    return LayerPlan(layer.name, variant.label, reason=obstacle) if plan.is_ours and obstacle else plan


def _decide(adapter: PlatformAdapter, variant: Variant, layer: AttentionLayer) -> LayerPlan:
    """Without a reason, the platform's attention is what this kind of step is meant to have."""
    kept, is_mla = LayerPlan(layer.name, variant.label), layer.op is not ops.paged_attention
    must_be_ours = variant.options.attention_route != "platform" and layer.platform_fault()
    stays = variant.keeps_platform_mla if is_mla else variant.keeps_platform_attention and not must_be_ours
    if stays or layer.is_captured_as_it_is():
        return kept
    if is_mla and "mla_absorb" in variant.options.disable_passes:
        return dataclasses.replace(kept, reason="mla_absorb is disabled")
    # A connector's loads and saves are calls inside vLLM's own op.
    if reason := "a KV connector follows its writes" if layerwise_connector(adapter.config) else layer.refusal():
        return dataclasses.replace(kept, reason=reason)
    target, call = adapter.target(variant), layer.largest_call(variant.most_tokens)
    if isinstance(route := target.choose(call), str):
        return dataclasses.replace(kept, reason=route)
    if reason := layer.reason_against(route):
        return dataclasses.replace(kept, reason=f"{reason} ({target.refusals(call)})")
    return layer.with_prolog(dataclasses.replace(kept, route=route.name), target, variant.most_tokens)
