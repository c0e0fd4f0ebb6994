"""What the lifter expects of vllm-ascend's block of experts."""

from ascend_compile.integrations.vllm.patches.common import Group

EXPERTS: Group = {}
