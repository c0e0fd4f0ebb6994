"""Each way to give a module new weights. It takes the module, and a like one that holds them."""

import torch


def _pairs(model, new):
    return zip([*model.parameters(), *model.buffers()], [*new.parameters(), *new.buffers()], strict=True)


def _overlaps_itself(tensor):
    return tensor.numel() > 1 and torch._debug_has_internal_overlap(tensor) == 1


def _load(model, new):
    state = {name: each.clone() for name, each in new.state_dict().items() if not _overlaps_itself(each)}
    model.load_state_dict(state, strict=False)


def _in_place(model, new):
    for weight, values in _pairs(model, new):
        if not _overlaps_itself(weight):
            weight.copy_(values.clone())


def _set_data(model, new):
    for weight, values in _pairs(model, new):
        weight.data = values


def _swap(model, new):
    for weight, values in _pairs(model, new):
        torch.utils.swap_tensors(weight, values)


IN_THE_SAME_MEMORY = {"through .data": lambda model, new: None, "in place": _in_place, "load_state_dict": _load}
"""Before each of these, the whole storage has been written through `.data`, which no version counter sees."""
IN_OTHER_MEMORY = {
    "assign": lambda model, new: model.load_state_dict(new.state_dict(), assign=True),
    "a new .data": _set_data,
    "swap_tensors": _swap,
}
CHANGES = IN_THE_SAME_MEMORY | IN_OTHER_MEMORY
