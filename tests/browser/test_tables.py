"""What a table's cells show, against the values."""

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support.app import main_of, parameters, settle, visit

# Gives each cell's text if all of it can be seen, and otherwise null.
VISIBLE = """table => [...table.rows].map(row => [...row.cells].map(cell => {
    const range = new Range();
    range.selectNodeContents(cell);
    const text = range.getBoundingClientRect();
    const fits = box => text.left >= box.left && text.right <= box.right;
    const is_whole = fits(cell.getBoundingClientRect()) && fits(table.parentElement.getBoundingClientRect());
    return is_whole || !cell.textContent ? cell.textContent : null;
}))"""
TENSORS = {
    "base_model.model.layers.10.self_attn.q_proj.lora_A.default.weight": np.array([-0.005453, -5.414e-29, -1.234e-5]),
    "input_ids": np.array([50256, 3, 1234567]),
    "tiny": np.array([5.414e-29, 6e-29, -7.777e-29]),
    "broken": np.array([np.nan, 9, 10]),
}


def rows_of(table):
    header, *rows = table.evaluate(VISIBLE)
    assert all(None not in row for row in rows), rows
    return [dict(zip(header, row, strict=True)) for row in rows]


def test_every_cell_is_whole_and_true_at_1280_pixels(page, url, tmp_path):
    np.savez(tmp_path / "run.npz", **TENSORS)
    visit(page, f"{url}/?run={tmp_path}/run.npz")
    rows = {row["name"]: row for row in rows_of(main_of(page).get_by_role("table"))}
    for name, values in TENSORS.items():
        shown = [float(rows[name][key].replace(",", "")) for key in ("min", "max", "mean", "std")]
        expected = [reduce(values) for reduce in (np.nanmin, np.nanmax, np.nanmean, np.nanstd)]
        assert shown == pytest.approx(expected, rel=1e-3, abs=0)
    assert rows["input_ids"]["max"] == "1,234,567"


def test_a_column_with_a_nan_is_sorted_by_value_and_a_link_keeps_the_order(page, url, tmp_path):
    for name, last in {"a": 10, "b": np.nan, "c": 9, "d": 1e-5}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "log.csv").write_text(f"step,loss\n0,20\n1,15\n2,{last}\n")
    table = main_of(visit(page, f"{url}/runs?runs={tmp_path}")).get_by_role("table")
    table.get_by_role("button", name="last loss").click()
    visit(page, settle(page).url)
    assert [row["last loss"] for row in rows_of(table)] == ["1e-05", "9", "10", "NaN"]


def test_a_click_on_a_row_moves_nothing(page, url, tmp_path):
    np.savez(tmp_path / "run.npz", **{f"w{at}": np.ones((2, 2)) for at in range(70)})
    row = main_of(visit(page, f"{url}/?run={tmp_path}/run.npz")).get_by_role("row", name="w60 ")
    row.scroll_into_view_if_needed()
    place = row.bounding_box()
    row.click()
    assert parameters(settle(page))["tensor"] == "w60"
    expect(row).to_have_attribute("aria-selected", "true")
    assert row.bounding_box() == place
