"""Attention in a browser: the still view, and circuitsvis's."""

import io

import numpy as np
import pytest
import torch
from browsing import Tab
from matplotlib.image import imread
from pictures import assert_legible

from mindcraft_tl.show.attention import attention_view

TOKENS = ["</script>", "<s>", "$x$", "<!--", *(f"word{index}" for index in range(24))]
VIEW = attention_view(TOKENS, torch.stack([torch.eye(28), torch.eye(28)[[0, *range(27)]]]), ["<s>a", "b"])


def test_the_still_view_needs_no_script_and_labels_each_row_on_any_theme(browser):
    tab = Tab(browser, java_script_enabled=False)
    tab.page.set_content(f'<body style="background: #222; color: white">{VIEW._repr_html_()}')
    for name, looked_at in (("b", "word15"), ("<s>a", "word16")):
        tab.page.locator("label").filter(has=tab.page.get_by_role("radio", name=name)).click()
        shown = tab.page.locator(".mc-pattern:visible")
        assert shown.locator(".mc-queries span").all_inner_texts() == TOKENS
        cell = shown.locator("rect", has_text=f"word16 → {looked_at}: 1.000").bounding_box()
        row = shown.locator(".mc-queries span", has_text="word16").bounding_box()
        column = shown.locator(".mc-keys span", has_text=looked_at).bounding_box()
        assert (cell["x"], cell["y"]) == pytest.approx((column["x"], row["y"]), abs=1)
    labels = imread(io.BytesIO(shown.locator(".mc-queries").screenshot()))[..., :3]
    assert np.median(labels) < 0.2 and labels.max() > 0.8
    assert all(url.startswith("data:") for url in tab.requests) and not tab.page.locator(".mc-bare:visible").count()
    tab.page.close()


def test_circuitsvis_draws_any_tokens_with_no_network(browser, monkeypatch):
    monkeypatch.setattr("circuitsvis.utils.render.internet_on", lambda: pytest.fail("It probed an outside host."))
    tab = Tab(browser)
    tab.page.add_init_script("window.drawn = []; CanvasRenderingContext2D.prototype.fillText = t => drawn.push(t)")
    view = attention_view(TOKENS[:4], VIEW.patterns[:, :4, :4], VIEW.names)
    tab.page.set_content(view.interactive()._repr_html_())
    frame = tab.page.frame_locator("iframe")
    frame.locator("canvas").last.wait_for()
    assert frame.locator("h4").all_inner_texts() == VIEW.names
    frame.locator("h4").last.click()
    frame.locator("h3", has_text="b Zoomed").wait_for()
    assert {f"{token} ({at})" for at, token in enumerate(view.tokens)} <= set(frame.locator("body").evaluate("drawn"))
    assert not tab.errors and not tab.outside_requests
    tab.page.close()


def test_the_figure_labels_every_token():
    figure = VIEW.plot()
    assert set(TOKENS) <= set(assert_legible(figure))
    np.testing.assert_allclose(figure.axes[1].images[0].get_array() ** 2, VIEW.patterns[1])
