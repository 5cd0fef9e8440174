"""Initial weights that already hold an induction circuit, which predicts that "A B ... A" goes on with "B".

A transformer finds this circuit by itself, but only after many millions of tokens. It takes two layers (Olsson et al.,
2022). In the first, one head attends to the previous token, and writes a part of that token's embedding into spare
channels. In the second, each head looks for the positions whose previous token is the current one, and copies the
token that it finds there. The output layer begins as a faint copy of the embeddings, so a copied token is predicted.

Only values change: the network stays a plain Qwen3, and training is free to undo all of it.
"""

import math

import torch
from torch import Tensor

from tokenloom.models.gpt.network import GPT, Attention
from tokenloom.models.gpt.rope import rope_frequencies

_EMBEDDING_STD = 0.8
_HEAD_STD, _HEAD_COPY = 0.001, 0.025
_QK_GAIN = 1.4
_CONSTANT = 0.6  # Channel 0 of every embedding is this share of the length of the rest. It stands in for a bias.
_SLOWEST_POSITIONAL = 0.008  # In radians a token. Slower rotations would hardly tell one position from the next.
_NOISE = 0.1  # The circuit's queries and keys keep this much of their random values.
_PREVIOUS_GAIN, _COPY_GAIN = 2.0, 0.5


@torch.no_grad()
def initialize_induction(model: GPT) -> None:
    """For a new network with an untied head, QK-norm and at least two layers. It draws from the global generator."""
    assert model.lm_head
    shape, embeddings, head = model.shape, model.embed_tokens.weight, model.lm_head.weight
    spare = 2 * min(shape.head_width // 4, shape.width // 8)
    for block in model.blocks:
        attention, mlp = block.self_attn, block.mlp
        for layer in (attention.q_proj, attention.k_proj, attention.v_proj, mlp.gate_proj, mlp.up_proj):
            layer.weight.mul_(math.sqrt(3))  # PyTorch's default gives an output a third of its input's variance.
        for norm in (attention.q_norm, attention.k_norm):
            norm.get_parameter("weight").fill_(_QK_GAIN)

    embeddings.normal_(std=_EMBEDDING_STD)
    head.normal_(std=_HEAD_STD).add_(embeddings, alpha=_HEAD_COPY)
    embeddings[:, 0] = _CONSTANT * _EMBEDDING_STD * math.sqrt(shape.width)
    embeddings[:, -spare:] = head[:, -spare:] = head[:, 0] = 0
    frequencies = rope_frequencies(shape.head_width, shape.rope_base, model.config.rope_scaling)
    _attend_to_previous(model.blocks[0].self_attn, frequencies, spare)
    _match_and_copy(model.blocks[1].self_attn, spare)


def _attend_to_previous(attention: Attention, frequencies: Tensor, spare: int) -> None:
    """Head 0 gets a constant query, and a key that is the same vector turned ahead by one position."""
    q, k, v = (_by_head(attention, layer.weight)[0] for layer in (attention.q_proj, attention.k_proj, attention.v_proj))
    positional = frequencies > _SLOWEST_POSITIONAL
    q.mul_(_NOISE)[:, 0] = torch.cat([positional, torch.zeros_like(frequencies)])
    k.mul_(_NOISE)[:, 0] = torch.cat([positional * frequencies.cos(), positional * frequencies.sin()])
    v[:spare] = torch.eye(v.shape[1])[1 : 1 + spare]
    attention.o_proj.weight[-spare:, :spare] = _PREVIOUS_GAIN * _EMBEDDING_STD * torch.eye(spare)


def _match_and_copy(attention: Attention, spare: int) -> None:
    """Queries hold the current token and keys the previous one, where RoPE turns slowest and so keeps a match."""
    q, k = (_by_head(attention, layer.weight) for layer in (attention.q_proj, attention.k_proj))
    half, width = attention.head_width // 2, q.shape[2]
    slow = torch.arange(2 * half) % half >= half - spare // 2
    q.mul_(_NOISE)[:, slow, 1 : 1 + spare] = torch.eye(spare)
    k.mul_(_NOISE)[:, slow, -spare:] = torch.eye(spare)
    # A key also counts against its own token. After a short training, fewer samples then repeat one token.
    k[:, slow, 1 : 1 + spare] = -torch.eye(spare)

    # Each key-value head carries its own slice of the channels, and the output puts that slice back.
    values, group = attention.v_proj.weight, len(q) // len(k)
    values[:width] = torch.eye(width)[: len(values)]
    slices = _by_head(attention, torch.eye(len(values), width)).repeat_interleave(group, 0).flatten(0, 1)
    out = attention.o_proj.weight.copy_(_COPY_GAIN * _EMBEDDING_STD / group * slices.T)
    out[0] = out[-spare:] = 0


def _by_head(attention: Attention, weight: Tensor) -> Tensor:
    return weight.view(-1, attention.head_width, weight.shape[1])
