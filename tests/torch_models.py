"""Small PyTorch models of the usual architectures, with seeded weights."""

import torch
import transformers
from torch import nn


def encoder():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=120, num_hidden_layers=1, **sizes)
    return transformers.BertModel(config).eval()


def tokens(batch, length):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[0, -1] = 0
    return {"input_ids": torch.randint(120, (batch, length)), "attention_mask": mask}


def convnet():
    layers = [nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Dropout()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5))
    model[1].running_mean.normal_()
    return model.eval()


class Tagger(nn.Module):
    def __init__(self, kind=nn.LSTM):
        super().__init__()
        self.rnn = kind(6, 8, num_layers=2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(16, 3)

    def forward(self, x):
        return self.head(self.rnn(x)[0]).log_softmax(-1)


def assert_close(found, expected):
    torch.testing.assert_close(torch.as_tensor(found), expected.detach(), rtol=1e-4, atol=1e-5)
