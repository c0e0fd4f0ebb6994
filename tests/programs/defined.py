"""Tell whether eager PyTorch defines what a piece of code does."""

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.programs.memory import element_indices, storage_id

FLASH_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default


class UndefinedError(RuntimeError):
    pass


def _bytes(tensor):
    size = tensor.element_size()
    strides = [stride * size for stride in tensor.stride()]
    return element_indices((*tensor.shape, size), (*strides, 1), tensor.storage_offset() * size).tolist()


def _races(target, operands):
    """ATen rejects only some writes that overlap themselves or their source. The rest depend on its loop order."""
    sources = [each for each in operands if isinstance(each, Tensor) and storage_id(each) == storage_id(target)]
    if not sources and target.is_contiguous():
        return False
    written, read = _bytes(target), [place for source in sources for place in _bytes(source)]
    return len(set(written)) < len(written) or not set(written).isdisjoint(read)


def _overruns(query, key, value):
    """ATen's flash attention takes for granted that each key has a value, and that its result's rows are contiguous."""
    return key.shape[:3] != value.shape[:3] or torch.empty_like(query).stride(-1) != 1


class _RejectUndefined(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        # Every op that a program uses writes its first operand or none.
        if op._schema.is_mutable and _races(args[0], tree_leaves(args[1:])):
            raise UndefinedError("the result depends on the order in which elements are written")
        if op is FLASH_ATTENTION and _overruns(*args[:3]):
            raise UndefinedError("the kernel would use memory that is not its operands'")
        if op is torch.ops.aten._grouped_mm.default and (args[0].dim(), args[1].dim()) != (2, 3):
            raise UndefinedError("the offsets count rows, and would be taken for another dimension's")
        if op is torch.ops.aten._int_mm.default and any(_races(each, ()) for each in args):
            raise UndefinedError("with VNNI, the result of an operand whose rows overlap is left unwritten")
        return op(*args, **(kwargs or {}))


def is_refused(function, *args):
    """Whether one of eager's own checks raises."""
    try:
        with _RejectUndefined():
            function(*args)
    except (RuntimeError, IndexError, ValueError, TypeError, ZeroDivisionError) as error:
        return type(error) in (RuntimeError, NotImplementedError)
    return False


def is_defined(function, *args, **kwargs):
    """Statements are drawn freely, and eager's own checks decide which of them make a program."""
    try:
        with _RejectUndefined():
            function(*args, **kwargs)
        # Under a dispatch mode, some composite ops take a path with fewer checks.
        function(*args, **kwargs)
    except (RuntimeError, IndexError, ValueError, TypeError, ZeroDivisionError):
        return False
    return True
