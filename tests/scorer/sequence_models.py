"""Tiny models of text and sound with random weights, and padded batches for them."""

import pytest
import torch
from torch import nn
from torch.nn.functional import pad

WORDS, WIDTH = 400, 16
SIZES = {"hidden_size": WIDTH, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 24}


def hf_model(name, config, **settings):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    return getattr(transformers, name)(getattr(transformers, f"{config}Config")(**settings)).eval()


def bert(name="BertForSequenceClassification"):
    return hf_model(name, "Bert", vocab_size=WORDS, num_labels=3, initializer_range=0.3, **SIZES)


def gpt2(name="GPT2Model"):
    ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
    return hf_model(name, "GPT2", vocab_size=WORDS, n_embd=WIDTH, n_layer=3, n_head=2, initializer_range=0.3, **ids)


def sentences(lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(1, WORDS, (length,), generator=generator) for length in lengths]


def padded(rows, extra=0, left=False):
    length = max(map(len, rows)) + extra
    ids = torch.stack([pad(row, (length - len(row), 0) if left else (0, length - len(row))) for row in rows])
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def text_batches(count=120, seed=0):
    """Gives dict batches whose lengths differ, with an entry that no model takes."""
    rows = sentences([3 + row // 30 + row % 5 for row in range(count)], seed)
    parts = [rows[start : start + 30] for start in range(0, count, 30)]
    return [padded(part) | {"labels": torch.arange(len(part)) % 3, "text": len(part) * ["?"]} for part in parts]


class Wrapper(nn.Module):
    """Holds BERT under names of its own, and makes the mask itself if it gets none."""

    def __init__(self):
        super().__init__()
        self.inner = bert()

    def forward(self, ids, keep=None):
        return self.inner(input_ids=ids.long(), attention_mask=ids != 0 if keep is None else keep).logits


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.own, self.shared = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, weights):
        return x + (self.own(x) + self.shared((x * weights).sum(1, keepdim=True))).tanh()


class Handwritten(nn.Module):
    """Has no positions, so that padding on either side changes nothing. Nothing tells how it reads its mask."""

    def __init__(self, marks_padding=False):
        super().__init__()
        torch.manual_seed(0)
        self.marks_padding = marks_padding
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, 3)
        self.blocks = nn.ModuleList(Mixer() for _ in range(3))

    def forward(self, tokens, mask):
        x = self.embed(tokens)
        real = (mask.bool() != self.marks_padding).to(x.dtype)[:, :, None]
        weights = real / real.sum(1, keepdim=True)
        for block in self.blocks:
            x = block(x, weights)
        return self.head((x * weights).sum(1))


class TorchEncoder(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head, self.batch_first = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, 3), batch_first
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 24, batch_first=batch_first)
        self.encoder = nn.TransformerEncoder(layer, 3, enable_nested_tensor=batch_first)

    def forward(self, ids):
        x = self.embed(ids if self.batch_first else ids.T)
        x = self.encoder(x, src_key_padding_mask=ids == 0)
        real = (ids != 0)[:, :, None]
        return self.head(((x if self.batch_first else x.transpose(0, 1)) * real).sum(1) / real.sum(1))
