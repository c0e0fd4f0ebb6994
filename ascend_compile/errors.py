"""The errors that callers may want to tell apart."""


class AscendCompileError(RuntimeError):
    """Something that the backend needs is missing, or a graph cannot be served as asked."""


class FallbackError(AscendCompileError):
    """Part of a graph would fall back, and the `strict` option forbids that."""


class CaptureError(AscendCompileError):
    """A step cannot be recorded as a graph."""


class VerificationError(AscendCompileError):
    """A lowered op differs from its reference, or a pass changes what a graph computes."""
