"""Takes the manual's pictures, from the demo: python -m examples.screenshots"""

import io

from PIL import Image

from tests.support.app import ROOT, app, chromium, new_page, visit

VIEWS = {
    "overview": "/",
    "histograms": "/histograms?tensor=activations/block3.conv&view=Over+steps",
    "activations": "/activations?tensor=activations/block1.relu",
    "weight-health": "/weight-health?view=Low+precision",
    "predictions": "/predictions?prediction=samples/prediction/segmentation",
    "embeddings": "/embeddings?search=red",
    "compare": "/compare",
}
TALL = {"overview": 940, "predictions": 920, "compare": 1040, "embeddings": 800}

(folder := ROOT / "docs/pictures").mkdir(exist_ok=True)
with app() as server, chromium() as browser:
    for name, view in VIEWS.items():
        page = visit(new_page(browser, height=TALL.get(name, 680)), server.url + view)
        page.wait_for_timeout(1000)
        Image.open(io.BytesIO(page.screenshot())).save(folder / f"{name}.png", optimize=True)
