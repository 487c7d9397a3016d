"""The figures as text and as a chart."""

import cpu
import memory
import reactions
from contenders import PEERS, RATIOS, Figures

CHARTED = [cpu.AT_200, cpu.AT_2000, cpu.SATURATED, cpu.H2C, memory.IDLE, reactions.START]
PROXIES = ["anteroom", "nginx", "HAProxy", "Knative"]


def tables(figures: Figures) -> str:
    """Ratios are to the better of nginx and HAProxy, or else to Knative's sidecar."""
    lines = []
    for title, values in figures.items():
        if title.endswith(RATIOS):
            continue
        base = min((values[peer] for peer in PEERS if peer in values), default=values.get("Knative"))
        ratios = figures.get(title + RATIOS, {name: value / base for name, value in values.items() if base})
        lines.append(title)
        lines += [f"  {name:28}{value:10.2f}" + (f"{ratios[name]:8.2f}x" if ratios else "") for name, value in values.items()]
    return "\n".join(lines)


def chart(figures: Figures) -> str:
    titles = [title for title in CHARTED if title in figures]
    shapes = []
    for index, title in enumerate(titles):
        left, top = 16 + index % 2 * 400, 28 + index // 2 * 132
        values = {name: figures[title][name] for name in PROXIES if name in figures[title]}
        shapes.append(f'<text x="{left}" y="{top}" font-weight="600">{title}</text>')
        for row, (name, value) in enumerate(values.items()):
            y, width = top + 12 + row * 23, 240 * value / max(values.values())
            colour = "#0969da" if name == "anteroom" else "#9aa4af"
            shapes.append(
                f'<text x="{left}" y="{y + 13}">{name}</text>'
                f'<rect x="{left + 72}" y="{y}" width="{width:.1f}" height="17" rx="2" fill="{colour}"/>'
                f'<text x="{left + 78 + width:.1f}" y="{y + 13}">{value:.{0 if value >= 100 else 1}f}</text>'
            )
    size = f'width="816" height="{(len(titles) + 1) // 2 * 132}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="#1c2128">'
    return "\n".join([opening, f'<rect {size} fill="#fff"/>', *shapes, "</svg>\n"])
