"""Numbers with a prefix, such as "1.23 GMACs". Programs parse these strings, so their form is upstream's."""

_SCALES = {"T": 1e12, "G": 1e9, "M": 1e6, "K": 1e3, "": 1, "m": 1e-3, "u": 1e-6}


def number_to_string(num: float, units: str | None = None, precision: int = 2) -> str:
    if units is None:
        units = next((prefix for prefix, scale in _SCALES.items() if abs(num) >= scale), "u") if num else ""
    if units not in _SCALES:
        raise ValueError(f"units must be one of {list(_SCALES)}, not {units!r}")
    return f"{round(num / _SCALES[units], precision):g} {units}"


def macs_to_string(macs: float, units: str | None = None, precision: int = 2) -> str:
    return number_to_string(macs, units, precision) + "MACs"


def flops_to_string(flops: float, units: str | None = None, precision: int = 2) -> str:
    return number_to_string(flops, units, precision) + "FLOPS"


def duration_to_string(duration: float, units: str | None = None, precision: int = 2) -> str:
    return number_to_string(duration, units, precision) + "s"


def params_to_string(params_num: float, units: str | None = None, precision: int = 2) -> str:
    """Billions are "B"."""
    return number_to_string(params_num, "G" if units == "B" else units, precision).replace("G", "B").rstrip()
