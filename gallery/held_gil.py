r"""One rank holds the GIL.

On rank 2 a regular expression backtracks for ever, in C, so no other Python thread of that process runs.
nbflight still names the line. Abort, or the kernel's interrupt button, ends the match.

Fix: change the call on that line. Here, `(\w+ ?)+` can match one text in very many ways; `[\w ]+` cannot.
"""

import re

caption = "a" * 60 + "!" if rank == 2 else "a cat"
is_clean = re.fullmatch(r"(\w+ ?)+", caption)
dist.barrier()
