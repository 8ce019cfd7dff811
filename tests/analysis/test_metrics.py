import json
from dataclasses import replace

import numpy as np
import pytest
from rich.console import Console
from support.datasets import coco_data, write, write_coco, write_images

pytest.importorskip("faster_coco_eval")

from edgedet.analysis.metrics import coco_results, evaluate_detections, metrics_table
from edgedet.data.read import load_split
from edgedet.detections import Detections
from edgedet.errors import EdgedetError

KEYS = ["AP", "AP50", "AP75", "APs", "APm", "APl", "AR@1", "AR@10", "AR@100", "ARs", "ARm", "ARl"]


def found(split, boxes, scores, labels):
    boxes = np.array(boxes, np.float32).reshape(-1, 4)
    return Detections(boxes, np.float32(scores), np.int32(labels), split.classes)


def perfect(split):
    return [found(split, s.boxes, [0.9] * len(s.boxes), s.labels) for s in split]


def noisy(split, seed, copies=8):
    """Shaken copies of the true boxes, some of another class, with many equal scores."""
    rng, results = np.random.default_rng(seed), []
    for sample in split:
        boxes = np.tile(np.vstack([sample.boxes, [[1, 1, 30, 30]]]), (copies, 1))
        boxes += rng.normal(0, 0.08, boxes.shape) * np.tile(boxes[:, 2:] - boxes[:, :2], 2)
        labels = np.tile(np.append(sample.labels, 0), copies)
        wrong = rng.random(len(labels)) < 0.2
        labels[wrong] = rng.integers(len(split.classes), size=wrong.sum())
        order = rng.permutation(len(boxes))
        scores = -np.sort(-rng.random(len(boxes)).round(2))
        results.append(found(split, boxes[order], scores, labels[order]))
    return results


def reference(file, results, **params):
    coco = pytest.importorskip("pycocotools.coco")
    cocoeval = pytest.importorskip("pycocotools.cocoeval")
    truth = coco.COCO(file)
    truth.dataset.setdefault("info", {})
    evaluator = cocoeval.COCOeval(truth, truth.loadRes(results), "bbox")
    vars(evaluator.params).update(params)
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    return evaluator


def assert_equals_pycocotools(file, split, detections):
    metrics = evaluate_detections(split, detections)
    wanted = reference(file, coco_results(split, detections))
    assert 0.01 < metrics.summary["AP"] < 0.9
    assert [metrics.summary[key] for key in KEYS] == pytest.approx(wanted.stats, abs=1e-9)
    for name, row in metrics.per_class.items():
        at = wanted.params.catIds.index(split.category_ids[split.classes.index(name)])
        assert row["AP"] == pytest.approx(wanted.eval["precision"][:, :, at, 0, 2].mean(), abs=1e-9)


@pytest.fixture
def split(tmp_path):
    return load_split(write_coco(tmp_path / "val.json", tmp_path / "val", range(4)))


@pytest.fixture
def hard_file(tmp_path):
    """Crowds, areas that are not the box's, boxes over the edge and images out of id order."""
    rng, indices = np.random.default_rng(0), [9, 2, 14, 0, 7, 5, 1, 4, 8, 6]
    data = coco_data(indices)
    for entry in data["annotations"]:
        entry["bbox"] = (entry["bbox"] + rng.uniform(-9, 9, 4)).round(2).tolist()
        entry["id"] += 1
        entry["area"] = float(rng.choice([300, 2000, 12000]))
        entry["iscrowd"], entry["ignore"] = int(rng.random() < 0.2), int(rng.random() < 0.2)
    write_images(tmp_path / "val", indices)
    return write(tmp_path / "val.json", json.dumps(data))


@pytest.mark.parametrize(("seed", "copies"), [(0, 2), (1, 8), (2, 150)])
def test_equals_pycocotools(hard_file, seed, copies):
    split = load_split(hard_file, classes=["dog", "zebra", "traffic light", "cat"])
    assert_equals_pycocotools(hard_file, split, noisy(split, seed, copies))


def test_equals_pycocotools_on_real_coco(test_data):
    split = load_split(test_data / "data/coco")
    assert_equals_pycocotools(
        test_data / "data/coco/annotations/val.json", split, noisy(split, 0, 3)
    )


def test_proposal_recall_equals_pycocotools(hard_file):
    split = load_split(hard_file)
    detections = [replace(d, labels=d.labels * 0) for d in noisy(split, 3, 120)]
    wanted = reference(
        hard_file, coco_results(split, detections), useCats=0, maxDets=[100, 300, 1000]
    )
    unnamed = [replace(d, classes=("object",)) for d in detections]
    summary = evaluate_detections(split, unnamed, proposals=True).summary
    keys = ["AP", "AR@100", "AR@300", "AR@1000", "ARs", "ARm", "ARl"]
    assert [summary[key] for key in keys] == pytest.approx(wanted.stats[[0, *range(6, 12)]])
    assert summary["recall50@100"] == pytest.approx(wanted.eval["recall"][0, 0, 0, 0])


def test_perfect_boxes_score_one_with_an_annotation_id_of_zero(split, capfd):
    assert coco_data(range(4))["annotations"][0]["id"] == 0
    result = json.loads(json.dumps(evaluate_detections(split, perfect(split)).to_json()))
    assert (result["AP"], result["AP50"], result["best_f1"]["f1"]) == pytest.approx((1, 1, 1))
    assert result["APl"] == -1
    assert capfd.readouterr() == ("", "")


