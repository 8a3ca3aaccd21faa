"""The process grid of the latest engine, as functions. Before the first, all ranks are data-parallel.

Every getter of `comm.grid.Grid` is here, with and without a leading underscore, so this module is an `mpu` too.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from deepspeed.comm.grid import Grid

mpu: Any = None  # Clients may set it themselves. Its own getters come first.
grid: Grid | None = None


def behind(given: Any) -> Any:
    """What a module that relays to this one stands for. Any other `mpu` stands for itself."""
    relays = isinstance(given, ModuleType) and vars(given).get("__getattr__") is __getattr__
    return (grid if mpu is given or mpu is None else behind(mpu)) if relays else given


def __getattr__(name: str) -> Callable[[], Any]:
    getter = name.removeprefix("_")
    if not getter.startswith("get_") or not hasattr(Grid, getter):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def ask() -> Any:
        own = getattr(behind(mpu), getter, None)
        return own() if own else getattr(grid or Grid.of(None), getter)()

    return ask
