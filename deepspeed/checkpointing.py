"""`deepspeed.checkpointing` is `deepspeed.runtime.activation_checkpointing.checkpointing`."""

import sys
from typing import TYPE_CHECKING

from deepspeed.runtime.activation_checkpointing import checkpointing

# Editors and type checkers do not follow the last line, so they are told the names here.
if TYPE_CHECKING:
    from deepspeed.runtime.activation_checkpointing.checkpointing import *  # noqa: F403

sys.modules[__name__] = checkpointing
