"""Makes the modules of quantisation-aware training traceable, with the scales they have learned.

Their `forward` branches on buffers and updates its statistics, which `torch.export` refuses.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch.ao.quantization import FakeQuantize, FakeQuantizeBase
from torch.ao.quantization._learnable_fake_quantize import _LearnableFakeQuantize

_SYMMETRIC = (torch.per_tensor_symmetric, torch.per_channel_symmetric)


@contextmanager
def frozen_quantizers(root: torch.nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for module in root.modules():
            is_known = isinstance(module, FakeQuantize | _LearnableFakeQuantize)
            if is_known and "forward" not in vars(module):
                module.forward = _freeze(module)
                stack.callback(delattr, module, "forward")
        yield


def _freeze(module: FakeQuantizeBase) -> Callable[[torch.Tensor], torch.Tensor]:
    if not module.fake_quant_enabled[0]:
        return lambda x: x
    scale, zero = module.scale.detach().clone(), module.zero_point.detach().clone()
    if isinstance(module, _LearnableFakeQuantize):
        least, most = module.quant_min, module.quant_max
        scale = scale.clamp(min=module.eps.item())
        zero = (zero.round() * (module.qscheme not in _SYMMETRIC)).clamp(least, most).int()
    else:
        observer = module.activation_post_process
        least, most = observer.quant_min, observer.quant_max
    return lambda x: torch.ops.kiln.fake_quantize(x, scale, zero, module.ch_axis, least, most)
