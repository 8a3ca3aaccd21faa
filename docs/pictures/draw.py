"""Draws the manual's pictures, as small SVG files beside this one.

    python docs/pictures/draw.py

The chart takes its figures from the tables of docs/performance.md. Each picture has a background of its own, so that it
reads on a light page and on a dark one.
"""

import re
from pathlib import Path
from xml.sax.saxutils import escape

FOLDER = Path(__file__).resolve().parent
INK = "#1f2328"
FAINT = "#59636e"
STRONG = "#1f6fd0"
BLUE = "#cfe3fb"
GREEN = "#cdeed6"
ORANGE = "#fde0bd"
PURPLE = "#e4d9f8"
GREY = "#e6e9ed"


class Picture:
    """Coordinates are pixels from the top left corner."""

    def __init__(self, title, width, height):
        self.lines = [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
            f' font-family="Helvetica, Arial, sans-serif" font-size="13" fill="{INK}">',
            f"<title>{escape(title)}</title>",
            '<marker id="tip" viewBox="0 0 8 8" refX="7" refY="4" markerWidth="6" markerHeight="6"'
            f' orient="auto-start-reverse"><path d="M0 0L8 4L0 8z" fill="{FAINT}"/></marker>',
            f'<rect width="{width}" height="{height}" rx="8" fill="white"/>',
        ]

    def text(self, x, y, text, anchor="middle", bold=False, faint=False):
        """`y` is the middle of the first line."""
        style = ' font-weight="bold"' * bold + f' fill="{FAINT}" font-size="12"' * faint
        for index, line in enumerate(text.splitlines()):
            place = f'x="{x:g}" y="{y + 4.5 + 15 * index:g}" text-anchor="{anchor}"'
            self.lines.append(f"<text {place}{style}>{escape(line)}</text>")

    def box(self, x, y, width, height, fill, label=""):
        self.lines.append(f'<rect x="{x:g}" y="{y:g}" width="{width:g}" height="{height:g}" rx="3" fill="{fill}"/>')
        self.text(x + width / 2, y + height / 2, label)

    def arrow(self, start, end, both_ways=False):
        tips = 'marker-end="url(#tip)"' + ' marker-start="url(#tip)"' * both_ways
        path = "M{:g} {:g}L{:g} {:g}".format(*start, *end)
        self.lines.append(f'<path d="{path}" stroke="{FAINT}" stroke-width="1.4" {tips}/>')

    def finish(self):
        return "\n".join([*self.lines, "</svg>", ""])


def timeline():
    picture = Picture("One step of a model of three blocks at stage 3", 860, 226)
    left = 92
    unit = 37.5

    def span(y, start, length, fill, label):
        picture.box(left + start * unit + 1, y, length * unit - 2, 32, fill, label)

    for y, lane in (58, "Compute"), (98, "Gathers"), (138, "Reductions"), (174, "Host"):
        picture.text(left - 10, y, lane, "end", bold=True)
    for start, stop, phase in (0, 7.2, "forward"), (7.5, 17.2, "backward"), (17.5, 20, "step"):
        picture.text(left + (start + stop) / 2 * unit, 16, phase, bold=True)
        picture.arrow((left + start * unit, 30), (left + stop * unit, 30), both_ways=True)
    for block, gather, forward in (0, 0, 1.5), (1, 1.5, 3.4), (2, 3.4, 5.3):
        span(82, gather, 1.5, GREEN, f"block {block}")
        span(42, forward, 1.9, BLUE, f"block {block}")
    for block, backward, reduction in (2, 7.5, 11.7), (1, 10.2, 13.2), (0, 12.9, 15.6):
        span(42, backward, 2.7, BLUE, f"block {block}")
        span(122, reduction, 1.5, ORANGE, f"block {block}")
        if block:
            span(82, backward, 1.5, GREEN, f"block {block - 1}")
    span(122, 17.5, 1.1, ORANGE, "norm")
    span(42, 18.6, 1.4, PURPLE, "update")
    for moment in 0, 7.15, 7.5, 17.15, 17.5:
        picture.box(left + moment * unit - 2, 164, 5, 20, FAINT)
    picture.text(left + 10, 174, "agreements between the ranks", "start", faint=True)
    note = "The next block is gathered, and the one before reduced, while this one computes. Lengths are not to scale."
    picture.text(left, 206, note, "start", faint=True)
    return picture.finish()


