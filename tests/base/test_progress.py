import threading

from huggingface_hub import utils
from transformers.utils import logging

from mindcraft_tl.base.progress import Bar, announce, passing_bars, progress_bar, reporting


def test_a_listener_hears_the_outermost_bar_of_its_own_thread(capsys):
    heard = []
    with reporting(lambda *step: heard.append(step)), progress_bar("Pairs", 4, "pair") as bar:
        with progress_bar("Patches", 9, "patch") as inner:
            inner.refresh()
        bar.update(3)
        bar.refresh()
        (other := threading.Thread(target=announce, args=["elsewhere"])).start()
        other.join()
    assert set(heard) == {("Pairs", 0), ("Pairs", 0.75)} and capsys.readouterr().err == "elsewhere\n"


def test_slow_nested_bars_leave_nothing_in_a_log(capsys):
    with Bar(desc="Outer", total=2, disable=False) as outer, Bar(desc="Inner", total=2, disable=False) as inner:
        for bar in (outer, inner):
            bar.start_t -= 10
            bar.last_print_t -= 10
            bar.update()
    written, line = capsys.readouterr().err, ""
    for piece in written.split("\r"):
        line = piece + line[len(piece) :]
    assert "Outer" in written and "Inner" in written and "\n" not in written and not line.strip()


def test_the_libraries_bars_become_ours_and_are_given_back():
    before = utils.are_progress_bars_disabled()
    with passing_bars():
        assert isinstance(logging.tqdm([], leave=True), Bar) and utils.are_progress_bars_disabled()
    assert not isinstance(logging.tqdm([], disable=True), Bar) and utils.are_progress_bars_disabled() == before
