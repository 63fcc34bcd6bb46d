"""What one more save of a live run costs the app, with a visitor on the overview."""

import os
import statistics
import time
from pathlib import Path

import numpy as np

from tensorlib.core.roles_and_axes import Role
from tensorlib.recording.items import Item
from tensorlib.recording.writer import Writer
from tests.support.app import app, chromium, main_of, new_page, settle, visit

KINDS = {"{}.weight": Role.WEIGHT, "gradients/{}.weight": Role.GRADIENT, "activations/{}": Role.ACTIVATION}


def save(writer, step):
    """Three hundred tensors, and a loss at each of the ten steps since the last save."""
    rng = np.random.default_rng(step)
    names = [f"layers.{at // 5}.part{'abcde'[at % 5]}" for at in range(100)]
    values = {name: np.random.default_rng(at).standard_normal((32, 32), np.float32) for at, name in enumerate(names)}
    items = [
        Item(
            pattern.format(name), writer.spool().add_array(value + rng.normal(0, 0.01, value.shape).astype("f4")), role
        )
        for pattern, role in KINDS.items()
        for name, value in values.items()
    ]
    for earlier in range(max(step - 9, 0), step + 1):
        writer.log(earlier, "train", {"loss": 0.1 + 2 / (1 + earlier / 20)})
    writer.save(step, "train", items)
    writer.wait()


def cpu_seconds(process):
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def one_more(browser, folder, saves):
    """The median of five, each with the five seconds of polling around it."""
    writer = Writer(folder)
    writer.begin()
    for at in range(saves):
        save(writer, 10 * at)
    with app(folder) as server:
        page = new_page(browser)
        page.set_default_timeout(600_000)
        visit(page, server.url)
        time.sleep(15)  # The kernels are compiled aside.
        costs = []
        for at in range(saves, saves + 5):
            before, started = cpu_seconds(server), time.monotonic()
            save(writer, 10 * at)
            main_of(page).get_by_text(f"Tensors at step {10 * at:,}").wait_for()
            settle(page)
            time.sleep(max(started + 5 - time.monotonic(), 0))
            costs.append(cpu_seconds(server) - before)
        page.context.close()
    writer.close()
    return statistics.median(costs)


def measure(folder):
    with chromium() as browser:
        few, many = (one_more(browser, folder / str(saves), saves) for saves in (10, 500))
    yield (
        "one more save",
        f"{many / few:.1f} times as much at 500 saves as at 10 ({many:.2f} and {few:.2f} CPU seconds)",
    )
