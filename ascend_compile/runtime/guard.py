"""Check at each call what a functional graph assumes of its inputs' memory. Dynamo guards on none of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ascend_compile.runtime.spans import may_overlap_itself, share_elements, span_bytes


class GuardError(Exception):
    """The graph would be wrong for these inputs. It is raised before anything has run."""


@dataclass(frozen=True)
class InputGuard:
    names: Mapping[int, str]
    """Of the dense tensors among the inputs, by position."""
    written: frozenset[int]
    offsets: Mapping[int, int]
    """The storage offsets that tracing has made constants."""
    whole: frozenset[int]
    """Written inputs whose storage the graph addresses. It does so in an updated copy, which holds nothing else."""

    def check(self, args: Sequence[Any]) -> None:
        for index, offset in self.offsets.items():
            if (found := args[index].storage_offset()) != offset:
                raise GuardError(f"{self.names[index]} has storage offset {found}, and was traced with {offset}")
        for index in self.whole:
            if args[index].nbytes != args[index].untyped_storage().nbytes():
                raise GuardError(f"as_strided is used on {self.names[index]}, which is written and is part of a tensor")
        for index in self.written.intersection(self.names):
            if may_overlap_itself(args[index]):
                raise GuardError(f"the elements of {self.names[index]} may share memory, and the graph writes to it")
        self._check_overlap(args)

    def _check_overlap(self, args: Sequence[Any]) -> None:
        open_spans: list[tuple[int, int]] = []
        for start, index in sorted((args[index].data_ptr(), index) for index in self.names):
            open_spans = [(end, other) for end, other in open_spans if end > start]
            for _, other in open_spans:
                if (index in self.written or other in self.written) and share_elements(args[other], args[index]):
                    first, second = (self.names[each] for each in sorted((index, other)))
                    raise GuardError(f"the inputs {first} and {second} share memory, and the graph writes to it")
            open_spans.append((start + span_bytes(args[index]), index))

    def before(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def checked(*args: Any) -> Any:
            self.check(args)
            return function(*args)

        return checked
