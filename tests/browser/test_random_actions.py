"""Random actions across the pages: each changes only what it should, and leaves a URL that opens the same view."""

import os
import random
import re
import shutil
from functools import cache

import pytest
from playwright.sync_api import expect

from tests.support.app import ROOT, app, go_to, main_of, parameters, settle, visit
from tests.support.controls import all_controls, back, enter, popover, unfold

expect.set_options(timeout=30_000)
SEEDS = os.environ.get("RANDOM_ACTION_SEEDS", "1 2").split()
ACTIONS = 24
DEMOS = "healthy", "faulty"
PAGES = [
    "Overview",
    "Data",
    "Histograms",
    "Activations",
    "Weight health",
    "Predictions",
    "Embeddings",
    "Compare",
    "Runs",
]
TEXTS = {
    "match": ["", "conv", "block1", "weight|samples"],
    "search": ["", "red"],
    "atol": ["", "0.5"],
    "rtol": ["", "0.1"],
}
TEXTS["thresholds"] = ["", "dead_weight_ratio=0.5"]
MEANING = "meaning_role meaning_axis_0 meaning_axis_1 meaning_axis_2 meaning_axis_3"
OF_THE_TENSOR = f"range channel axis channels_page input_channel as_colour row vocabulary with {MEANING}"
OF_THE_PREDICTION = "task target input cell follow samples_page mask"
# What each control may change besides itself: what it clears, and the defaults that follow from it.
FOLLOWS = {
    "tensor": OF_THE_TENSOR,
    # The tensor or prediction on show may stop matching.
    "match": f"tensor {OF_THE_TENSOR} sample prediction {OF_THE_PREDICTION} pair part at gallery_page map_role trend",
    "view": f"range channels_page tensor {OF_THE_TENSOR} sample",
    "step": "step_a step_b at part pair",
    "prediction": OF_THE_PREDICTION,
    "task": "cell samples_page",
    "target": "cell samples_page task",
    "order": "channels_page",
    "axis": "channel channels_page range",
    "channels_as": "channels_page",
    "b": "step_a step_b at part pair",
    **dict.fromkeys(["step_a", "step_b", "atol", "rtol", "by_order", "ignore_layout"], "at part pair"),
    "at": "part pair",
    "part": "pair",
    "search": "row",
    **dict.fromkeys(MEANING.split(), f"roles kinds {OF_THE_TENSOR} tensor sample"),
}
# Another run or mode has other tensors, and so changes nearly everything.
LEFT_ALONE = {"run", "path", "mode", "mute", "with", "map"}


def view_of(page):
    figures = page.locator(".figure canvas[aria-label]").evaluate_all("all => all.map(one => one.ariaLabel)")
    texts = main_of(page).locator("[data-testid=stCaptionContainer], [data-testid=stMetricValue], .card .title")
    return figures, texts.all_text_contents()


def values(controls):
    return {key: control["value"] for key, control in controls.items()}


def work(page, key, control, rng):
    with popover(page, control["popover"]):
        box = page.locator(control["selector"])
        match control["kind"]:
            case "stSelectbox":
                unfold(page, box.get_by_role("combobox"))
                rng.choice(page.get_by_role("option").all()[:7]).click()
            case "stSlider":
                box.get_by_role("slider").press(rng.choice(["ArrowLeft", "ArrowRight"]))
            case "stButtonGroup":
                rng.choice(box.get_by_role("radio").all()).click()
            case "stCheckbox":
                box.locator("label").first.click()
            case _:
                enter(page, box.locator("input"), rng.choice(TEXTS[key]))
        settle(page)


def save(page, other_tab, rng):
    """Each script that ends, in any tab, is an occasion for Streamlit to free downloads."""
    menus = page.locator("[class*=st-key-figure_]").get_by_test_id("stPopoverButton").filter(has_text="Save")
    for menu in menus.filter(visible=True).all()[:1]:
        menu.click()
        label, start = rng.choice([("Picture (PNG)", rb"\x89PNG"), ("Rows (CSV)", rb"\w.*\r\n")])
        with page.expect_download() as download:
            page.get_by_role("button", name=label).click()
            other_tab.keyboard.press("r")
            other_tab.keyboard.press("r")
        assert re.match(start, download.value.path().read_bytes())
        page.keyboard.press("Escape")
        settle(page)


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """An address in an app on runs that could grow."""
    runs = [shutil.copytree(ROOT / "tensorlib/demo" / name, tmp_path_factory.getbasetemp() / name) for name in DEMOS]
    with app(*runs) as server:
        yield f"{server.url}/histograms?run={runs[0]}"


@pytest.mark.parametrize("seed", SEEDS)
def test_random_actions(seed, slow_page, stranger, start):
    act_at_random(visit(slow_page, start), stranger, random.Random(seed))


def act_at_random(page, stranger, rng):
    controls = all_controls(page)
    earlier, done = [], []

    # A cold load costs more than the action does, and one URL needs only one.
    @cache
    def cold_load(address):
        return values(all_controls(visit(stranger, address))), view_of(stranger)

    for _ in range(ACTIONS):
        address, query, before, luck = page.url, parameters(page), values(controls), rng.random()
        if luck < 0.1 and earlier:
            done.append("Back")
            controls = all_controls(back(page))
            assert (page.url, values(controls)) == earlier.pop(), done
        elif luck > 0.85:
            done.append("Save")
            save(page, stranger, rng)
            assert (page.url, values(all_controls(page))) == (address, before), done
        elif luck < 0.35:
            done.append(rng.choice(PAGES))
            controls = all_controls(go_to(page, done[-1]))
            kept = ("run", "tensor", "step", "match", "roles", "kinds", "thresholds")
            assert [parameters(page).get(key) for key in kept] == [query.get(key) for key in kept], done
        else:
            workable = [k for k, control in controls.items() if k in TEXTS or not control["kind"].endswith("Input")]
            done.append(key := rng.choice([k for k in workable if k not in LEFT_ALONE]))
            work(page, key, controls[key], rng)
            controls, allowed = all_controls(page), {key, *FOLLOWS.get(key, "").split()}
            after = values(controls)
            assert {k for k in before.keys() & after.keys() if before[k] != after[k]} <= allowed, done
            # A default may be written out, as long as its control shows what it did before.
            written = {k for k, _ in query.items() ^ parameters(page).items() if k in query or k not in before}
            assert written - ({"runs"} - query.keys()) <= allowed, done
        if done[-1] != "Back" and page.url != address:
            earlier.append((address, before))

        assert cold_load(page.url) == (values(controls), view_of(page)), done
