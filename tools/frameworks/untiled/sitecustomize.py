"""For upstream's ranks, in a job that would meet the fault of docs/upstream/tiled_loss_scale.py: no tiles at all."""

import os
from unittest import mock

if "LOCAL_RANK" in os.environ:
    from deepspeed.runtime.sequence_parallel.ulysses_sp import TiledFusedLogitsLoss

    mock.patch.object(TiledFusedLogitsLoss, "apply", lambda loss, model, x, y, *_: loss(model, x, y)).start()
