"""The process grid of the latest engine, as functions. Until an engine exists, all ranks are data-parallel.

Every getter of `grid.Grid` is here, with and without a leading underscore, so this module is an `mpu` too.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from . import experts
from .collectives import get_world_group
from .grid import Grid, Group, when_the_world_ends

mpu: Any = None  # Clients may set it themselves. Its getters take precedence over those of `grid`.
grid: Grid | None = None


def _remember(latest: Grid | None, given: Any) -> None:
    """Set `grid` and `mpu`, for as long as their process groups last."""
    global grid, mpu
    grid = latest
    mpu = given
    when_the_world_ends(_forget)


def _forget() -> None:
    _remember(None, None if isinstance(mpu, Grid) else mpu)


def behind(given: Any) -> Any:
    """Resolve an `mpu` that merely forwards to this module, so that a getter does not call itself for ever.

    Any other `mpu` is returned as it is.
    """
    forwards_here = isinstance(given, ModuleType) and vars(given).get("__getattr__") is __getattr__
    if not forwards_here:
        return given
    if mpu is given or mpu is None:
        return grid
    return behind(mpu)


def _create_expert_data_and_model_parallel(
    expert_parallel_size_: int, mpu: Any, use_data_before_expert_parallel_: bool = False
) -> None:
    """Collective. Afterwards the getters below know the group named "ep_size_<size>"."""
    experts.divide(Grid.of(behind(mpu)).replicas, expert_parallel_size_, use_data_before_expert_parallel_)


def _create_expert_and_data_parallel(
    expert_parallel_size_: int,
    mp_size: int | None = None,
    pp_size: int | None = None,
    mp_mode: str = "tp",
    use_data_before_expert_parallel_: bool = False,
    folding_spec: Any = None,
) -> None:
    """Collective. The same, among the data-parallel ranks of `mpu` or of the latest engine. The sizes are checked."""
    if folding_spec is not None:
        raise NotImplementedError("`folding_spec` is not supported: experts are divided among data-parallel ranks")
    replicas = Grid.of(behind(mpu) or grid).replicas
    apart = (pp_size or 1) * ((mp_size or 1) if mp_mode == "tp" else 1)
    if (mp_size or pp_size) and apart * replicas.size() != get_world_group().size():
        raise ValueError(
            f"mp_size is {mp_size} and pp_size {pp_size}, but {replicas.size()} of {get_world_group().size()} ranks "
            "are data-parallel; set deepspeed.utils.groups.mpu first"
        )
    experts.divide(replicas, expert_parallel_size_, use_data_before_expert_parallel_)


def _get_expert_parallel_group_dict() -> dict[str, Group]:
    return {name: each.parallel for name, each in experts.latest_groups().items()}


def _get_expert_data_parallel_group_dict() -> dict[str, Group]:
    return {name: each.replicas for name, each in experts.latest_groups().items()}


def _expert_groups(name: str) -> experts.ExpertGroups:
    if name not in (known := experts.latest_groups()):
        raise KeyError(f"there is no expert group {name!r}, only {list(known)}; initialize() makes those of a model")
    return known[name]


def _get_expert_parallel_group(group_name: str) -> Group:
    return _expert_groups(group_name).parallel


def _get_max_expert_size() -> int | None:
    return max((each.parallel.size() for each in experts.latest_groups().values()), default=None)


def _get_max_expert_size_name() -> str:
    return f"ep_size_{_get_max_expert_size()}"


def _get_max_expert_parallel_group() -> Group:
    return _get_expert_parallel_group(_get_max_expert_size_name())


def _get_expert_parallel_rank(group_name: str) -> int:
    return _expert_groups(group_name).parallel.rank()


def _get_expert_parallel_world_size(group_name: str) -> int:
    return _expert_groups(group_name).parallel.size()


def _get_expert_data_parallel_group(group_name: str) -> Group:
    return _expert_groups(group_name).replicas


def _get_expert_data_parallel_rank(group_name: str) -> int:
    return _expert_groups(group_name).replicas.rank()


def _get_expert_data_parallel_world_size(group_name: str) -> int:
    return _expert_groups(group_name).replicas.size()


def _clone_world_group() -> Group:
    """The world's own group does all that a copy would."""
    return get_world_group()


def __getattr__(name: str) -> Callable[[], Any]:
    getter = name.removeprefix("_")
    if not getter.startswith("get_") or not hasattr(Grid, getter):
        raise AttributeError(f"module 'deepspeed.utils.groups' has no attribute {name!r}")

    def ask() -> Any:
        own = getattr(behind(mpu), getter, None)
        return own() if own else getattr(grid or Grid.of(None), getter)()

    ask.__name__ = ask.__qualname__ = getter
    ask.__doc__ = getattr(Grid, getter).__doc__
    return ask
