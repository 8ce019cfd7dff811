import csv
import json
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from support.datasets import write
from support.labelled import SIDE, make_detections, make_split, simulated
from support.toy import GREEN, RED, toy_model, toy_scene

pytest.importorskip("faster_coco_eval")

import edgedet
from edgedet.analysis.metrics import evaluate_detections
from edgedet.analysis.report import errors
from edgedet.analysis.report.folder import write_report
from edgedet.analysis.report.suspects import BAD_BOX, MISSING_LABEL, WRONG_CLASS, rank_suspects
from edgedet.analysis.scoring.matching import Outcome, match_split
from edgedet.errors import EdgedetError
from edgedet.media.images import read_image, write_image
from edgedet.output_kinds import SUSPECTS_CSV, SUSPECTS_JSON

AB, FIVE = ("a", "b"), tuple("abcde")
STORED = Path(__file__).parents[1] / "stored"
# Four objects, and a crowd of class 0.
LABELS = [[x, 0, x + 20, 20, 0, 0] for x in (0, 40, 80, 120)] + [[0, 100, 200, 200, 0, 1]]
FOUND = [
    ([0, 0, 20, 20, 0, 0.6], Outcome.RIGHT),
    ([1, 0, 21, 20, 0, 0.55], Outcome.DUPLICATE),
    ([40, 0, 60, 20, 1, 0.9], Outcome.WRONG_CLASS),
    ([80, 0, 100, 6, 0, 0.8], Outcome.BADLY_PLACED),
    ([0, 50, 20, 70, 0, 0.7], Outcome.FALSE),
    ([10, 110, 30, 130, 0, 0.99], Outcome.IGNORED),
    ([50, 110, 70, 130, 1, 0.95], Outcome.FALSE),  # The crowd is of another class.
]


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.links = [], [], set()
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.links |= {value for key, value in attrs if key in ("href", "src")}

    def handle_data(self, data):
        self.text.append(data)


def one_of_each(classes=AB, path="none.png"):
    found = make_detections([row for row, _ in FOUND], classes)
    return evaluate_detections(make_split([LABELS], classes, path), [found])


def picture(name="a.png"):
    write_image(name, toy_scene(SIDE, SIDE))
    return name


def report(metrics):
    write_report(metrics, "r", model="m", data="d")
    return Page("r/index.html"), json.loads(Path("r/suspects.json").read_text())["suspects"]


def test_each_kind_of_error_and_its_cost():
    matches = one_of_each().matches
    assert matches.outcomes.tolist() == [kind for _, kind in sorted(FOUND, key=lambda f: -f[0][5])]
    costs = {cost.kind: cost for cost in errors.error_costs(matches, 0.5)}
    assert [cost.count for cost in costs.values()] == [1, 2, 1, 1, 1]
    # 1 of 6 boxes is right, and there are 4 labels: F1 is 2 / 10.
    mended = [2 / 9, 2 / 8, 4 / 10, 4 / 10, 2 / 9]
    assert [cost.f1 + 0.2 for cost in costs.values()] == pytest.approx(mended)
    # The right box is its class's third, and reaches 26 of the 101 recalls.
    assert costs[Outcome.FALSE].ap50 == pytest.approx(26 / 101 * (1 / 2 - 1 / 3))
    assert costs[Outcome.MISSED].ap50 == pytest.approx((34 - 26) / 101 / 3)
    assert costs[Outcome.DUPLICATE].ap50 == 0
    cells = errors.confusion(matches, 0.5).tolist()
    assert cells == [[-1, 0, 3], [-1, 1, 1], [0, -1, 2], [0, 0, 1], [0, 1, 1]]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("proposals", [False, True])
def test_the_counts_agree_with_the_metrics(seed, proposals):
    images, found = simulated(seed, 20, FIVE, skill=0.6)
    for rows in images[::3]:
        rows[0] = [0, 0, SIDE, SIDE / 2, rows[0, 4], 1]
    metrics = evaluate_detections(make_split(images, FIVE), found, proposals=proposals)
    matches, best = metrics.matches, metrics.best_f1
    assert errors.mended_ap50(matches, None) == pytest.approx(metrics.summary["AP50"])
    assert errors.mended_f1(matches, None, best.threshold) == pytest.approx(best.f1)
    labelled, seen, counts = errors.confusion(matches, best.threshold).T
    right = counts[labelled == seen].sum()
    assert right / counts[labelled >= 0].sum() == pytest.approx(best.recall)
    assert right / counts[seen >= 0].sum() == pytest.approx(best.precision)
    assert all(min(cost.f1, cost.ap50) >= 0 for cost in errors.error_costs(matches, 0.3))


@pytest.mark.parametrize("seed", range(3))
def test_planted_mistakes_of_each_kind_lead_the_ranking(seed):
    images, found = simulated(seed, 90, FIVE, skill=0.97)
    for rows in images[:6]:
        rows[0, 4] = (rows[0, 4] + 1) % 5
    images[6:12] = [rows[1:] for rows in images[6:12]]
    for rows in images[12:18]:
        rows[0, 2:4] += 30
    ranked = rank_suspects(match_split(make_split(images, FIVE), found, any_class=False))
    top = set(zip(ranked.images[:24].tolist(), ranked.kinds[:24].tolist(), strict=True))
    for first, kind in ((0, WRONG_CLASS), (6, MISSING_LABEL), (12, BAD_BOX)):
        assert sum((image, kind) in top for image in range(first, first + 6)) >= 5


