import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from swin_det.data import open_dataset
from swin_det.evaluation import GroundTruth, Predictions
from swin_det.evaluation.coco_metrics import evaluate
from swin_det.visualization.report import write_report
from tests.data.helpers import SPECIAL_NAMES, write_dataset

HISTORY = [
    *(dict(step=step, loss=9 / step, loss_cls=4 / step) for step in range(1, 1200)),
    *({"step": step, "coco/bbox_mAP": step / 2000} for step in (600, 1200)),
]
# Loads the report in an iframe, and prints its rendered content as JSON.
PROBE = """<body><pre></pre><iframe src="report.html" width="400" onload="
const page = this.contentDocument, all = (query) => [...page.querySelectorAll(query)];
document.querySelector('pre').textContent = JSON.stringify({
  title: page.querySelector('h1').innerText,
  metadata: all('dd').map(node => node.innerText),
  classes: all('#classes .name').map(node => node.innerText),
  legend: all('.charts figure:last-child bdi').map(node => node.innerText),
  counts: all('#worst h3 .note').map(node => node.innerText),
  best: all('#best h3 bdi').map(node => node.innerText),
  worst: all('#worst h3 bdi').map(node => node.innerText),
  images: all('img').map(node => node.naturalWidth > 0),
  curves: all('polyline').map(node => node.points.length),
  confusion: all('#confusion tr:first-child bdi').map(node => node.innerText),
  scripts: page.scripts.length,
  overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
})"></iframe>"""


def build_evaluation(root, get_missed_count):
    """Evaluate the ground truth without the first `get_missed_count(row)` instances per image."""
    dataset = open_dataset(write_dataset(root, classes=SPECIAL_NAMES))
    val = dataset.splits["val"]
    predictions = Predictions.from_instances(
        {row: val.get_instances(row, dataset.classes) for row in range(len(val))}
    )
    predictions = predictions[predictions.labels >= get_missed_count(predictions.images)]
    evaluation = evaluate(
        GroundTruth(val.annotations, dataset.classes, val.rows), predictions, ["bbox", "segm"]
    )
    return replace(evaluation, image_paths=dict(enumerate(val.paths)))


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    root = tmp_path_factory.mktemp("report")
    evaluation = build_evaluation(root, get_missed_count=lambda row: 2 * row)
    text = "</title><script>alert(1)</script>{{ 7 * 7 }}"
    path = root / "report.html"
    write_report(path, title=text, metadata={"data": text}, history=HISTORY, evaluation=evaluation)
    return path, text


def test_page_is_self_contained_and_escaped(report):
    page = report[0].read_text(encoding="utf-8")
    assert set(re.findall(r'(?:src|href)="(?!#)(.{11})', page)) == {"data:image/"}
    assert "<script" not in page
    assert all(name in html.unescape(page) for name in (*SPECIAL_NAMES, report[1]))


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
def test_page_renders_in_browser(report, tmp_path):
    path, text = report
    (probe := path.with_name("probe.html")).write_text(PROBE)
    flags = "--headless --disable-gpu --dump-dom --allow-file-access-from-files --no-first-run"
    flags += " --disable-background-networking --disable-component-update --disable-sync"
    flags += " --disable-quic --no-proxy-server"
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags += " --no-sandbox"  # It does not start as root otherwise.
    arguments = ["chromium", *flags.split(), "--host-resolver-rules=MAP * ~NOTFOUND"]
    arguments += [f"--user-data-dir={tmp_path}", probe.as_uri()]
    dom = subprocess.run(arguments, capture_output=True, check=True, encoding="utf-8").stdout
    assert json.loads(html.unescape(re.search("<pre>(.*?)</pre>", dom)[1])) == {
        "title": text,
        "metadata": [text],
        "classes": list(SPECIAL_NAMES),
        "legend": [*SPECIAL_NAMES, "all classes"],
        "counts": ["F1 0.00: 0 TP, 8 FN, 0 FP", "F1 0.40: 2 TP, 6 FN, 0 FP"],
        "best": ["val1.png", "val2.png", "val3.png"],
        "worst": ["val5.png", "val4.png"],
        "images": [True] * (7 + 2 * 5),
        "curves": [101] * (4 * len(SPECIAL_NAMES)),
        "confusion": list(SPECIAL_NAMES),
        "scripts": 0,
        "overflow": 0,
    }


def test_report_without_detections(tmp_path):
    evaluation = build_evaluation(tmp_path, get_missed_count=lambda row: 99)
    (tmp_path / "images/val1.png").unlink()
    history = [dict(step=1, loss=np.nan), dict(step=2, loss=1.0)]
    write_report(tmp_path / "report.html", title="run", history=history, evaluation=evaluation)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert page.count("F1 0.00") == 4 and "<td>0.000</td>" in page


def test_report_without_evaluation_has_loss_chart(tmp_path):
    write_report(tmp_path / "report.html", title="run", history=HISTORY[:5])
    assert re.findall('alt="(.*?)"', (tmp_path / "report.html").read_text()) == ["Training loss"]