def states():
    picture = Picture("The states of a sharded parameter", 860, 300)

    def state(column, y, name, meaning, fill):
        x = 16 + 226 * column
        picture.box(x, y, 150, 66, fill)
        picture.text(x + 75, y + 15, name, bold=True)
        picture.text(x + 75, y + 35, meaning, faint=True)

    def changes(column, y, rightwards, leftwards):
        start = 168 + 226 * column
        stop = start + 72
        picture.arrow((start, y + 26), (stop, y + 26))
        picture.text(start + 36, y + 14, rightwards)
        picture.arrow((stop, y + 40), (start, y + 40))
        picture.text(start + 36, y + 52, leftwards)

    picture.text(204, 22, "The plan gathers (group.py)", bold=True)
    picture.text(656, 22, "The program gathers (explicit.py)", bold=True)
    state(0, 42, "UNSHARDED", "a forward or backward\ncomputes with an alias", BLUE)
    state(1, 42, "SHARDED", "each rank has\nonly its own range", BLUE)
    state(2, 42, "PENDING", "full values are held until\nranks agree on edits", BLUE)
    state(3, 42, "GATHERED", "as inside\nGatheredParameters", GREEN)
    changes(0, 42, "unlink", "link")
    changes(1, 42, "receive", "reshard")
    changes(2, 42, "show", "hide")
    state(1, 176, "NEWBORN", "its module may still\nbe initialising it", GREEN)
    picture.arrow((317, 174), (317, 110))
    picture.text(308, 142, "zero.Init shards it", "end")
    picture.text(656, 156, "Below stage 3, and small parameters (arrival.py)", bold=True)
    state(2, 176, "PERSISTENT", "every rank\nhas all of it", GREEN)
    state(3, 176, "ARRIVING", "at stages 1 and 2, new\nvalues are on their way", GREEN)
    changes(2, 176, "update", "first use")
    for x, fill, meaning in (16, BLUE, "The Parameter is a placeholder"), (242, GREEN, "The Parameter is full"):
        picture.box(x, 266, 16, 16, fill)
        picture.text(x + 24, 274, meaning, "start", faint=True)
    return picture.finish()


def mesh():
    picture = Picture("The mesh of eight ranks at a shard_size of 4, and what each stage shards", 860, 270)
    colours = [BLUE, GREEN, ORANGE, PURPLE]

    def buffer(x, y, width, held):
        for part, colour in enumerate(colours):
            label = "ABCD"[part] if part in held else ""
            picture.box(x + part * width, y, width - 1, 22, colour if part in held else "#f6f8fa", label)

    picture.text(16, 22, "Eight ranks, with shard_size 4", "start", bold=True)
    picture.text(296, 52, "shard axis: gathers and reduce-scatters")
    picture.arrow((104, 68), (488, 68), both_ways=True)
    picture.text(46, 130, "replicate\naxis: sums\nof gradients")
    picture.arrow((92, 80), (92, 216), both_ways=True)
    for rank in range(8):
        x = 104 + 98 * (rank % 4)
        y = 80 + 72 * (rank // 4)
        picture.box(x, y, 90, 64, GREY)
        picture.text(x + 45, y + 16, f"rank {rank}")
        buffer(x + 5.5, y + 34, 20, [rank % 4])
    picture.text(
        16, 246, "A flat buffer is cut into the ranges A to D. Each row has one whole copy.", "start", faint=True
    )
    picture.text(526, 22, "What rank 1 keeps", "start", bold=True)
    for column, kind in enumerate(["weights", "gradients", "optimizer"]):
        x = 586 + 90 * column
        picture.text(x + 40, 60, kind)
        for stage in range(4):
            buffer(x, 80 + 38 * stage, 20, [1] if stage >= 3 - column else range(4))
    for stage in range(4):
        picture.text(526, 91 + 38 * stage, f"stage {stage}", "start")
    picture.text(526, 246, "A stage says which of the three are sharded.", "start", faint=True)
    return picture.finish()


def recorded(table, row):
    """The figures in one row of a table of docs/performance.md, by column. Both are named by how they begin."""
    text = (FOLDER.parent / "performance.md").read_text(encoding="utf-8")
    found = re.search(rf"^(\| {re.escape(table)}.*)\n(?:\|.*\n)*?(\| {re.escape(row)}.*)", text, flags=re.MULTILINE)
    if not found:
        raise LookupError(f"docs/performance.md has no table {table!r} with a row {row!r}")
    columns, cells = (line.strip("| ").split(" | ") for line in found.groups())
    numbers = (re.match(r"\d[\d,]*", cell) for cell in cells)
    return {column: int(number[0].replace(",", "")) for column, number in zip(columns, numbers, strict=True) if number}


def chart():
    picture = Picture("ZeRO stage 3 beside FSDP2 and upstream DeepSpeed", 860, 196)
    panels = [
        ("Python calls a step adds", "Counted: a narrowed Llama-3-8B", "Counted", "Python calls, Llama |", "Stage 3"),
        ("Milliseconds a step", "Modelled: Llama-3-8B on 8 H100s", "Modelled", "Llama, 2,048", "Stage 3"),
        ("Milliseconds a step", "Timed: a small Llama on 2 CPU ranks", "Timed", "Llama of 4", "Stage 3 over gloo"),
    ]
    for y, name in (82, "This package"), (112, "FSDP2"), (142, "Upstream"):
        picture.text(104, y, name, "end", bold=y == 82)
    for index, (title, method, table, row, ours) in enumerate(panels):
        x = 116 + 250 * index
        figures = recorded(table, row)
        values = [figures[column] for column in (ours, "FSDP2", "Upstream 3")]
        picture.text(x, 24, title, "start", bold=True)
        picture.text(x, 44, method, "start", faint=True)
        for y, value, fill in zip((82, 112, 142), values, (STRONG, "#afb8c1", "#afb8c1"), strict=True):
            length = round(170 * value / max(values), 1)
            picture.box(x, y - 11, length, 22, fill)
            picture.text(x + length + 6, y, f"{value:,}", "start", bold=fill == STRONG)
    picture.text(116, 176, "Stage 3. Shorter is better. None of these figures was taken on a GPU.", "start", faint=True)
    return picture.finish()


PICTURES = {"step.svg": timeline, "states.svg": states, "mesh.svg": mesh, "benchmark.svg": chart}

if __name__ == "__main__":
    for name, draw in PICTURES.items():
        (FOLDER / name).write_text(draw(), encoding="utf-8")
