"""Packages that lowerings need."""

import importlib.metadata
from dataclasses import dataclass


@dataclass(frozen=True)
class Package:
    name: str
    distribution: str
    versions: tuple[str, ...] = ()
    """Those that may be used, if not all may."""

    def __str__(self) -> str:
        return f"{self.name} {' or '.join(self.versions)}".strip()

    def installed_version(self) -> str | None:
        # Importing one would query the device.
        return next((each.version for each in importlib.metadata.distributions(name=self.distribution)), None)

    def why_unusable(self) -> str | None:
        if (version := self.installed_version()) is None:
            return f"needs {self.name}"
        accepted = not self.versions or version.partition("+")[0] in self.versions
        return None if accepted else f"needs {self}, and {version} is installed"


TORCH_NPU = Package("torch_npu", "torch-npu")
TRITON = Package("triton-ascend", "triton-ascend")
