"""For upstream's ranks, in a job that would meet the fault of docs/upstream/tiled_loss_scale.py: no tiles at all."""

import os

if "LOCAL_RANK" in os.environ:
    from deepspeed.runtime.sequence_parallel.ulysses_sp import TiledFusedLogitsLoss

    TiledFusedLogitsLoss.apply = staticmethod(lambda summed_loss, model, x, y, *_: summed_loss(model, x, y))
