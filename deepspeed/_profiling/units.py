"""Numbers with a prefix, such as "1.23 GMACs". Programs parse these strings, so their form is upstream's."""

_SCALES = {"T": 1e12, "G": 1e9, "M": 1e6, "K": 1e3, "": 1, "m": 1e-3, "u": 1e-6}


def number_to_string(num: float, units: str | None = None, precision: int = 2) -> str:
    """A number with a prefix, such as "1.5 G".

    Args:
        num: The number.
        units: One of the prefixes "T", "G", "M", "K", "", "m" and "u". By default the size chooses it.
        precision: The number of decimal places.
    """
    if units is None:
        units = next((prefix for prefix, scale in _SCALES.items() if abs(num) >= scale), "u") if num else ""
    if units not in _SCALES:
        raise ValueError(f"units must be one of {list(_SCALES)}, not {units!r}")
    return f"{round(num / _SCALES[units], precision):g} {units}"


def macs_to_string(macs: float, units: str | None = None, precision: int = 2) -> str:
    """Text such as "1.5 GMACs".

    Args:
        macs: A number of multiply-accumulates.
        units: One of the prefixes "T", "G", "M", "K", "", "m" and "u". By default the size chooses it.
        precision: The number of decimal places.
    """
    return number_to_string(macs, units, precision) + "MACs"


def flops_to_string(flops: float, units: str | None = None, precision: int = 2) -> str:
    """Text such as "1.5 TFLOPS".

    Args:
        flops: A number of operations a second.
        units: One of the prefixes "T", "G", "M", "K", "", "m" and "u". By default the size chooses it.
        precision: The number of decimal places.
    """
    return number_to_string(flops, units, precision) + "FLOPS"


def duration_to_string(duration: float, units: str | None = None, precision: int = 2) -> str:
    """Text such as "1.5 ms".

    Args:
        duration: A number of seconds.
        units: One of the prefixes "T", "G", "M", "K", "", "m" and "u". By default the size chooses it.
        precision: The number of decimal places.
    """
    return number_to_string(duration, units, precision) + "s"


def params_to_string(params_num: float, units: str | None = None, precision: int = 2) -> str:
    """Text such as "350 M". Billions are "B".

    Args:
        params_num: A number of parameters.
        units: One of the prefixes "T", "G", "M", "K", "", "m" and "u". By default the size chooses it.
        precision: The number of decimal places.
    """
    return number_to_string(params_num, "G" if units == "B" else units, precision).replace("G", "B").rstrip()
