"""Models that reach the kernels which matter on a GPU: attention, cuDNN's convolutions and its recurrent layers."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy

WORDS = 128


class Transformer(nn.Module):
    def __init__(self, width=64, layers=2):
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, width), nn.Linear(width, WORDS)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 2, 2 * width, 0.1, batch_first=True, norm_first=True)
            for _ in range(layers)
        )

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        for layer in self.layers:
            hidden = layer(hidden)
        return cross_entropy(self.head(hidden).reshape(-1, WORDS), tokens.roll(-1, 1).reshape(-1))


class Lstm(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.embedding, self.head = nn.Embedding(WORDS, 32), nn.Linear(32, WORDS)
        self.lstm = nn.LSTM(32, 32, num_layers=2, dropout=dropout, batch_first=True)

    def forward(self, tokens):
        hidden, _ = self.lstm(self.embedding(tokens))
        return cross_entropy(self.head(hidden).reshape(-1, WORDS), tokens.roll(-1, 1).reshape(-1))


class ResNet(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, width, 7, stride=2), nn.Linear(width, 10)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU())
            for _ in range(4)
        )

    def forward(self, images):
        hidden = self.stem(images.contiguous(memory_format=torch.channels_last))
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return cross_entropy(self.head(hidden.mean((2, 3))), torch.arange(len(images), device=images.device) % 10)


class Sentences(torch.utils.data.Dataset):
    """Each is drawn anew in the worker."""

    def __init__(self, count, length):
        self.count, self.length = count, length

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return (torch.randint(4, (self.length,)).cumsum(0) + index) % WORDS
