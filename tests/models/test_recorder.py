"""Recording from hand-written models, and leaving them as they were found."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import trajkern
from trajkern.models import Recorder, fingerprint

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Block(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.branch = nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width), nn.Dropout(0.5))

    def forward(self, x):
        return x + self.branch(x)


class Net(nn.Module):
    def __init__(self, *body, width=4):
        super().__init__()
        self.stem = nn.Conv2d(3, width, 1)
        self.body = nn.Sequential(*(body or (Block(width), Block(width), Block(width))))
        self.fc = nn.Linear(width, 3)

    def forward(self, x):
        return self.fc(self.body(self.stem(x)).mean((2, 3)))


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def images(count=5):
    return torch.randn(count, 3, 6, 6)


def condition(model):
    """Everything that a caller could notice having changed."""
    return (
        [(m.training, list(m._forward_hooks), list(m._forward_pre_hooks), set(vars(m))) for m in model.modules()],
        [(p.requires_grad, p.device, p.dtype, None if p.grad is None else p.grad.tolist()) for p in model.parameters()],
        fingerprint(model),
        torch.is_grad_enabled(),
    )


def model_in_training(device="cpu"):
    model = Net().to(device)
    model(images().to(device)).sum().backward()
    model.body[0].branch[1].eval()
    model.stem.requires_grad_(False)
    model.body[1].register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize("device", DEVICES)
def test_a_model_in_training_runs_in_eval_mode_and_is_left_as_found(device):
    model, x = model_in_training(device), images(60)
    expected = copy.deepcopy(model).eval()(x.to(device)).detach()
    before = condition(model)

    torch.testing.assert_close(trajkern.extract(model, [x]).logits, expected.cpu())
    scorer = trajkern.Scorer(model, "knn", k=3, fit_head=False).fit([(x, torch.arange(60) % 3)])
    torch.testing.assert_close(scorer(x).logits, expected)
    assert condition(model) == before


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("probed", [False, True])
def test_the_model_is_left_as_found_after_an_exception(error, probed):
    def fail(*_):
        raise error

    model, x = model_in_training(), images()
    recorder = Recorder(model)
    if probed:
        recorder(x)
    with model.body[2].register_forward_hook(fail):
        before = condition(model)
        with pytest.raises(error):
            recorder(x)
        assert condition(model) == before
    torch.testing.assert_close(recorder(x).logits, model.eval()(x))


def test_an_in_place_relu_does_not_reach_the_state():
    model, x = Net(Block(), nn.ReLU(inplace=True), Block(), nn.ReLU(inplace=True)).eval(), images()
    own_output = model.body[0](model.stem(x))
    assert own_output.min() < 0
    torch.testing.assert_close(Recorder(model)(x).states[0], own_output.mean((2, 3)))


def test_an_in_place_relu_does_not_reach_a_vector_state():
    model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Linear(8, 2)), torch.randn(5, 4)
    torch.testing.assert_close(Recorder(model, ["0"])(x).states, [model[0](x)])


def test_a_block_called_twice_gives_a_state_for_each_call():
    block = Block()
    model, x = Net(block, block).eval(), images()
    first = block(model.stem(x))
    expected = [first.mean((2, 3)), block(first).mean((2, 3))]

    recorder = Recorder(model)
    torch.testing.assert_close(recorder(x).states, expected)
    assert recorder.layers == ["body.0#1", "body.0#2"]
    torch.testing.assert_close(Recorder(model, ["body.0#1", "body.0"])(x).states, expected)


@settings(derandomize=True, deadline=None, database=None, max_examples=25)
@given(st.integers(2, 4), *[st.integers(1, 4)] * 4, st.booleans())
def test_states_are_block_means_whichever_sizes_coincide(depth, rows, channels, height, width, channels_last):
    torch.manual_seed(0)
    model = Net(*(Block(channels) for _ in range(depth)), width=channels).eval()
    x = torch.randn(rows, 3, height, width)
    expected = [model.body[: block + 1](model.stem(x)).mean((2, 3)) for block in range(depth)]
    if channels_last:
        model, x = model.to(memory_format=torch.channels_last), x.to(memory_format=torch.channels_last)
    torch.testing.assert_close(Recorder(model)(x).states, expected)


def test_a_plain_stack_of_convolutions_gives_a_state_for_each():
    convolutions = [nn.Conv2d(3, 4, 1), nn.ReLU(), nn.Conv2d(4, 6, 1), nn.ReLU(), nn.MaxPool2d(2)]
    recorder = Recorder(nn.Sequential(*convolutions, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 2)))
    assert recorder(images()).features.shape == (5, 6)
    assert recorder.layers == ["1", "4"]


def test_logits_are_taken_before_a_softmax():
    model, x = nn.Sequential(Net(), nn.Softmax(1)).eval(), images()
    torch.testing.assert_close(Recorder(model)(x).logits, model[0](x))


def test_a_head_called_by_keyword():
    model, x = Net().eval(), images()
    model.forward = lambda x: model.fc(input=model.body(model.stem(x)).mean((2, 3)))
    torch.testing.assert_close(model.fc(Recorder(model)(x).features), model(x))


def test_layers_override_the_blocks_in_the_order_given():
    model, x = Net().eval(), images()
    stem = model.stem(x)
    expected = [model.body(stem).mean((2, 3)), stem.mean((2, 3))]
    torch.testing.assert_close(trajkern.extract(model, [x], layers=["body", "stem"]).states, expected)


def test_an_unknown_model_lists_candidates():
    model = Net(nn.Tanh())
    with pytest.raises(ValueError, match=r"layers=\[\.\.\.\].*candidates: stem, body, body.0, fc"):
        Recorder(model)(images())
    assert Recorder(model, [])(images()).states is None


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ("bodi.1", "did you mean 'body.1'.*candidates"),
        ("unused", "does not run in the forward pass; candidates"),
        ("stem#2", "#1 to #1"),
        (3, "names from model.named_modules"),
    ],
)
def test_a_bad_layer_is_named(layer, message):
    model = Net()
    model.unused = nn.ReLU()
    with pytest.raises((TypeError, ValueError), match=message):
        Recorder(model, [layer])(images())


def test_a_head_replaced_after_the_first_pass_is_an_error():
    model = Net()
    recorder = Recorder(model)
    recorder(images())
    model.fc = nn.Linear(4, 7)
    with pytest.raises(RuntimeError, match="'fc' no longer runs"):
        recorder(images())


@pytest.mark.parametrize("shared", [True, False], ids=["one recorder", "a recorder each"])
def test_overlapping_threads_each_get_their_own_result(shared):
    model, batches = Net(), [images(rows) for rows in (1, 2, 3, 4)]
    recorders = [Recorder(model)] * 4 if shared else [Recorder(model) for _ in batches]
    expected = [recorder(x) for recorder, x in zip(recorders, batches, strict=True)]
    all_inside = threading.Barrier(4, timeout=30)

    def wait_for_the_others(*_):
        all_inside.wait()

    model.body[1].register_forward_pre_hook(wait_for_the_others)
    before = condition(model)
    with ThreadPoolExecutor(4) as pool:
        for _ in range(20):
            for got, wanted in zip(pool.map(Recorder.__call__, recorders, batches), expected, strict=True):
                torch.testing.assert_close([got.logits, *got.states], [wanted.logits, *wanted.states])
    assert condition(model) == before


def test_threads_may_race_for_the_first_call():
    model, batches = Net(), [images() for _ in range(8)]
    with ThreadPoolExecutor(8) as pool:
        logits = [acts.logits for acts in pool.map(Recorder(model), batches)]
    assert model.training
    torch.testing.assert_close(logits, [model.eval()(x) for x in batches])


def test_five_detectors_take_one_forward_pass_per_image():
    model, x, seen = Net(), images(60), []
    model.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    acts = trajkern.extract(model, DataLoader(TensorDataset(x, torch.arange(60) % 3), batch_size=16))
    detectors = [trajkern.create_detector(name) for name in ("msp", "mds", "rmds", "mdspp", "rmdspp")]
    trajkern.fit_together(detectors, acts)
    assert [len(scores) for scores in trajkern.score_together(detectors, acts)] == [60] * 5
    probe, checked, again, *passes = seen
    assert not probe.any()
    assert torch.equal(checked, x[:2])
    assert torch.equal(again, x[[0, 0]])
    assert torch.equal(torch.cat(passes), x)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_any_precision_gives_float32(dtype):
    model, x = Net().eval(), images()
    expected = Recorder(model)(x)
    got = Recorder(model.to(dtype))(x.numpy())
    torch.testing.assert_close([got.logits, *got.states], [expected.logits, *expected.states], atol=0.03, rtol=0.03)


def test_results_from_inference_mode_can_be_trained_on():
    with torch.inference_mode():
        recorded = Recorder(Net())(images())
    assert not any(tensor.is_inference() for tensor in (recorded.features, recorded.logits, *recorded.states))


def test_a_data_parallel_model_is_looked_through():
    model = Net()
    recorder = Recorder(nn.DataParallel(model))
    recorder(images())
    assert recorder.layers == ["body.0", "body.1", "body.2"]
    assert fingerprint(nn.DataParallel(model)) == fingerprint(model)


def test_an_empty_batch_gives_an_empty_result():
    recorded = Recorder(Net())(images(0))
    assert (recorded.logits.shape, recorded.states[0].shape) == ((0, 3), (0, 4))


@pytest.mark.parametrize(
    "batch",
    [
        lambda x, y: (x, y),
        lambda x, y: [x.numpy(), np.array(y), "ignored"],
        lambda x, y: {"pixel_values": x, "labels": y},
        lambda x, y: ({"pixel_values": x}, y),
    ],
)
@pytest.mark.parametrize("labels", [[3, 7, 42], ["cat", "dog", "émeu"]])
def test_batches_of_any_form_keep_their_order_and_labels(batch, labels):
    model, x = Net().eval(), images(3)
    acts = trajkern.extract(model, [batch(x[:2], labels[:2]), batch(x[2:], labels[2:])])
    assert acts.labels.tolist() == labels
    torch.testing.assert_close(acts.logits, model(x))


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "no batches"),
        (torch.zeros(2, 3, 6, 6), r"pass \[batch\]"),
        (TensorDataset(torch.zeros(2, 3, 6, 6), torch.zeros(2)), "wrap the data set in a DataLoader"),
        ([(torch.zeros(2, 3, 6, 6), [1])], "but 1 labels"),
        ([torch.zeros(2, 6, 6, 3)], r"\(N, channels, height, width\)"),
        ([torch.zeros(2, 3, 6, 6), torch.zeros(3, 6, 6)], "with 4 axes"),
        ([{"picture": torch.zeros(2, 3, 6, 6)}], "pixel_values"),
        (["a.jpg"], "already preprocessed"),
    ],
)
def test_bad_batches_are_explained(batches, message):
    with pytest.raises((TypeError, ValueError), match=message):
        trajkern.extract(Net(), batches)


def test_the_fingerprint_follows_the_values_alone():
    model = Net()
    original = fingerprint(model)
    assert fingerprint(copy.deepcopy(model).double().to(memory_format=torch.channels_last)) == original
    model.body[1].branch[1].running_mean[0] += 1e-6
    assert fingerprint(model) != original
