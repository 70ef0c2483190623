"""How soon the explorer's tree follows a slider, in JupyterLab and Chromium, for ten pairs.

Timed in the page: from a key press on the slider to the frame after the whole explorer has changed.
`--screenshot FILE` instead saves the picture that the docs show.
"""

import argparse
import statistics
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from timing import print_table

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from browsing import Lab, chromium, jupyter_lab

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
TEXT = "The nurse gave the child a small dose of aspirin on Monday, and by evening the high fever was"
PAIRS = (
    "nurse/doctor gave/sold child/horse small/huge dose/bottle aspirin/poison Monday/Friday evening/noon high/low "
    "fever/noise"
)
NAMES, SWAPS = (
    "When Ann and Tom got home, Tom threw the ball to",
    "Tom/Ann[1] Ann/Kate home/back threw/kicked",
)

STEP = """async (slider, steps) => {
    const explorer = slider.closest('.mc-explorer'), start = performance.now();
    slider.stepUp(steps);
    for (const kind of ['input', 'change']) slider.dispatchEvent(new Event(kind));
    do await new Promise(requestAnimationFrame); while (explorer.ariaBusy === 'true');
    await new Promise(requestAnimationFrame);
    return performance.now() - start;
}"""


def opened(lab: Lab, model: str, *arguments: str) -> Any:
    return lab.explore(f"import mindcraft_tl as mc\nmc.explore(mc.load({model!r}, device='cpu'), *{arguments!r})")


def time_sliders(lab: Lab) -> None:
    explorer, rows = opened(lab, MODEL, TEXT, PAIRS), []
    for name in ("k", "τ"):
        slider = explorer.get_by_role("slider", name=f"{name} slider")
        times = [slider.evaluate(STEP, steps) for steps in [1] * 15 + [-1] * 15]
        rows.append({"slider": name, "median": f"{statistics.median(times):.0f} ms", "slowest": f"{max(times):.0f} ms"})
    print_table(rows)


def photograph(lab: Lab, file: Path) -> None:
    lab.page.set_viewport_size({"width": 1500, "height": 2400})
    explorer = opened(lab, "openai-community/gpt2", NAMES, SWAPS, "read")
    explorer.locator(".mc-branch", has_text="Tom/Ann").click()
    explorer.locator(".mc-flow").wait_for()
    explorer.get_by_role("button", name="Find the heads").click()
    explorer.locator(".mc-readers").wait_for()
    explorer.locator(".mc-flow .mc-action").first.click()
    explorer.locator(".mc-pattern").first.wait_for()
    lab.page.mouse.move(0, 0)
    explorer.get_by_role("textbox").first.scroll_into_view_if_needed()
    box, last = explorer.bounding_box(), explorer.locator("[data-panel=attention]").bounding_box()
    lab.page.screenshot(path=file, clip=box | {"height": last["y"] + last["height"] - box["y"]})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--screenshot", type=Path)
    screenshot = parser.parse_args().screenshot
    with TemporaryDirectory() as folder, chromium() as browser, jupyter_lab(browser, Path(folder)) as lab:
        if screenshot:
            photograph(lab, screenshot)
        else:
            time_sliders(lab)
