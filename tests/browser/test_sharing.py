import numpy as np
import pytest
from playwright.sync_api import expect
from safetensors.numpy import save_file

from tests.support.app import app, drag, go_to, main_of, settle, visit

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with app(env={"TENSORLOUPE_SHARED_UPLOADS": str(tmp_path_factory.mktemp("shared"))}) as server:
        yield server.url


@pytest.fixture
def dropped(page, url, tmp_path):
    """Two models, with a NaN in the second and dead channels in both."""
    for name, value in ("base", 1), ("tuned", np.nan):
        weight = np.random.default_rng(0).normal(size=(32, 16)).astype("f4")
        weight[3] = 0
        (tmp_path / name).mkdir()
        save_file({"fc.weight": weight, "fc.bias": np.full(32, value, "f4")}, tmp_path / name / "model.safetensors")
    drag(visit(page, url), tmp_path)
    expect(main_of(page)).to_contain_text("NaN appears")
    return settle(page)


def test_a_shared_folder_shows_others_the_same_view(dropped, stranger):
    before = main_of(dropped).inner_text()
    dropped.get_by_role("button", name="Copy link").click()
    dropped.get_by_role("button", name="Save these files").click()
    other = visit(stranger, dropped.get_by_test_id("stPopoverBody").locator("code").inner_text())
    assert main_of(other).inner_text() == before


def test_an_upload_s_findings_stay_in_their_tab_and_hand_out_no_link(dropped):
    main_of(dropped).get_by_test_id("stPopoverButton").filter(has_text="link").first.click()
    expect(dropped.get_by_test_id("stPopoverBody")).to_contain_text("private to you")
    dropped.keyboard.press("Escape")
    folded = main_of(dropped).get_by_test_id("stExpander").filter(has_text="1 note")
    folded.locator("summary").click()
    folded.get_by_role("link", name="Show").first.click()
    expect(main_of(settle(dropped))).to_contain_text("dead")
    assert len(dropped.context.pages) == 1


def test_a_link_is_copied_where_there_is_no_clipboard_api(fresh_page, url):
    fresh_page.add_init_script("delete Navigator.prototype.clipboard")  # As on plain HTTP.
    visit(fresh_page, f"{url}/histograms?tensor=activations/block1.relu").get_by_role(
        "button", name="Copy link"
    ).click()
    link = fresh_page.get_by_test_id("stPopoverBody").get_by_test_id("stCode")
    assert link.locator("pre").evaluate("box => box.scrollWidth <= box.clientWidth")
    assert link.get_by_role("button").evaluate("button => button.checkVisibility({opacityProperty: true})")
    link.get_by_role("button").click()
    address = link.inner_text().strip()
    fresh_page.get_by_placeholder("Open a path or URL").click()
    fresh_page.keyboard.press("Control+V")
    expect(fresh_page.get_by_placeholder("Open a path or URL")).to_have_value(address)


def test_the_app_and_its_report_request_nothing_outside(fresh_page, url, tmp_path):
    requested = []
    fresh_page.context.on("request", lambda request: requested.append(request.url))
    fresh_page.context.route(lambda address: not address.startswith((url, "file:")), lambda route: route.abort())
    with fresh_page.expect_download() as download:
        visit(fresh_page, f"{url}/?match=block1").get_by_role("button", name="Report").click()
    download.value.save_as(report := tmp_path / "report.html")
    for title in "Histograms", "Activations", "Weight health", "Predictions", "Embeddings", "Compare", "Runs":
        go_to(fresh_page, title)
    requested += fresh_page.locator("link[href]").evaluate_all("links => links.map(link => link.href)")  # The icon too.

    fresh_page.goto(report.as_uri())
    expect(fresh_page.locator("article").first).to_contain_text("NaN first appears at step 1,290")
    expect(fresh_page.locator("body")).to_contain_text("only tensors that match block1")
    assert fresh_page.evaluate("document.images.length > 5 && [...document.images].every(image => image.naturalWidth)")
    checked = fresh_page.locator("details", has_text="What was checked")
    assert "odd-run" not in checked.locator("p").text_content() and "odd-run" in checked.locator("ul").text_content()
    assert len(requested) > 20
    assert [address for address in requested if not address.startswith((url, "data:", "blob:", "file:"))] == []
