"""Draws the README's bar chart."""

from html import escape

WIDTH, LABELS, ROW = 640, 150, 20


def write_chart(title, groups, path):
    """`groups` maps a heading to each bar's name and ratio. The first bar of a group is highlighted."""
    scale = (WIDTH - LABELS - 60) / max(ratio for bars in groups.values() for ratio in bars.values())
    parts, y = [f'<text x="10" y="22" font-weight="bold" font-size="14">{escape(title)}</text>'], 30
    for heading, bars in groups.items():
        y += ROW + 4
        parts.append(f'<text x="10" y="{y}" font-weight="bold">{escape(heading)}</text>')
        for index, (name, ratio) in enumerate(bars.items()):
            y += ROW
            colour, end = "#b0b7c0" if index else "#1f6feb", LABELS + ratio * scale
            parts += (
                f'<text x="{LABELS - 8}" y="{y}" text-anchor="end">{escape(name)}</text>',
                f'<rect x="{LABELS}" y="{y - 12}" width="{end - LABELS:.0f}" height="15" fill="{colour}"/>',
                f'<text x="{end + 6:.0f}" y="{y}">{ratio:.0%}</text>',
            )
    font = 'font-family="sans-serif" font-size="13"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + 14}" {font}>'
    path.write_text(
        "\n".join((opening, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"))
    )
