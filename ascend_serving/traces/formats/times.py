"""A trace's timestamps as seconds: numbers in some unit, times of day, or dates."""

import re
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from ascend_serving.traces.formats.columns import BadTrace, require

TIME_UNITS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_HOUR, _DAY = 3600, 86_400
_MAX_SPAN = 10 * 365 * _DAY
# Unix times from 2001 to 2100. No two units overlap here, so the size of a time gives its unit.
_UNIX_TIMES = (1e9, 4.1e9)
# Mean gaps between requests, in seconds, past which the unit is more likely wrong than right.
_SHORT_GAP, _LONG_GAP = 0.01, 20
# A clock that goes back by less than this part of a turn shows rows that are out of order.
_DISORDER = 1 / 12
_CLOCK = r"(?i)^(?:(\d{1,4}):)?(\d{1,4}):([0-5]\d(?:[.,]\d+)?)\s*(?:([ap])\.?m\.?)?$"
_FULL_DATES = "Write times as YYYY-MM-DD HH:MM:SS.fff."
_SAY_UNIT = "Give --time-unit s, ms, us or ns."


def read_seconds(
    column: "pd.Series[Any]", usual_unit: str, unit: str | None, warn: Callable[[str], None]
) -> Any:
    """Seconds from the earliest. `unit` is the user's word, and `usual_unit` the format's."""
    text = column.fillna("").astype(str).str.replace(r"\s+", " ", regex=True).str.strip()
    require(text.str.contains(r"\d"), column, f"{_FULL_DATES} A number will also do.")
    first = str(text.iloc[0])
    if re.fullmatch(r"[-+]?[\d,]*\.?\d*([eE][-+]?\d+)?", first):
        seconds = _from_numbers(text, usual_unit, unit, warn)
    else:
        if unit:
            warn("--time-unit has no effect, since the timestamps are not numbers.")
        seconds = _from_clock(text) if re.match(_CLOCK, first) else _from_dates(text)
    seconds = seconds - seconds.min()
    middle = np.sort(seconds)[len(seconds) // 2]
    require(abs(seconds - middle) < _MAX_SPAN, column, "It is over ten years from the rest.")
    return seconds


def _from_numbers(
    text: "pd.Series[str]", usual_unit: str, unit: str | None, warn: Callable[[str], None]
) -> Any:
    # 1,500 may be either, but 1,5 shows that the file's comma is its decimal mark.
    decimal_comma = text.str.fullmatch(r"\d+,(?!\d{3}$)\d+").any()
    dotted = text.str.replace(",", ".") if decimal_comma else text
    parsed = pd.to_numeric(dotted, errors="coerce")
    require(parsed.abs() < 1e30, text, "Write a plain number, with a dot for decimals.")
    numbers = parsed.to_numpy(np.float64)
    require(
        ~text.str.fullmatch(r"\d\.\d{1,6}E\+\d\d") | (numbers < _UNIX_TIMES[0]),
        text,
        "A spreadsheet has rounded its last digits away. Export the times again, in full.",
    )
    unit = unit or _unix_unit(numbers, text) or _checked(usual_unit, numbers, warn)
    return (numbers - numbers.min()) * TIME_UNITS[unit]


def _unix_unit(numbers: Any, text: "pd.Series[str]") -> str | None:
    earliest, latest = _UNIX_TIMES
    for unit, scale in TIME_UNITS.items():
        within = (earliest <= numbers * scale) & (numbers * scale <= latest)
        # A long trace that counts milliseconds from 0 also passes through these values.
        if within.all() or within.mean() > 0.5 > numbers[~within].max() * scale / earliest:
            require(within, text, "The others are Unix times. Correct it, or remove the row.")
            return unit
    require(numbers < 10 * earliest, text, f"Its unit is unclear. {_SAY_UNIT} Or: {_FULL_DATES}")
    return None


def _checked(unit: str, numbers: Any, warn: Callable[[str], None]) -> str:
    """The format's usual unit, unless the numbers speak against it."""
    if unit == "s" and 30_000 < numbers.min() <= numbers.max() < 60_000:
        raise BadTrace(
            f"the timestamps may be a spreadsheet's day numbers. {_FULL_DATES} If they are "
            "seconds, give --time-unit s."
        )
    gap = np.ptp(numbers) / max(1, len(numbers) - 1) * TIME_UNITS[unit]
    fractional = (numbers % 1).any()
    if unit == "ms" and gap and (fractional or gap < _SHORT_GAP):
        doubt = (
            f"the timestamps may be seconds: as milliseconds they make {1 / gap:.4g} requests/s."
        )
        if fractional and gap < _SHORT_GAP:
            raise BadTrace(f"{doubt} {_SAY_UNIT}")
        warn(f"{doubt} They are read as milliseconds. If that is wrong, give --time-unit s.")
    if gap > _LONG_GAP:
        warn(
            f"the timestamps are read as {unit}, which makes one request in {gap:.4g} s. "
            f"Are they in a smaller unit, such as milliseconds? {_SAY_UNIT}"
        )
    return unit


def _from_clock(text: "pd.Series[str]") -> Any:
    """Times with no date. Spreadsheets show a time with a fraction as MM:SS.f."""
    parts = text.str.replace(",", ".").str.extract(_CLOCK)
    hours, minutes, seconds = (parts[i].astype(float) for i in range(3))
    has_hours, half = hours.notna(), parts[3].str.lower()
    alike = seconds.notna() & (has_hours == has_hours.iloc[0])
    require(alike, text, "Write all times in one form.")
    if not has_hours.any() and (half.notna().any() or not text.str.contains("[.,]").any()):
        raise BadTrace(
            f"line {text.index[0]}: {text.iloc[0]!r} may be hours and minutes, or minutes and "
            "seconds. Write times as HH:MM:SS."
        )
    hours = hours.where(half.isna(), hours % 12 + 12 * (half == "p")).fillna(0)
    times = (hours * _HOUR + minutes * 60 + seconds).to_numpy()
    turn, passes = (_DAY, "midnight") if has_hours.any() else (_HOUR, "the hour")
    if times.max() >= turn:  # a time since the start, which never turns over
        return times
    steps = np.diff(times, prepend=times[0])
    turns = -np.sign(steps) * (abs(steps) > turn * (1 - _DISORDER))
    require(
        steps + turns * turn > -turn * _DISORDER,
        text,
        f"The clock goes back here: it may have passed {passes}, or the rows may be out of order. "
        + _FULL_DATES,
    )
    return times + np.cumsum(turns) * turn


def _from_dates(text: "pd.Series[str]") -> Any:
    require(
        ~text.str.contains(r"[ T]\d\d?:\d\d[.,]\d"),
        text,
        f"It lacks a part of the time. {_FULL_DATES}",
    )
    zoned = text.str.contains(r":\d\d(?:[.,]\d+)? ?(?:Z|UTC|GMT|[-+]\d\d)")
    require(zoned == zoned.iloc[0], text, "Give every time a zone, or none.")
    plain = text.str.replace(r"(?<=:\d\d),(?=\d)", ".", regex=True)
    readings = [pd.to_datetime(plain, format="ISO8601", errors="coerce", utc=True)]
    if readings[0].isna().any():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)
            readings += [
                pd.to_datetime(plain, errors="coerce", utc=True, dayfirst=day_first)
                for day_first in (False, True)
            ]
    # A missing year is read as 1 or 1900, which would put January before December.
    readings = [times.where(times.dt.year >= 1970) for times in readings]
    require(max(readings, key=lambda times: times.count()).notna(), text, _FULL_DATES)
    offsets = [(t - t.min()).dt.total_seconds().to_numpy() for t in readings if t.notna().all()]
    require(
        offsets[0] == offsets[-1], text, f"Day and month may be either way round. {_FULL_DATES}"
    )
    return offsets[0]
