"""Says why `torch.export` failed, in terms of the user's code."""

import re
from collections.abc import Sequence

_CHANGE = (
    "a branch or loop changes a tensor or an attribute from outside it; "
    "return the new value, and store that afterwards"
)
_NUMBER = (
    "a branch or loop uses a number that depends on data from outside it; "
    "give it the tensor, and call .item() inside"
)
_IN_SUBGRAPHS = {
    r"_map_assigned_buffer_to_proxy|HOP: .* side effect|input mutation": _CHANGE,
    r"wrap unbacked SymInt|\(SymFloat\)": _NUMBER,
}
_FIXED_SIZE = r"marked L\['tensors'\]\[(\d+)\]\.size\(\)\[(\d+)\] as dynamic .*? constant \((\d+)\)"


def explain(error: Exception, inputs: Sequence[str]) -> str:
    """PyTorch's first paragraph, unless that hides the cause."""
    first, _, rest = str(error).strip().partition("\n\n")
    if first.startswith("This higher order operator"):
        known = (reason for sign, reason in _IN_SUBGRAPHS.items() if re.search(sign, rest))
        cause = re.split(r"\n\n|\n +Hint:", rest)[0]
        return next(known, f"in a branch or loop: {cause}")
    if "'aten.copy_.default' is not functional" in first:
        return _CHANGE
    if first.startswith("Could not guard on data-dependent"):
        return (
            "its Python code depends on a tensor's values; "
            f"use torch.where, torch.cond or torch.while_loop\n{first}"
        )
    if (fixed := re.search(_FIXED_SIZE, first)) and int(fixed[1]) < len(inputs):
        return (
            f"it fixes dimension {fixed[2]} of input '{inputs[int(fixed[1])]}' at {fixed[3]}, "
            "so that size cannot be dynamic"
        )
    return first.partition("\nException raised from")[0]
