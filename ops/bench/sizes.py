"""The cases of `breadth` in both modes, with 10 rows, with its own count, and with ten times it."""

from ops.bench.breadth import measured


def race(settings: dict[str, str], count: int, _repeats: int) -> str:
    columns = {
        f"{mode}, {rows:,}": {name: seconds for name, seconds, _ in measured(servers, rows)}
        for rows in (10, count // 2, 5 * count)
        for mode, servers in (("Embedded", {}), ("Kafka mode", settings))
    }
    lines = [f"| Seconds | {' | '.join(columns)} |", "|---|" + "--:|" * len(columns)]
    for name in next(iter(columns.values())):
        cells = (f"{column[name]:.2f}" for column in columns.values())
        lines.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join(lines)
