"""Runs examples/serve.py in this process."""

import runpy
import sys
from io import BytesIO
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from tiny_net import TinyNet

import trajkern

uvicorn = pytest.importorskip("uvicorn")
testclient = pytest.importorskip("fastapi.testclient")
parser = pytest.importorskip("prometheus_client.parser")
transforms = pytest.importorskip("torchvision.transforms")

EXAMPLE = Path(__file__).parents[2] / "examples/serve.py"


def pictures(count, seed, brightest=100):
    pixels = np.random.default_rng(seed).integers(0, brightest, (count, 6, 6, 3), np.uint8)
    return [Image.fromarray(each) for each in pixels]


def post(client, picture):
    picture.save(file := BytesIO(), "PNG")
    return client.post("/score", content=file.getvalue()).raise_for_status().json()


def metrics(client):
    families = parser.text_string_to_metric_families(client.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    return {"_".join([each.name.removeprefix("trajkern_"), *each.labels.values()]): each.value for each in samples}


@pytest.mark.filterwarnings("ignore::trajkern.errors.InputMismatchWarning")
def test_the_service_scores_alarms_resumes_and_resets(tmp_path, monkeypatch):
    transform = transforms.Compose([transforms.Resize((6, 6)), transforms.ToTensor()])
    train, val = (torch.stack([transform(each) for each in pictures(200, seed)]) for seed in (0, 1))
    scorer = trajkern.Scorer(TinyNet(), "knn", k=5, fit_head=False).fit([train], [val])
    scorer.save(tmp_path / "scorer", preprocess=transform)
    clients = []
    monkeypatch.setattr(trajkern.models, "load_model", lambda _: SimpleNamespace(model=TinyNet()))
    monkeypatch.setattr(uvicorn, "run", lambda app, **_: clients.append(testclient.TestClient(app)))
    monkeypatch.setattr(sys, "argv", ["serve", str(tmp_path / "scorer"), "--model=tiny", f"--state={tmp_path}/state"])

    runpy.run_path(str(EXAMPLE), run_name="__main__")
    with clients.pop() as client:
        records = [post(client, each) for each in pictures(30, 2)]
        assert records[0] == pytest.approx(scorer(transform(pictures(30, 2)[0])[None]).to_records()[0])
        assert [client.post("/score", content=body).status_code for body in (b"", b"text")] == [400, 400]
        quiet = metrics(client)
        assert (quiet["monitor_alarm"], quiet["monitor_inputs"], "monitor_since" in quiet) == (0, 30, False)
        assert quiet["scored_total_false"] == sum(not record["is_ood"] for record in records)
        assert all(post(client, each)["is_ood"] for each in pictures(10, 3, 256))

    runpy.run_path(str(EXAMPLE), run_name="__main__")
    with clients.pop() as client:
        resumed = metrics(client)
        assert (resumed["monitor_alarm"], resumed["monitor_inputs"]) == (1, 40)
        assert 20 < resumed["monitor_since"] <= 30
        assert resumed["monitor_ood_share"] > 0.5
        assert client.post("/reset").json()["alarm"] is False
        assert metrics(client)["monitor_alarm"] == 0
