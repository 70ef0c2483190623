"""How soon the explorer's tree follows a slider, in JupyterLab and Chromium, for ten pairs.

Timed in the page: from a key press on the slider to the frame after the whole explorer has changed.
`--screenshot FILE` also saves a picture of the explorer.
"""

import argparse
import statistics
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from timing import print_table

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from browsing import chromium, jupyter_lab

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
TEXT = "The nurse gave the child a small dose of aspirin on Monday, and by evening the high fever was"
PAIRS = (
    "nurse/doctor gave/sold child/horse small/huge dose/bottle aspirin/poison Monday/Friday evening/noon high/low "
    "fever/noise"
)
CELLS = [f"import mindcraft_tl as mc\nmc.explore(mc.load({MODEL!r}, device='cpu'), {TEXT!r}, {PAIRS!r})"]

# The code is the last panel to be sent, and names k and τ, so it changes with every step.
STEP = """async (handle, key) => {
    const explorer = handle.closest('.mc-explorer'), code = () => explorer.querySelector('.mc-code').textContent;
    const before = code(), start = performance.now();
    handle.dispatchEvent(new KeyboardEvent('keydown', {key, bubbles: true}));
    do await new Promise(requestAnimationFrame); while (code() === before);
    await new Promise(requestAnimationFrame);
    return performance.now() - start;
}"""

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--screenshot", type=Path)
    screenshot, rows = parser.parse_args().screenshot, []
    with TemporaryDirectory() as folder, chromium() as browser, jupyter_lab(browser, Path(folder), CELLS) as lab:
        explorer = lab.explorer(0)
        for index, name in enumerate(("k", "τ")):
            handle = explorer.locator(".noUi-handle").nth(index)
            times = [handle.evaluate(STEP, key) for key in ["ArrowRight"] * 15 + ["ArrowLeft"] * 15]
            rows.append(
                {"slider": name, "median": f"{statistics.median(times):.0f} ms", "slowest": f"{max(times):.0f} ms"}
            )
        if screenshot:
            lab.page.set_viewport_size({"width": 1300, "height": 2400})
            explorer.get_by_role("button", name="Select aspirin/poison").click()
            explorer.frame_locator("iframe").last.locator("canvas").last.wait_for()
            lab.page.wait_for_timeout(3000)
            box, panels = explorer.bounding_box(), explorer.locator(".mc-panels").first.bounding_box()
            clip = {"x": box["x"] - 8, "y": box["y"] - 4, "width": box["width"] + 16}
            lab.page.screenshot(
                path=screenshot, clip=clip | {"height": panels["y"] + panels["height"] - box["y"] + 370}
            )
    print_table(rows)
