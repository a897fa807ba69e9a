import numpy as np
import pytest
import torch
from tiny_net import TinyNet, batches, images, outliers

import trajkern
from trajkern import Scorer
from trajkern.errors import MissingInputError

NAMES = ["red", "green", "blue"]
PIXELS, CLASSES = images(300)


def named_batches():
    rows = np.arange(300).reshape(-1, 50)
    return [(PIXELS[part], np.array(NAMES)[CLASSES[part]], [f"é/{row}.png" for row in part]) for part in rows]


@pytest.fixture(scope="module")
def scorer():
    return Scorer(TinyNet()).fit(named_batches())


def test_an_outlier_is_explained_with_the_scorers_own_verdict(scorer):
    image = outliers(1)
    explanation, out = scorer.explain(image), scorer(image)
    assert (explanation.score, explanation.p_value, explanation.is_ood) == (out.score, out.p_value, True)
    assert explanation.label == out.label[0]
    assert [each.block for each in explanation.transitions] == scorer.layers[1:]
    assert all(each.surprising and each.p_value < 0.05 for each in explanation.transitions)
    assert scorer.explain(image[0]) == explanation
    assert explanation.neighbours[0].name in str(explanation)


def test_the_range_holds_most_id_images(scorer):
    steps = [each for image in images(100, seed=5)[0] for each in scorer.explain(image).transitions]
    assert 0.8 < np.mean([each.low <= each.surprise <= each.high for each in steps]) < 1


@pytest.mark.parametrize("detector", ["default", "knn", "knn+ebo"])
def test_neighbours_are_the_training_images_that_they_name(detector):
    scorer = Scorer(TinyNet(), detector, **({} if detector == "default" else {"k": 5})).fit(named_batches())
    features = trajkern.extract(scorer.model, [PIXELS]).features
    features = features if detector == "default" else torch.nn.functional.normalize(features)  # these are narrow
    found_themselves = 0
    for row in range(20):
        neighbours = scorer.explain(PIXELS[row], neighbours=3).neighbours
        found_themselves += neighbours[0].position == row
        for position, label, name, distance in neighbours:
            assert (label, name) == (NAMES[CLASSES[position]], f"é/{position}.png")
            assert distance == pytest.approx(float((features[row] - features[position]).square().sum()), abs=1e-6)
    assert found_themselves >= 5  # the others were held out


def test_without_names_or_labels_or_a_bank():
    neighbours = Scorer(TinyNet()).fit([PIXELS]).explain(PIXELS[0], neighbours=1000).neighbours
    assert 150 < len(neighbours) < 300
    assert {(each.label, each.name) for each in neighbours} == {(None, None)}
    assert Scorer(TinyNet(), "trajectory").fit([PIXELS]).explain(PIXELS[0]).neighbours == []


def test_a_file_keeps_the_explanation(scorer, tmp_path):
    scorer.save(tmp_path / "file")
    assert Scorer.load(tmp_path / "file", TinyNet()).explain(outliers(1)) == scorer.explain(outliers(1))


def test_labels_that_no_file_holds_are_shown_as_text(tmp_path):
    dates = np.array(["2020-01-01", "2020-01-02", "2020-01-03"], "datetime64[D]")
    Scorer(TinyNet(), "knn", fit_head=False, k=2).fit(batches(100, names=dates)).save(tmp_path / "file")
    assert Scorer.load(tmp_path / "file", TinyNet()).explain(PIXELS[1]).neighbours[0].label == "2020-01-02"


def test_what_cannot_be_explained(scorer, request):
    with pytest.raises(ValueError, match="one image"):
        scorer.explain(PIXELS[:2])
    with pytest.raises(ValueError, match="NaN"):
        scorer.explain(PIXELS[0] / 0)
    with pytest.raises(MissingInputError, match=r"msp\+trajectory"):
        Scorer(TinyNet(), "msp").fit(batches(100)).explain(PIXELS[0])
    with pytest.raises(MissingInputError, match="fit it again"):
        Scorer.load(request.path.parent / "fixtures/version1.safetensors", TinyNet()).explain(PIXELS[0])
