"""An install without the extras, imitated in a new process by hiding every optional package."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import trajkern

HIDDEN = [
    *("timm", "torchvision", "transformers", "huggingface_hub", "datasets", "sklearn", "scipy", "pandas", "pydantic"),
    *("matplotlib", "jinja2", "pytorch_ood", "openood", "onnx", "onnxscript", "faiss"),
]
INSTALLS = {
    "import trajkern.integrations.sklearn": "scikit-learn",
    "import trajkern.integrations.pytorch_ood": "pytorch-ood",
    "import trajkern.study": "'trajkern[study]'",
    "from trajkern.core.plotting import new_figure; new_figure(1, 1)": "matplotlib",
    "trajkern.models.load_model('resnet18')": "timm",
    "trajkern.models.load_model('torchvision/resnet18')": "torchvision",
    "trajkern.models.load_model('saved')": "transformers torchvision",
    "from trajkern.data.external import open_huggingface; open_huggingface('saved', 'test', '', '', {})": "datasets",
    "scorer.export_onnx(images, 'scorer.onnx')": "onnx onnxscript",
}
PROGRAM = """
import json, sys

root, hidden, statements = json.loads(sys.argv[1])
sys.path.insert(0, root)
sys.modules.update(dict.fromkeys(hidden))
import torch, trajkern

torch.manual_seed(0)
model, images = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(4, 2)), torch.randn(100, 1, 2, 2)
trajkern.Scorer(model, "mds", fit_head=True).fit([(images, torch.arange(100) % 2)]).save("scorer")
scorer = trajkern.Scorer.load("scorer", model)
results = {"flagged": scorer(images + 100).is_ood.tolist()}
for statement in statements:
    try:
        exec(statement)
    except Exception as error:
        results[statement] = f"{type(error).__name__}: {error}"
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    (folder / "saved").mkdir()
    (folder / "saved" / "config.json").write_text('{"model_type": "vit"}')
    argument = json.dumps([str(Path(trajkern.__file__).parents[1]), HIDDEN, list(INSTALLS)])
    return json.loads(subprocess.check_output([sys.executable, "-c", PROGRAM, argument], cwd=folder))


def test_fitting_saving_and_scoring_need_no_optional_package(results):
    assert results["flagged"] == [True] * 100


@pytest.mark.parametrize(("statement", "packages"), INSTALLS.items(), ids=INSTALLS.values())
def test_whatever_needs_one_gives_the_install_command(results, statement, packages):
    if results[statement].startswith("ExportError: ONNX export needs torch"):
        pytest.skip("this torch is too old for ONNX")
    assert results[statement].startswith("ModuleNotFoundError")
    assert results[statement].endswith(f"run: pip install {packages}")
