"""Teachers in the format of transformers, as tiny networks with seeded weights."""

import json
import string

import numpy as np
import pytest

from edgedet import EdgedetError

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
zero_shot = pytest.importorskip("edgedet.label.zero_shot")

PROMPTS = ["red car", "Bus"]
SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SMALL |= {"num_attention_heads": 2}


def owlv2():
    words = ["!", *string.ascii_lowercase, *(f"{c}</w>" for c in string.ascii_lowercase)]
    words += ["<|startoftext|>", "<|endoftext|>"]
    vocab = {word: index for index, word in enumerate(words)}
    tokenizer = transformers.CLIPTokenizer(
        vocab=vocab, merges=[], pad_token="!", model_max_length=16
    )
    config = transformers.Owlv2Config(
        text_config=SMALL | {"vocab_size": len(words), "max_position_embeddings": 16},
        vision_config=SMALL | {"image_size": 32, "patch_size": 8},
        projection_dim=16,
    )
    network = transformers.Owlv2ForObjectDetection(config)
    for weight in network.parameters():  # Its own start is so large that every score is 0 or 1.
        torch.nn.init.normal_(weight, std=0.3)
    images = transformers.Owlv2ImageProcessor(size={"height": 32, "width": 32})
    return network, transformers.Owlv2Processor(images, tokenizer)


def grounding_dino():
    # The network knows BERT's ids of the marks that part the prompts.
    words = {0: "[PAD]", 1: "red", 2: "car", 3: "bus", 100: "[UNK]", 101: "[CLS]", 102: "[SEP]"}
    words |= {103: "[MASK]", 1012: "."}
    vocab = {words.get(index, f"[unused{index}]"): index for index in range(1030)}
    config = transformers.GroundingDinoConfig(
        backbone_config=transformers.SwinConfig(
            embed_dim=8, depths=[1] * 3, num_heads=[1] * 3, window_size=2, out_indices=[2, 3]
        ),
        text_config=SMALL | {"model_type": "bert", "vocab_size": len(vocab)},
        d_model=32,
        encoder_layers=1,
        decoder_layers=2,
        encoder_ffn_dim=16,
        decoder_ffn_dim=16,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        num_feature_levels=2,
        num_queries=8,
        max_text_len=16,
        attn_implementation="eager",  # As the teacher runs. Random weights magnify rounding.
    )
    images = transformers.GroundingDinoImageProcessor(
        size={"shortest_edge": 48, "longest_edge": 64}
    )
    processor = transformers.GroundingDinoProcessor(images, transformers.BertTokenizer(vocab=vocab))
    return transformers.GroundingDinoForObjectDetection(config), processor


@pytest.fixture(scope="module", params=[owlv2, grounding_dino])
def saved(request, tmp_path_factory):
    torch.manual_seed(0)
    network, processor = request.param()
    folder = tmp_path_factory.mktemp(request.param.__name__)
    network.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder, network.eval(), processor


def test_the_boxes_are_those_of_transformers(saved):
    folder, network, processor = saved
    image = np.random.default_rng(0).integers(0, 256, (60, 100, 3), np.uint8)
    image[..., 0] //= 4  # So that the order of the colours counts.
    found = zero_shot.ZeroShot(folder, PROMPTS, shown="tiny", device="cpu").detect(image)

    inputs = processor(images=image[..., ::-1].copy(), text=[PROMPTS], return_tensors="pt")
    with torch.inference_mode():
        outputs = network(**inputs)
    (theirs,) = processor.post_process_grounded_object_detection(
        outputs, threshold=0, target_sizes=[(60, 100)]
    )
    if network.config.model_type == "grounding-dino":  # Its scores also count [CLS] and the stops.
        tokens = outputs.logits[0].sigmoid()  # Of "[CLS] red car . bus . [SEP]".
        scores, labels = torch.stack([tokens[:, 1:3].amax(1), tokens[:, 4]], 1).max(1)
    else:
        scores, labels = theirs["scores"], theirs["labels"]
    order = scores.argsort(descending=True, stable=True)
    np.testing.assert_allclose(found.boxes, theirs["boxes"][order], atol=1e-3)
    np.testing.assert_allclose(found.scores, scores[order], atol=1e-5)
    assert found.labels.tolist() == labels[order].tolist()


def test_the_classes_are_the_prompts(saved, label, tmp_path):
    summary = label(tmp_path, teacher=saved[0], classes="vehicle=red car+Bus", images=6)
    assert summary.per_class["vehicle"]
    info = json.loads((tmp_path / "annotations/val.json").read_text())["info"]
    assert info["teacher_classes"] == {"vehicle": PROMPTS}


def test_a_prompt_that_is_too_long(saved):
    with pytest.raises(EdgedetError, match="reads 16 tokens"):
        zero_shot.ZeroShot(saved[0], ["red car " * 9], shown="tiny", device="cpu")


@pytest.mark.exhaustive
def test_a_hub_detector_is_exported_first(label, tmp_path):
    from support.hub import save_tiny_detector

    teacher = save_tiny_detector("detr", tmp_path / "detr")
    options = {"classes": "thing=cat+dog+bird", "score_thr": 0.1, "images": 6}
    assert label(tmp_path / "out", teacher=teacher, **options).per_class["thing"]
    assert not (tmp_path / "out/.labelling").exists()
