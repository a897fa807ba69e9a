"""A model is switched by its own `eval` and `train`, and every submodule gets back the mode that it had."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from trajkern.models import Recorder
from trajkern.models.hooks import eval_with_hooks


class Logged(nn.Sequential):
    def __init__(self, *children):
        super().__init__(*children)
        self.log = []

    def train(self, mode=True):
        self.log.append(mode)
        return super().train(mode)


class KeepsDropout(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[0].train()
        return self


def modes(model):
    return [module.training for module in model.modules()]


def test_levit_forgets_its_attention_biases_when_it_is_trained_further():
    torch.manual_seed(0)
    model = timm.create_model("levit_128s", img_size=64, embed_dim=(32, 32, 32), num_heads=(2, 2, 2), depth=(1, 1, 1))
    reloaded, images, recorder = copy.deepcopy(model), torch.randn(2, 3, 64, 64), Recorder(model)
    before = recorder(images).logits
    for name, parameter in model.named_parameters():
        if name.endswith("attention_biases"):
            nn.init.normal_(parameter, std=3)
    reloaded.load_state_dict(model.state_dict())
    assert torch.equal(recorder(images).logits, reloaded.eval()(images))
    assert not torch.equal(before, reloaded(images))


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(st.lists(st.booleans(), min_size=6, max_size=6))
def test_any_mix_of_modes_comes_back(wanted):
    shared = nn.Dropout()
    model = Logged(KeepsDropout(nn.Dropout(), shared), Logged(shared, nn.Dropout()))
    for module, mode in zip(model.modules(), wanted, strict=True):
        module.training = mode
    with eval_with_hooks(list(model.modules()), {}):
        assert not any(modes(model))
    assert modes(model) == wanted
    assert model.log == ([False, True] if wanted[0] else [])


def test_modes_come_back_when_an_override_fails():
    class Fails(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            if not mode:
                raise KeyError("no eval")

    model = nn.Sequential(nn.Dropout().eval(), Fails(nn.Dropout()), nn.Dropout())
    before = modes(model)
    with pytest.raises(KeyError, match="no eval"), eval_with_hooks(list(model.modules()), {}):
        pass
    assert modes(model) == before


@pytest.mark.parametrize("part_trains", [True, False])
def test_a_part_stays_in_eval_mode_while_another_thread_runs_it(part_trains):
    model = nn.Sequential(Logged(nn.Dropout()).train(part_trains), Logged())
    before, inside, done = modes(model), threading.Event(), threading.Event()

    def run_part():
        with eval_with_hooks(list(model[0].modules()), {}):
            model[0].log.clear()
            inside.set()
            assert done.wait(30)
            return modes(model[0]), list(model[0].log)

    with ThreadPoolExecutor(1) as pool:
        with eval_with_hooks(list(model.modules()), {}):
            seen = pool.submit(run_part)
            assert inside.wait(30)
        done.set()
        assert seen.result() == ([False, False], [])
    assert modes(model) == before
    assert model[1].log == [False, True]
