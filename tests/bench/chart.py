"""The benchmark's times as bars, with a linear scale for each workload."""

NAMES = {
    "floor": "Bare SQLite",
    "perdure-async": "Perdure, async nodes",
    "perdure": "Perdure, plain nodes",
    "langgraph": "LangGraph",
    "langgraph-delta": "LangGraph, delta channel",
    "dbos": "DBOS",
    "burr": "Burr",
}
WIDTH, LEFT, LONGEST, ROW = 720, 240, 410, 19


def draw(times):
    parts, y = ['<text x="16" y="26" font-weight="600">Seconds for each workload (shorter is faster)</text>'], 44
    for workload, measured in times.items():
        systems = {system: seconds for system, seconds in measured.items() if system in NAMES}
        parts.append(f'<text x="16" y="{y + 12}" font-weight="600">{workload}</text>')
        for system, seconds in systems.items():
            length = max(1, LONGEST * seconds / max(systems.values()))
            colour = "#2f6fde" if system.startswith("perdure") else "#24292f" if system == "floor" else "#b4bcc6"
            parts += [
                f'<text x="{LEFT - 8}" y="{y + 12}" text-anchor="end">{NAMES[system]}</text>',
                f'<rect x="{LEFT}" y="{y + 1}" width="{length:.1f}" height="14" rx="1" fill="{colour}"/>',
                f'<text x="{LEFT + length + 6:.1f}" y="{y + 12}">{seconds:.{3 if seconds < 0.1 else 2}f}</text>',
            ]
            y += ROW
        y += 14
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {y}" width="{WIDTH}" role="img" '
        'font-family="system-ui, sans-serif" font-size="12" fill="#24292f">\n'
        f'<rect width="{WIDTH}" height="{y}" fill="#fff"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )
