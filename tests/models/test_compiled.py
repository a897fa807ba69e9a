"""A model under `torch.compile` stays compiled while it is recorded, or a warning says why not."""

import copy
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from sequence_models import Handwritten, TorchEncoder, bert, gpt2, padded, sentences
from tiny_net import Block, TinyNet, batches, images
from torch import nn

from trajkern import Scorer, create_detector
from trajkern.models import Recorder

pytestmark = pytest.mark.filterwarnings("error:.*runs it eagerly")


class Compiler:
    """This backend counts its graphs and their runs."""

    def __init__(self):
        self.graphs, self.runs = [], []

    def __call__(self, graph, examples):
        self.graphs.append(graph)
        return lambda *inputs: (self.runs.append(graph), graph(*inputs))[1]


@pytest.fixture
def compiler():
    torch.compiler.reset()
    return Compiler()


def in_place(model, **options):
    model.compile(**options)
    return model


def its_forward(model, **options):
    model.forward = torch.compile(model.forward, **options)
    return model


def fields(acts):
    return [acts.features, acts.logits, *acts.states]


@pytest.mark.parametrize("compiled", [torch.compile, in_place, its_forward])
def test_each_side_keeps_its_own_graph(compiler, compiled):
    x, model = images(5)[0], compiled(TinyNet(), backend=compiler, fullgraph=True)
    expected, recorder = Recorder(TinyNet())(x), Recorder(model)
    for _ in range(3):
        with torch.no_grad():
            torch.testing.assert_close(model(x), expected.logits)
        torch.testing.assert_close(fields(recorder(x)), fields(expected))
    assert len(compiler.graphs) == 2
    assert compiler.runs == 3 * compiler.graphs
    assert not any(module._forward_hooks for module in model.modules())


class Breaks(Block):
    def forward(self, x):
        torch._dynamo.graph_break()
        return super().forward(x)


@pytest.mark.parametrize("layers", [None, ["blocks.0"]])
def test_graph_breaks_do_not_share_graphs_with_the_users_calls(compiler, layers):
    x, model = images(5)[0], TinyNet()
    model.blocks = nn.Sequential(nn.Sequential(Block(8, 8)), Breaks(8, 12), nn.Sequential(Block(12, 12))).eval()
    expected, compiled = Recorder(model, layers)(x), torch.compile(model, backend=compiler)
    recorder, counts = Recorder(compiled, layers), []
    for _ in range(3):
        with torch.no_grad():
            torch.testing.assert_close(compiled(x), expected.logits)
        compiler.runs.clear()
        torch.testing.assert_close(fields(recorder(x)), fields(expected))
        assert compiler.runs
        counts.append(len(compiler.graphs))
    assert counts[0] == counts[2]


def test_a_scorer_in_several_threads_beside_the_users_calls(compiler):
    model, train = TinyNet(), batches(120, size=60)
    plain = Scorer(model, "ebo+trajectory", fit_head=False, hidden=4, epochs=1).fit(train, batches(60, 1))
    scorer, parts = copy.deepcopy(plain), images(48, seed=2)[0].split(2)
    scorer.model.train().compile(backend=compiler, dynamic=False)
    with ThreadPoolExecutor(4) as pool:
        scores = list(pool.map(lambda part: scorer(part).score, parts))
    torch.testing.assert_close(scores, [plain(part).score for part in parts], rtol=1e-4, atol=1e-4)
    assert (len(compiler.graphs), len(compiler.runs)) == (1, len(parts))
    assert scorer.model.training

    def both(part):
        with torch.no_grad():
            return scorer.model(part), scorer(part).logits

    scorer.model.eval()
    both(parts[0])  # torch would compile the user's own graph once for each waiting thread
    with ThreadPoolExecutor(4) as pool:
        for own, scored in pool.map(both, parts):
            torch.testing.assert_close(own, scored)
    assert len(compiler.graphs) == 2


def test_changed_weights_and_attributes_are_followed(compiler):
    class Scaled(TinyNet):
        scale = 1

        def forward(self, x):
            return super().forward(self.scale * x)

    x, model = images(3)[0], Scaled()
    recorder = Recorder(torch.compile(model, backend=compiler))
    recorder(x)
    model.scale, model.head.weight = 2, nn.Parameter(-model.head.weight)
    torch.testing.assert_close(fields(recorder(x)), fields(Recorder(model)(x)))
    assert len(compiler.runs) == 2


