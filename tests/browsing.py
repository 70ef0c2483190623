"""Chromium through Playwright, and a real JupyterLab to point it at."""

import json
import os
import secrets
import shutil
import sys
from contextlib import contextmanager
from urllib.parse import urlsplit

from servers import PATIENCE, free_port, serving

CHROMIUM = os.environ.get("MINDCRAFT_CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")


@contextmanager
def chromium():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=PATIENCE * 1000 / 5)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])


class Tab:
    """A page that records its requests and its script errors, and reaches nothing beyond this machine."""

    def __init__(self, browser, **options):
        self.page = browser.new_page(**{"viewport": {"width": 1400, "height": 1100}} | options)
        self.page.set_default_timeout(PATIENCE * 1000)
        self.requests, self.errors = [], []
        self.page.on("request", lambda request: self.requests.append(request.url))
        self.page.on("pageerror", lambda error: self.errors.append(str(error)))
        self.page.route(self._is_outside, lambda route: route.abort())

    @staticmethod
    def _is_outside(url):
        return urlsplit(url).scheme.startswith(("http", "ws")) and urlsplit(url).hostname != "127.0.0.1"

    @property
    def outside_requests(self):
        return list(filter(self._is_outside, self.requests))


class Lab(Tab):
    def command(self, name, **arguments):
        self.page.evaluate(
            "async ([name, args]) => { await jupyterapp.commands.execute(name, args) }", [name, arguments]
        )

    def python(self, expression):
        """The value of `expression` in the notebook's kernel, once all that was sent before it has been handled."""
        result = self.page.evaluate(
            """async expression => {
                const kernel = jupyterapp.shell.currentWidget.sessionContext.session.kernel;
                const request = kernel.requestExecute({code: "", silent: true, user_expressions: {expression}});
                return (await request.done).content.user_expressions.expression;
            }""",
            f"__import__('IPython').display.JSON([{expression}])",
        )
        assert result["status"] == "ok", result
        return result["data"]["application/json"][0]

    def explorer(self, index):
        return self.page.locator(".mc-explorer").nth(index)

    def drag(self, explorer, name, fraction):
        """Drag the slider called `name` to `fraction` of its length."""
        slider = explorer.locator(".widget-slider").filter(has=self.page.get_by_text(name, exact=True))
        slider.locator(".noUi-handle").hover()
        track = slider.locator(".noUi-base").bounding_box()
        self.page.mouse.down()
        self.page.mouse.move(track["x"] + fraction * track["width"], track["y"] + track["height"] / 2, steps=5)
        self.page.mouse.up()
        return slider


@contextmanager
def jupyter_lab(browser, folder, cells, **options):
    """A `Lab` in which a notebook of `cells` has been run."""
    import nbformat

    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, folder / "explore.ipynb")
    home = folder / ".jupyter"
    for name, values in {
        "notebook-extension/tracker": {"windowingMode": "none"},
        "apputils-extension/notification": {"fetchNews": "false"},
        "docmanager-extension/plugin": {"autosave": False},
    }.items():
        file = home / "settings/@jupyterlab" / f"{name}.jupyterlab-settings"
        file.parent.mkdir(parents=True)
        file.write_text(json.dumps(values))
    places = "JUPYTER_CONFIG_DIR JUPYTER_DATA_DIR JUPYTER_RUNTIME_DIR JUPYTERLAB_WORKSPACES_DIR IPYTHONDIR".split()  # noqa: SIM905
    port, token = free_port(), secrets.token_hex()
    environment = os.environ | {name: str(home / name) for name in places}
    environment |= {"JUPYTERLAB_SETTINGS_DIR": str(home / "settings"), "JUPYTER_TOKEN": token}
    command = [
        *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}"),
        "--ServerApp.port_retries=0",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.news_url=None",
        "--LabApp.extension_manager=readonly",
        "--LabApp.expose_app_in_browser=True",
    ]
    with serving(command, f"http://127.0.0.1:{port}/api", home / "log", cwd=folder, env=environment):
        lab = Lab(browser, **options)
        try:
            lab.page.goto(f"http://127.0.0.1:{port}/lab/tree/explore.ipynb?token={token}")
            lab.page.wait_for_function(
                "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
            )
            lab.command("application:toggle-left-area")
            lab.command("notebook:run-all-cells")
            errors = lab.page.locator("[data-mime-type='application/vnd.jupyter.stderr']", has_text="Traceback")
            assert not errors.all_inner_texts()
            yield lab
        finally:
            lab.page.close()
