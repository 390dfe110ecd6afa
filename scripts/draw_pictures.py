"""`make pictures`: runs the guide's code, and draws its results into docs/. It needs `chromium` on the path."""

import io
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple

from PIL import Image
from playwright.sync_api import Page

import skerry
from doc_samples import run_samples
from offline_browser import launch_offline_browser
from skerry.view import page, svg

DOCS = Path(__file__).resolve().parent.parent / "docs"
WIDTH, SCALE, QUALITY = 1140, 1.25, 70


class Picture(NamedTuple):
    variable: str  # The variable's name in the guide's code.
    clicked_word: str = ""  # A word of the answer to select.
    crop_selector: str = ".figure, .note"  # The screenshot is cropped below the elements that match this selector.


PICTURES = {
    "next-word": Picture("why", crop_selector=".figure, .member"),
    "sources": Picture("sourced", clicked_word="3"),
    "few-shot": Picture("taught", crop_selector=".figure, .islands"),
    "label": Picture("review", crop_selector=".figure, .islands"),
    "audit": Picture("worst", crop_selector=".figure, .islands"),
    "latency": Picture("cheap", clicked_word="Rotterdam"),
    "chat": Picture("quick", clicked_word="Rotterdam"),
}


def take_screenshot(tab: Page, result: skerry.Explanation, picture: Picture) -> Image.Image:
    """Take a screenshot of the top of the result's page, without its glossary."""
    tab.goto("about:blank")
    tab.set_content(page.to_html(result))
    tab.add_style_tag(content=".terms { display: none }")
    if picture.clicked_word:
        tab.locator(".part", has_text=picture.clicked_word).click()
    boxes = filter(None, (element.bounding_box() for element in tab.locator(picture.crop_selector).all()))
    height = max(box["y"] + box["height"] for box in boxes) + 2
    return Image.open(io.BytesIO(tab.screenshot(clip={"x": 0, "y": 0, "width": WIDTH, "height": height})))


def main() -> None:
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        variables = run_samples(DOCS / "guide.md")
    example = variables["gpt2"].explain("yesterday my buddies and I stayed up all night watching the", target=" Super")
    (DOCS / "example.svg").write_text(svg.to_svg(example), "utf-8")
    with launch_offline_browser(shutil.which("chromium")) as browser:
        tab = browser.new_page(viewport={"width": WIDTH, "height": 900}, device_scale_factor=SCALE)
        for name, picture in PICTURES.items():
            take_screenshot(tab, variables[picture.variable], picture).save(
                DOCS / "pictures" / f"{name}.webp", quality=QUALITY
            )


if __name__ == "__main__":
    main()