def test_results_outlive_a_backend_that_reuses_its_memory(compiler):
    def reusing(graph, examples):
        kept = graph(*examples)
        return lambda *inputs: [old.copy_(new) for old, new in zip(kept, graph(*inputs), strict=True)]

    x, recorder = images(3)[0], Recorder(torch.compile(TinyNet(), backend=reusing))
    first = recorder(x)
    recorder(-x)
    torch.testing.assert_close(fields(first), fields(Recorder(TinyNet())(x)))


@pytest.mark.parametrize(
    "make",
    [
        Handwritten,
        pytest.param(lambda: TorchEncoder(False), marks=pytest.mark.slow),
        pytest.param(lambda: TorchEncoder(True), marks=pytest.mark.slow),
        pytest.param(bert, marks=pytest.mark.slow),
        pytest.param(lambda: gpt2("GPT2LMHeadModel"), marks=pytest.mark.slow),
    ],
)
def test_padding_is_left_out_as_in_an_eager_pass(compiler, make):
    model, batch = make().eval(), padded(sentences([3, 7, 5]))
    args = list(batch.values())[: 1 if isinstance(model, TorchEncoder) else 2]
    args = [batch] if hasattr(model, "config") else args
    recorder = Recorder(torch.compile(model, backend=compiler))
    recorder(*args)
    graphs = len(compiler.graphs)
    torch.testing.assert_close(fields(recorder(*args)), fields(Recorder(model)(*args)))
    assert 0 < graphs == len(compiler.graphs)


def with_a_compiled_part(compiler):
    model = TinyNet()
    model.blocks.compile(backend=compiler)
    return model


def with_a_failing_backend(compiler):
    return torch.compile(TinyNet(), backend=lambda graph, examples: 1 / 0)


def with_blocks_in_a_list(compiler):
    class Listed(TinyNet):
        def forward(self, x):
            return self.head(self.listed[0](self.stem(x.mul_(2))).mean((2, 3)))

    model = Listed()
    model.listed = [model.blocks]
    return torch.compile(model, backend=compiler)


def with_a_value_passed_by_a_hook(compiler):
    class Hooked(TinyNet):
        def forward(self, x):
            self.blocks(self.stem(x))
            return self.head(self.seen.mean((2, 3)))

        def note(self, module, args, output):
            self.seen = output

    model = Hooked()
    model.blocks.register_forward_hook(model.note)
    return torch.compile(model, backend=compiler)


def with_chosen_blocks(compiler):
    class Choosing(TinyNet):
        def forward(self, x):
            x = self.stem(x)
            for block in self.blocks:
                x = 2 * block(x) if block in self.doubled else block(x)
            return self.head(x.mean((2, 3)))

    model = Choosing()
    model.doubled = [model.blocks[0]]
    return torch.compile(model, backend=compiler)


@pytest.mark.parametrize(
    ("make", "detector", "reason"),
    [
        (with_a_compiled_part, "ebo", "only parts of it are compiled"),
        (with_a_failing_backend, "ebo", "compiled pass failed"),
        (with_blocks_in_a_list, "ebo", "'blocks.0' is not reached"),
        (with_chosen_blocks, "ebo", "tells submodules apart by identity"),
        (with_a_value_passed_by_a_hook, "ebo", "sets its attribute 'seen'"),
        (lambda compiler: torch.compile(TinyNet(), backend=compiler), "gram", "feature maps"),
        (lambda compiler: torch.compile(TinyNet(), backend=compiler), "odin", "gradient"),
    ],
)
def test_what_cannot_stay_compiled_is_said_once_and_is_right(compiler, make, detector, reason):
    x, model, readings = images(3)[0], make(compiler), create_detector(detector).readings
    recorder = Recorder(model, readings=readings)
    with pytest.warns(UserWarning, match=f"runs it eagerly, because .*{reason}"):
        first = recorder(x.clone())
    graphs = len(compiler.graphs)
    second = recorder(x.clone())
    assert len(compiler.graphs) == graphs
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected = Recorder(recorder.model, readings=readings)(x.clone())
    torch.testing.assert_close([fields(first), fields(second)], 2 * [fields(expected)])


def test_a_bad_input_raises_and_leaves_the_model_compiled(compiler):
    x, recorder = images(3)[0], Recorder(torch.compile(TinyNet(), backend=compiler))
    recorder(x)
    with pytest.raises(RuntimeError, match="channels"):
        recorder(x[:, :2])
    recorder(x)
    assert len(compiler.runs) == 2


def test_a_recorder_that_has_run_can_be_pickled(compiler):
    x, recorder = images(3)[0], Recorder(torch.compile(TinyNet(), backend="eager"))
    expected = recorder(x)
    for clone in (copy.deepcopy(recorder), pickle.loads(pickle.dumps(recorder))):
        torch.testing.assert_close(fields(clone(x)), fields(expected))