def test_crowds_and_what_lies_in_them_are_never_suspects():
    images, found = simulated(0, 30, AB, skill=1)
    images[0] = [[0, 0, SIDE, SIDE, 0, 1]]
    ranked = rank_suspects(match_split(make_split(images, AB), found, any_class=False))
    assert 0 not in ranked.images
    images[0] = []
    assert rank_suspects(match_split(make_split(images, AB), found, any_class=False)).images[0] == 0


def test_a_class_that_the_data_does_not_label_is_no_error():
    metrics = one_of_each()
    split = replace(metrics.split, category_ids=(0, None))
    matches = match_split(split, metrics.detections, any_class=False)
    assert 1 not in errors.confusion(matches, 0)[:, 1]


def test_names_stay_text_and_nothing_is_fetched():
    classes = ('=1+1,"</style><script>', "<img src=x>魚")
    page, suspects = report(one_of_each(classes, picture("@<b>'\".png")))
    assert not {"script", "img"} & set(page.tags)
    assert {*classes, "@<b>'\".png"} <= set(page.text)
    outside = {link for link in page.links if not link.startswith(("data:", "#"))}
    assert outside == {"suspects.csv", "suspects.json"}
    with open("r/suspects.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == len(suspects) >= 4
    assert {row["class"] for row in rows} - {""} == {"'" + classes[0]}
    assert {row["image"] for row in rows} == {"'@<b>'\".png"}
    assert {row["class"] for row in suspects} - {None} == {classes[0]}


@pytest.mark.parametrize("labels", [[], LABELS[-1:], LABELS], ids=["none", "crowd", "some"])
@pytest.mark.parametrize("found", [[], [[0, 0, 20, 20, 0, 1], [-9, -9, -9, 300, 0, 1]]])
def test_one_class_with_little_to_show(labels, found):
    split = make_split([labels], ["a"], picture())
    page, suspects = report(evaluate_detections(split, [make_detections(found, ["a"])]))
    assert page.tags.count("section") == 5 and "nan" not in page.text
    assert sum(row["box"] is not None for row in suspects) == np.count_nonzero(~split.crowd)


def test_the_page_stays_small_with_many_classes_and_images():
    classes = [f"class {number}" for number in range(1000)]
    images, found = simulated(0, 60, classes, skill=0.5)
    page, suspects = report(evaluate_detections(make_split(images, classes, picture()), found))
    assert len(suspects) >= 240 and page.tags.count("figure") <= 96 + 24
    assert page.tags.count("td") < 22 * 23 + 240 * 7 + 60
    assert any(text.startswith("the other ") for text in page.text)


def test_evaluate_reports_a_wrong_class_and_keeps_a_users_page():
    write(Path("data/data.yaml"), "train: train/images\nval: val/images\nnames: [red, green]\n")
    for folder, number in [("train", 9), *(("val", number) for number in range(8))]:
        scene = toy_scene(96, 128, [(16, 24, 48, 48), (80, 24, 112, 48)], [RED, GREEN])
        scene[0, 0] = number  # Copies of a training image would be left out.
        write_image(f"data/{folder}/images/{number}.png", scene)
        text = f"{int(number == 3)} .25 .375 .25 .25\n1 .75 .375 .25 .25\n"
        write(Path(f"data/{folder}/labels/{number}.txt"), text)
    model = toy_model(Path("toy.onnx"), classes=("red", "green"))
    edgedet.evaluate(model, data="data", report="r")
    first = json.loads(Path("r/suspects.json").read_text())["suspects"][0]
    assert Path(first["image"]).name == "3.png" and first["box"] == [16, 24, 48, 48]
    assert (first["kind"], first["suggested_class"]) == ("wrong_class", "red")
    assert "3.png" in Page("r/index.html").text
    Path("r/index.html").write_text("mine")
    with pytest.raises(EdgedetError, match="not an evaluation report"):
        edgedet.evaluate(model, data="data", report="r")
    with pytest.raises(EdgedetError, match="A report is a folder"):
        edgedet.evaluate(model, data="data", report="page.html")


def test_the_stored_rankings_have_todays_fields():
    _, suspects = report(one_of_each(path=picture()))
    stored_json, stored_csv = STORED / "version1.suspects.json", STORED / "version1.suspects.csv"
    assert SUSPECTS_JSON.recognises(stored_json) and SUSPECTS_CSV.recognises(stored_csv)
    assert list(json.loads(stored_json.read_text())["suspects"][0]) == list(suspects[0])
    assert stored_csv.read_bytes().split()[0] == Path("r/suspects.csv").read_bytes().split()[0]


def test_the_training_sheet_writes_names_below_the_picture():
    pytest.importorskip("torch")
    from edgedet.train.pictures import draw_predictions

    sheets = []
    for classes, name in ((AB, "a.png"), (AB, "b.png"), (("c", "d"), "a.png")):
        draw_predictions(one_of_each(classes, picture(name)), "sheet.png")
        sheets.append(read_image("sheet.png"))
    for other in sheets[1:]:
        rows = np.flatnonzero((other != sheets[0]).any(axis=(1, 2)))
        assert rows.size and rows.min() > len(other) - 70