def test_results_carry_the_original_ids(split):
    assert coco_results(split, perfect(split))[1] == {
        "image_id": 100,
        "category_id": 7,
        "bbox": [60, 10, 30, 28],
        "score": pytest.approx(0.9),
    }


@pytest.mark.parametrize("proposals", [False, True])
def test_nothing_found_and_nothing_to_find(split, proposals):
    nothing = [found(split, [], [], [])] * 4
    metrics = evaluate_detections(split, nothing, proposals=proposals)
    assert (metrics.summary["AP"], metrics.best_f1) == (0, None)
    empty = evaluate_detections(split.subset([3]), perfect(split)[:1], proposals=proposals)
    assert (empty.summary["AP"], empty.per_class, empty.best_f1) == (-1, {}, None)


def test_best_f1_is_the_best_of_all_thresholds(hard_file):
    split = load_split(hard_file)
    detections = noisy(split, 4, 3)
    images = [e for e in reference(hard_file, coco_results(split, detections)).evalImgs if e]
    images = [image for image in images if image["aRng"] == [0, 1e10]]
    scores = np.concatenate([np.array(i["dtScores"])[~i["dtIgnore"][0]] for i in images])
    right = np.concatenate([i["dtMatches"][0][~i["dtIgnore"][0]] > 0 for i in images])
    total = sum((image["gtIgnore"] == 0).sum() for image in images)

    def f1(threshold):
        return 2 * right[scores >= threshold].sum() / ((scores >= threshold).sum() + total)

    best = evaluate_detections(split, detections).best_f1
    assert best.f1 == pytest.approx(max(map(f1, scores)))
    assert f1(round(best.threshold, 3)) == pytest.approx(best.f1)


def test_detections_that_do_not_fit_the_split_are_refused(split):
    good = perfect(split)
    with pytest.raises(EdgedetError, match="for 3 images"):
        evaluate_detections(split, good[:3])
    with pytest.raises(EdgedetError, match="classes"):
        evaluate_detections(split, [replace(d, classes=d.classes[::-1]) for d in good])
    with pytest.raises(EdgedetError, match=r"not finite for .*im0\.jpg"):
        evaluate_detections(split, [replace(d, boxes=d.boxes * np.nan) for d in good])


def test_class_names_stay_text_in_the_table_and_the_plot(split, tmp_path):
    from edgedet.analysis.scoring.pr_plot import plot_precision_recall

    split = replace(split, classes=("[/bold] :cat:", r"$\nope{$", "_猫"))
    metrics = evaluate_detections(split, noisy(split, 0))
    console = Console(record=True, width=80)
    console.print(metrics_table(metrics))
    text = console.export_text()
    assert all(part in text for part in (*split.classes, f"{metrics.summary['AP']:.3f}", "Best F1"))
    figure = plot_precision_recall(metrics, tmp_path / "pr.png")
    legend = [label.get_text() for label in figure.axes[0].get_legend().get_texts()]
    assert all(any(label.startswith(name) for label in legend) for name in split.classes)
    assert (tmp_path / "pr.png").read_bytes().startswith(b"\x89PNG")


def one_image(split, labels):
    """Return a split of one image, with a small box for each of the labels."""
    corners = np.stack(np.divmod(np.arange(len(labels)), 10), 1) * 4
    truth = np.hstack([corners, np.tile([3.0, 3, 9, 0], (len(labels), 1))])
    names = tuple(f"class{label}" for label in range(max(labels) + 1))
    return replace(
        split.subset(np.array([0])),
        classes=names,
        category_ids=tuple(range(len(names))),
        offsets=np.array([0, len(labels)]),
        boxes=np.float32(np.hstack([corners, corners + 3])),
        labels=np.int64(labels),
        ignore=np.zeros(len(labels), bool),
        truth=truth,
    )


def test_ap_counts_every_box_where_an_image_has_over_100_of_a_class(split):
    crowded = one_image(split, [0] * 180)
    summary = evaluate_detections(crowded, perfect(crowded)).summary
    assert (summary["AP"], summary["AR@100"]) == pytest.approx((1, 100 / 180))
    assert list(summary) == KEYS


@pytest.mark.parametrize(("count", "drawn"), [(12, 12), (30, 20)])
def test_the_plot_shows_the_worst_classes(split, tmp_path, count, drawn):
    from edgedet.analysis.scoring.pr_plot import plot_precision_recall

    split = one_image(split, [*range(count - 1), *range(count)])  # The last is also the rarest.
    all_but_last = found(split, split.boxes[:-1], [0.9] * (2 * count - 2), split.labels[:-1])
    figure = plot_precision_recall(evaluate_detections(split, [all_but_last]), tmp_path / "pr.png")
    lines = [line for line in figure.axes[0].lines if line.get_label().startswith("class")]
    assert lines[0].get_label() == f"class{count - 1} 0.000"
    assert len({(line.get_color(), line.get_linestyle()) for line in lines}) == drawn


@pytest.mark.parametrize(("sure", "kept"), [(95, 99), (80, 86)])
def test_the_best_threshold_gives_up_a_little_f1_for_a_true_count(split, sure, kept):
    split = one_image(split, [0] * 50 + [1] * 50)
    labels = np.append(split.labels[:sure], [0] * (100 - sure))  # The last have the wrong class.
    boxes = np.vstack([split.boxes, split.boxes + 0.1])
    unsure = found(split, boxes, np.linspace(0.9, 0.1, 200), np.append(labels, split.labels * 0))
    metrics = evaluate_detections(split, [unsure])
    assert len(unsure.above(metrics.best_f1.threshold)) == sure
    assert len(unsure.above(metrics.best_threshold)) == kept
