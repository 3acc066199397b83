"""Where Triton keeps `libdevice`: as `extra.libdevice`, and as `extra.cuda.libdevice`."""

import sys

from kiln.language import libdevice

__all__ = ["cuda", "libdevice"]

cuda = sys.modules[__name__]
