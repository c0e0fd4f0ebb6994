"""For `doctor`: say whether the installed vLLM and vllm-ascend fit."""

from ascend_compile.integrations.vllm import fit

fits, text = fit.verdict()
print(f"Verdict: {text}")
raise SystemExit(not fits)
