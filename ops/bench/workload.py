"""Made-up hotel inventory: a first snapshot, and a second that differs a little."""

from collections.abc import Iterator
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import orjson

KEY = ["property_id", "room_type_code", "rate_plan_code", "stay_date"]
_ROOMS = ("SGL", "DBL", "TWN", "STE", "FAM")
_PLANS = ("BAR", "NRF", "BKF", "COR")
_DATES = [(date(2027, 1, 1) + timedelta(days)).isoformat() for days in range(25)]
ALL_CHANGED = 3
"""The snapshot that has the first one's keys, each with a new rate."""
ROWS_PER_PROPERTY = len(_ROOMS) * len(_PLANS) * len(_DATES)


def row(number: int, snapshot: int) -> dict[str, Any]:
    rest, day = divmod(number, len(_DATES))
    rest, plan = divmod(rest, len(_PLANS))
    hotel, room = divmod(rest, len(_ROOMS))
    raised = 500 if snapshot == ALL_CHANGED or (snapshot == 2 and number % 100 == 7) else 0
    return {
        "property_id": f"H{hotel:05}",
        "room_type_code": _ROOMS[room],
        "rate_plan_code": _PLANS[plan],
        "stay_date": _DATES[day],
        "rate": (6000 + number * 7919 % 40_000 + raised) / 100,
        "currency": "EUR",
        "available": number * 31 % 17,
        "min_stay": 1 + number % 3,
        "closed_to_arrival": number % 11 == 0,
        "meal_plan": "breakfast" if plan == 2 else "room only",
        "cancellation": "free until 48 h before" if plan != 1 else "not refundable",
        "fetched_at": f"2026-12-0{snapshot}T06:{number // 60_000 % 60:02}:"
        f"{number // 1000 % 60:02}.{number % 1000:03}Z",
    }


def rows(count: int, snapshot: int) -> Iterator[dict[str, Any]]:
    """In the second snapshot 1% are changed, 0.1% deleted and 0.1% new."""
    if snapshot != 2:
        return (row(number, snapshot) for number in range(count))
    kept = (n for n in range(count + count // 1000) if n >= count or n % 1000 != 3)
    return (row(number, 2) for number in kept)


def expected(count: int, snapshot: int) -> dict[str, int]:
    if snapshot == 1:
        return {"new": count, "changed": 0, "deleted": 0}
    if snapshot == ALL_CHANGED:
        return {"new": 0, "changed": count, "deleted": 0}
    return {"new": count // 1000, "changed": count // 100, "deleted": count // 1000}


def _nested(item: dict[str, Any]) -> dict[str, Any]:
    item["meta"] = {"fetched_at": item.pop("fetched_at")}
    return item


def written(folder: Path, count: int, snapshot: int, extension: str = "jsonl") -> Path:
    path = folder / f"{count}-{snapshot}.{extension}"
    if path.exists():
        return path
    draft = folder / "draft"
    items = map(_nested, rows(count, snapshot)) if "nested" in extension else rows(count, snapshot)
    with draft.open("wb") as file:
        file.writelines(orjson.dumps(item) + b"\n" for item in items)
    return draft.replace(path)
