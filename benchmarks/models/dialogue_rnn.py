"""Bidirectional DialogueRNN with attention over emotions (Majumder et al., 2019)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_STATE, _EMOTION, _DROPOUT = 150, 100, 0.1


class DialogueRNN(nn.Module):
    """Takes (dialogues, turns, 1 + features), and gives (dialogues, classes, turns)."""

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.forwards, self.backwards = _Direction(features), _Direction(features)
        self.query = nn.Linear(2 * _EMOTION, 2 * _EMOTION)
        self.head = nn.Sequential(
            nn.Linear(2 * _EMOTION, _EMOTION), nn.ReLU(), nn.Dropout(), nn.Linear(_EMOTION, classes)
        )

    def forward(self, dialogues: Tensor) -> Tensor:
        spoken = dialogues[..., 0] >= 0
        lengths = spoken.sum(1, keepdim=True)
        turns = torch.arange(int(lengths.max()), device=dialogues.device)
        # Reverses each dialogue, and leaves its padding at the end.
        mirror = torch.where(turns < lengths, lengths - 1 - turns, turns)[..., None]
        ahead = self.forwards(dialogues[:, : len(turns)])
        behind = self.backwards(dialogues.take_along_dim(mirror, 1)).take_along_dim(mirror, 1)
        emotions = torch.cat([ahead, behind], 2)
        attended = F.scaled_dot_product_attention(
            self.query(emotions), emotions, emotions, spoken[:, None, : len(turns)], scale=1
        )
        return F.pad(self.head(attended).mT, (0, dialogues.shape[1] - len(turns)))


class _Direction(nn.Module):
    """Three GRUs: one for the context, one for each speaker's state, and one for the emotion."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.context = nn.GRUCell(features + _STATE, _STATE)
        self.party = nn.GRUCell(features + _STATE, _STATE)
        self.emotion = nn.GRUCell(_STATE, _EMOTION)
        self.query, self.dropout = nn.Linear(features, _STATE, bias=False), nn.Dropout(_DROPOUT)

    def forward(self, dialogues: Tensor) -> Tensor:
        speakers, rows = dialogues[..., 0].long().clamp(min=0), torch.arange(len(dialogues))
        parties = dialogues.new_zeros(len(dialogues), int(speakers.max()) + 1, _STATE)
        contexts: list[Tensor] = []
        emotions: list[Tensor] = []
        for words, speaker in zip(dialogues[..., 1:].unbind(1), speakers.unbind(1), strict=True):
            state = parties[rows, speaker]
            recalled = torch.zeros_like(state)
            if contexts:
                past, query = torch.stack(contexts, 1), self.query(words)[:, None]
                recalled = F.scaled_dot_product_attention(query, past, past, scale=1)[:, 0]
            context = self.context(torch.cat([words, state], 1), contexts[-1] if contexts else None)
            contexts.append(self.dropout(context))
            state = self.dropout(self.party(torch.cat([words, recalled], 1), state))
            parties = parties.index_put((rows.to(speaker), speaker), state)
            emotions.append(self.dropout(self.emotion(state, emotions[-1] if emotions else None)))
        return torch.stack(emotions, 1)
