"""Made-up hotels that keep changing, and the console on them. Usage: demo.py [PORT]"""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import webbrowser
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

HERE = Path(__file__).parent
HOTELS = ("harbour", "old-mill", "summit", "vineyard")
FAULTY = "summit"
RATES = {"twin": 120, "double": 145, "suite": 260}
TERMS = "Cancel up to {} days ahead. Breakfast is {}."
PAST_DAYS, NIGHTS = 5, 30


class Hotels:
    def __init__(self, folder: Path) -> None:
        self.folder, self.dice = folder, random.Random(7)
        self.nights = {hotel: [] for hotel in HOTELS}
        self.stars = dict.fromkeys(HOTELS, 4.2)
        self.reviews = []
        for days in range(NIGHTS):
            for hotel in HOTELS:
                self.open_night(hotel, days)

    def open_night(self, hotel: str, days: int) -> None:
        night = datetime.now(UTC).date() + timedelta(days)
        for room, rate in RATES.items():
            offer = {"rate": f"{rate + 25 * (night.weekday() in (4, 5))}.00", "rooms_left": 6}
            terms = TERMS.format(3, "included")
            self.nights[hotel].append({"room": room, "night": str(night), **offer, "terms": terms})

    def trade(self) -> None:
        """Guests book and cancel, and rates follow. The nearest nights are the busiest."""
        dice = self.dice
        for hotel, rows in self.nights.items():
            for row in dice.sample(rows[:36], dice.randint(0, 4)):
                booked = (
                    dice.choice((-1, 1))
                    if 0 < row["rooms_left"] < 6
                    else row["rooms_left"] // 3 - 1
                )
                if dice.random() < 0.6:
                    row["rooms_left"] -= booked
                if dice.random() < 0.8:
                    step = booked * dice.choice((2.5, 4, 7.5, 12))
                    row["rate"] = f"{max(float(row['rate']) + step, 80):.2f}"
                if dice.random() < 0.12:
                    breakfast = dice.choice(("included", "extra"))
                    row["terms"] = TERMS.format(dice.choice((3, 7, 14)), breakfast)
            if hotel != FAULTY:  # so that what waits for approval holds still
                self.sell_or_stop_last_night(hotel)
        hotel, stars = dice.choice(HOTELS), dice.randint(3, 5)
        if dice.random() < 0.3:
            number = self.reviews[-1]["id"] + 1 if self.reviews else 1
            self.reviews = [*self.reviews[-200:], {"id": number, "hotel": hotel, "stars": stars}]
            self.stars[hotel] = round(0.8 * self.stars[hotel] + 0.2 * stars, 1)

    def sell_or_stop_last_night(self, hotel: str) -> None:
        rows = self.nights[hotel]
        nights = sorted({row["night"] for row in rows})
        if self.dice.random() < 0.15:
            if len(nights) > NIGHTS:
                rows[:] = [row for row in rows if row["night"] != nights[-1]]
            else:
                self.open_night(hotel, NIGHTS + 1)

    def publish(self, *, with_faults: bool) -> None:
        now = datetime.now(UTC).isoformat(timespec="seconds")
        for hotel, rows in self.nights.items():
            gone = "suite" if with_faults and hotel == FAULTY else None
            self.write(hotel, [row | {"quoted_at": now} for row in rows if row["room"] != gone])
        self.write("hotels", [{"code": code, "stars": self.stars[code]} for code in HOTELS])
        nameless = [{"hotel": hotel, "stars": 1} for hotel in HOTELS[:2] if with_faults]
        self.write("reviews", [{"id": 0, "hotel": "harbour", "stars": 5}, *self.reviews, *nameless])

    def write(self, name: str, rows: list[dict]) -> None:
        draft = self.folder / "draft"
        draft.write_text(json.dumps(rows), encoding="utf-8")
        draft.replace(self.folder / f"{name}.json")


def main() -> None:
    port = sys.argv[1] if sys.argv[1:] else "8470"
    embedded = {name: value for name, value in os.environ.items() if "STREAMS_" not in name}
    run = [sys.executable, "-m", "streams", "run", "."]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as name, suppress(KeyboardInterrupt):
        hotels, where = Hotels(Path(name)), {"cwd": name, "env": embedded}
        for file in HERE.glob("*.toml"):
            shutil.copy(file, name)
        print(f"Making up the last {PAST_DAYS} days", flush=True)
        for days in range(PAST_DAYS, 0, -1):
            hotels.trade()
            hotels.trade()
            hotels.publish(with_faults=False)
            once = [*run, "--once", "--at", f"{days}d"]
            subprocess.run(once, check=True, capture_output=True, **where)
        hotels.publish(with_faults=True)
        with (log := Path(name, "log")).open("w") as errors:
            streams = {"stdout": subprocess.PIPE, "stderr": errors, "text": True}
            service = subprocess.Popen([*run, "--console", port], **streams, **where)
        try:
            keep_trading(hotels, service, log)
        finally:
            service.terminate()
            service.wait()


def keep_trading(hotels: Hotels, service: subprocess.Popen, log: Path) -> None:
    if line := service.stdout.readline():
        print(f"{line}Ctrl-C ends it.", flush=True)
        if sys.stdout.isatty():
            webbrowser.open(line.split()[-1])
    while True:
        with suppress(subprocess.TimeoutExpired):
            service.wait(4)
            sys.exit(log.read_text().splitlines()[-1])
        hotels.trade()
        hotels.publish(with_faults=True)


if __name__ == "__main__":
    main()
