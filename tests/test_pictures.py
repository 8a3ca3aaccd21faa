"""The pictures in the manual are those that their script draws now, so the README's chart has the recorded figures."""

import runpy
from pathlib import Path
from xml.etree import ElementTree

FOLDER = Path(__file__).parents[1] / "docs/pictures"


def test_the_pictures_are_current():
    pictures = runpy.run_path(str(FOLDER / "draw.py"))["PICTURES"]
    assert set(pictures) == {path.name for path in FOLDER.glob("*.svg")}
    for name, draw in pictures.items():
        assert (FOLDER / name).read_text(encoding="utf-8") == draw(), "run python docs/pictures/draw.py"
        assert ElementTree.parse(FOLDER / name).findtext("{http://www.w3.org/2000/svg}title")
