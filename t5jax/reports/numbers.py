"""Number formatting for reports."""

_SUFFIXES = {"T": 1e12, "B": 1e9, "M": 1e6, "k": 1e3}


def format_abbreviated(value: float, digits: int = 3) -> str:
    """Formats a count or a rate with `digits` significant digits and a suffix: `34.4B`."""
    value = float(f"{value:.{digits}g}")
    for suffix, size in _SUFFIXES.items():
        if size <= abs(value) < 1000 * size:
            return f"{value / size:g}{suffix}"
    return f"{value:g}"


def format_metric(value: float) -> str:
    """Formats a loss or a metric with 4 significant digits, keeping zeros for alignment."""
    return f"{value:#.4g}".removesuffix(".")


def format_duration(seconds: float) -> str:
    """Formats `seconds` as `H:MM:SS`."""
    minutes, remaining_seconds = divmod(round(seconds), 60)
    return f"{minutes // 60:,}:{minutes % 60:02}:{remaining_seconds:02}"
