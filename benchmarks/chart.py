"""Draw the README's chart, from the file that `against_dali.py --json` wrote."""

import argparse
import json
from pathlib import Path

WAYS = {
    "DALI": "DALI, best setting",
    "files": "warpfeed, from files",
    "host cache": "warpfeed, host cache",
    "device cache": "warpfeed, device cache",
}
WIDTH, LEFT, LONGEST, ROW = 720, 190, 400, 36


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rates", type=Path)
    parser.add_argument("out", type=Path, help="an SVG file")
    options = parser.parse_args()
    options.out.write_text(draw(json.loads(options.rates.read_text())["training"]), encoding="utf-8")


def draw(rates: dict[str, float]) -> str:
    height = ROW * (len(WAYS) + 1) + 16
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}"'
        ' font-family="sans-serif" font-size="14" fill="#1f2328">',
        f'<rect width="{WIDTH}" height="{height}" rx="6" fill="white"/>',
        '<text x="16" y="26" font-weight="bold">ImageNet training recipe, H100, images per second</text>',
    ]
    for row, (way, label) in enumerate(WAYS.items(), 1):
        top, length, is_peer = ROW * row + 8, round(LONGEST * rates[way] / max(rates.values())), way == "DALI"
        figure = f"{round(rates[way], -2):,.0f}" + (
            "" if is_peer else f" ({rates[way] / rates['DALI']:.1f}x)"
        )
        colour = "#8c959f" if is_peer else "#0969da"
        parts += [
            f'<text x="16" y="{top + 17}">{label}</text>',
            f'<rect x="{LEFT}" y="{top}" width="{length}" height="24" fill="{colour}"/>',
            f'<text x="{LEFT + length + 8}" y="{top + 17}">{figure}</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    main()
