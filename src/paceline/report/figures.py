"""Numbers as a reader wants them. NaN stands for a figure that wasn't measured."""

import math

UNKNOWN = "\N{EN DASH}"


def figure(value: float, form: str = ",.0f", unit: str = "") -> str:
    return f"{value:{form}}{unit}" if math.isfinite(value) else UNKNOWN


def duration(seconds: float) -> str:
    if not math.isfinite(seconds):
        return UNKNOWN
    minutes, rest = divmod(round(seconds), 60)
    return f"{seconds:.1f} s" if not minutes else f"{minutes // 60}:{minutes % 60:02d}:{rest:02d}"


def speed(per_second: float) -> str:
    return figure(per_second, ",.0f" if per_second >= 100 else ".3g")


def ratio(part: float, whole: float) -> float:
    return part / whole if whole else math.nan
