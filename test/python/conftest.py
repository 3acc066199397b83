"""Has the compiler verify its IR after every pass."""

import os

os.environ.setdefault("KILN_VERIFY", "1")
