"""The versions that we serve. This imports nothing of vLLM's, so that it works beside any."""

from importlib.metadata import version

_TESTED = {"vllm": "0.35.0", "vllm-ascend": "0.35.0rc1"}


def mismatch(package: str) -> str | None:
    """What to tell a user whose version is not the tested one."""
    installed, tested = version(package), _TESTED[package]
    if installed.split("+")[0] == tested:
        return None
    return (
        f"ascend_compile is tested with {package} {tested}, and this is {installed}. Its README says how to install it."
    )
