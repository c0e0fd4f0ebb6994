"""Tell whether eager PyTorch defines what a piece of code does."""

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.programs.memory import element_indices, storage_id


def written_operand(op, args):
    """Every op that a program uses writes its first operand or none."""
    return args[0] if op._schema.is_mutable else None


def _bytes(tensor):
    size = tensor.element_size()
    strides = [stride * size for stride in tensor.stride()]
    return element_indices((*tensor.shape, size), (*strides, 1), tensor.storage_offset() * size).tolist()


class _RejectRaces(TorchDispatchMode):
    """ATen rejects only some writes that overlap themselves or their source. The rest depend on its loop order."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if (target := written_operand(op, args)) is not None:
            sources = [each for each in tree_leaves(args[1:]) if isinstance(each, Tensor)]
            sources = [each for each in sources if storage_id(each) == storage_id(target)]
            if sources or not target.is_contiguous():
                written = _bytes(target)
                read = [place for source in sources for place in _bytes(source)]
                if len(set(written)) < len(written) or not set(written).isdisjoint(read):
                    raise RuntimeError("the result depends on the order in which elements are written")
        return op(*args, **(kwargs or {}))


def is_defined(function, *args, **kwargs):
    """Statements are drawn freely, and eager's own checks decide which of them make a program."""
    try:
        with _RejectRaces():
            function(*args, **kwargs)
    except (RuntimeError, IndexError, ValueError, TypeError, ZeroDivisionError):
        return False
    return True
