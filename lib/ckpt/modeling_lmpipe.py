"""A model that lmpipe trained, for transformers. Load its folder with trust_remote_code=True.

config.lmpipe holds the model's options, under the names that they have in train(1). The modules have the names of the
tensors in lmpipe-checkpoint(5). B is the batch, T the new tokens, S all tokens, H the heads and D the head size.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import Cache, DynamicCache, GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

GATE_INPUTS = 16
GATE_EPSILON = 1e-5


class LmpipeConfig(PretrainedConfig):  # type: ignore[misc]
    model_type = "lmpipe"


def new_norm(options: dict[str, Any], size: int) -> nn.Module:
    kind = nn.RMSNorm if options["norm"] == "rms" else nn.LayerNorm
    return kind(size, eps=options["norm-epsilon"])


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


def gates(x: Tensor, weight: Tensor) -> Tensor:
    """(B, T, width) -> (B, T, gates), each between 0 and 2. `weight` has the gates' rows end to end."""
    inputs = x[..., :GATE_INPUTS]
    x_hat = functional.rms_norm(inputs, inputs.shape[-1:], eps=GATE_EPSILON)
    return 2 * torch.sigmoid(functional.linear(x_hat, weight.view(-1, inputs.shape[-1])))


class Shared:
    """What the blocks of one forward pass have in common."""

    def __init__(self, config: LmpipeConfig, x: Tensor, positions: Tensor, mask: Tensor | None, cache: Cache | None):
        self.cache = cache
        self.embedded = x
        self.first_v: Tensor | None = None
        self.value_embeddings: dict[int, Tensor] = {}  # by layer
        self.rope: tuple[Tensor, Tensor] | None = None
        if config.lmpipe["positions"] == "rope":
            angles = positions.cpu()[:, None, :, None] * torch.tensor(config.rope_frequencies, dtype=torch.float64)
            factor = config.rope_attention_factor
            self.rope = ((factor * angles.cos()).to(x), (factor * angles.sin()).to(x))  # (B, 1, T, D / 2)

        past = 0 if cache is None else cache.get_seq_length()
        keys = torch.arange(past + x.shape[1], device=x.device)
        self.distance = keys[past:, None] - keys  # (T, S)
        self.visible = self.distance >= 0
        if mask is not None:  # A padding token still sees itself, so that its softmax has something to sum.
            self.visible = self.visible & (mask[:, None, None, :].bool() | (self.distance == 0))


class Attention(nn.Module):  # type: ignore[misc]
    def __init__(self, config: LmpipeConfig, layer: int):
        super().__init__()
        options = self.options = config.lmpipe
        self.layer = layer
        self.head_size = config.head_dim
        q_width = config.num_attention_heads * config.head_dim
        kv_width = config.num_key_value_heads * config.head_dim
        self.widths = [q_width, kv_width, kv_width]
        windows = options.get("window", "0").split(",")
        self.window = int(windows[layer % len(windows)])
        self.scale = config.head_dim**-0.5 / (layer + 1 if options["scale-by-layer"] else 1)

        self.norm = new_norm(options, config.hidden_size)
        has_bias = not options["no-bias"]
        self.qkv = nn.Linear(config.hidden_size, sum(self.widths), bias=has_bias or options.get("qkv-bias", False))
        if options.get("qk-norm-gain"):
            self.q_norm = nn.RMSNorm(config.head_dim, eps=options["norm-epsilon"])
            self.k_norm = nn.RMSNorm(config.head_dim, eps=options["norm-epsilon"])
        if options["value-residual"]:
            self.value_gain = nn.Parameter(torch.ones(kv_width))
        self.project = nn.Identity() if options["no-projection"] else nn.Linear(q_width, config.hidden_size, has_bias)

    def forward(self, x: Tensor, shared: Shared) -> Tensor:
        options = self.options
        q, k, v = self.qkv(self.norm(x)).split(self.widths, dim=-1)
        if options["value-residual"]:
            if self.layer == 0:
                shared.first_v = v
            v = v + self.value_gain * shared.first_v
        if self.layer in shared.value_embeddings:
            v = v + shared.value_embeddings[self.layer]
        q, k, v = (part.unflatten(-1, (-1, self.head_size)).transpose(1, 2) for part in (q, k, v))  # (B, H, T, D)
        if options.get("qk-norm-gain"):
            q, k = self.q_norm(q), self.k_norm(k)
        if shared.rope is not None:
            q, k = rotated(q, *shared.rope), rotated(k, *shared.rope)
        if options["qk-norm"] and not options.get("qk-norm-gain"):
            q, k = (functional.rms_norm(part, (self.head_size,), eps=options["norm-epsilon"]) for part in (q, k))
        if shared.cache is not None:
            k, v = shared.cache.update(k, v, self.layer)

        visible = shared.visible & (shared.distance < self.window) if self.window else shared.visible
        heads = functional.scaled_dot_product_attention(q, k, v, attn_mask=visible, scale=self.scale, enable_gqa=True)
        return self.project(heads.transpose(1, 2).flatten(2))


class MLP(nn.Module):  # type: ignore[misc]
    def __init__(self, config: LmpipeConfig):
        super().__init__()
        options = config.lmpipe
        self.activation = options["activation"]
        halves = 2 if self.activation == "swiglu" else 1
        self.norm = new_norm(options, config.hidden_size)
        self.expand = nn.Linear(config.hidden_size, halves * config.intermediate_size, bias=not options["no-bias"])
        self.contract = nn.Linear(config.intermediate_size, config.hidden_size, bias=not options["no-bias"])

    def forward(self, x: Tensor) -> Tensor:
        up = self.expand(self.norm(x))
        if self.activation == "swiglu":
            value, gate = up.chunk(2, dim=-1)
            return self.contract(value * functional.silu(gate))
        if self.activation == "relu2":
            return self.contract(functional.relu(up).square())
        return self.contract(functional.gelu(up, approximate="tanh" if self.activation == "gelu-tanh" else "none"))


class Block(nn.Module):  # type: ignore[misc]
    def __init__(self, config: LmpipeConfig, layer: int):
        super().__init__()
        self.attention = Attention(config, layer)
        self.mlp = MLP(config)
        has_shortcut = config.lmpipe["embedding-shortcut"]
        self.shortcut_gain = nn.Parameter(torch.zeros(config.hidden_size)) if has_shortcut else None
        has_scale = config.lmpipe.get("residual-scale")
        self.residual_gain = nn.Parameter(torch.zeros(config.hidden_size)) if has_scale else None

    def forward(self, x: Tensor, shared: Shared) -> Tensor:
        scaled = x if self.residual_gain is None else x + self.residual_gain * x
        x = scaled + self.attention(x, shared)
        x = x + self.mlp(x)
        return x if self.shortcut_gain is None else x + self.shortcut_gain * shared.embedded


class LmpipeForCausalLM(PreTrainedModel, GenerationMixin):  # type: ignore[misc]
    config_class = LmpipeConfig
    _input_embed_layer = "tokens"

    def __init__(self, config: LmpipeConfig):
        super().__init__(config)
        options = config.lmpipe
        width = config.hidden_size
        self.tokens = nn.Embedding(config.vocab_size, width)
        if options["positions"] == "learned":
            self.positions = nn.Embedding(config.max_position_embeddings, width)
        if options.get("value-embeddings"):
            self.value_layers = range((config.num_hidden_layers - 1) % 2, config.num_hidden_layers, 2)
            kv_width = config.num_key_value_heads * config.head_dim
            self.value_embeddings = nn.Embedding(config.vocab_size, len(self.value_layers) * kv_width)
        gate_inputs = min(width, GATE_INPUTS)
        if options.get("value-gate"):
            gate_count = len(self.value_layers) * config.num_key_value_heads
            self.value_gates = nn.Parameter(torch.zeros(gate_count * gate_inputs))
        if options.get("smear"):
            self.smear_gate = nn.Parameter(torch.zeros(gate_inputs))
            self.smear_gain = nn.Parameter(torch.zeros(width))
        if options.get("backout"):
            self.backout_gain = nn.Parameter(torch.full((width,), -0.2))
        if options["embedding-norm"]:
            self.embedding = nn.ModuleDict({"norm": new_norm(options, width)})
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.num_hidden_layers))
        self.norm = new_norm(options, width)
        if options["untied-head"]:
            self.head = nn.Linear(width, config.vocab_size, bias=False)
        self.post_init()

    def prepare_inputs_for_generation(self, input_ids: Tensor, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """The smear needs the id before the new ones, which the cache does not hold."""
        inputs: dict[str, Any] = super().prepare_inputs_for_generation(input_ids, *args, **kwargs)
        inputs["previous_ids"] = input_ids.roll(1, dims=1)[:, -inputs["input_ids"].shape[1] :]
        return inputs

    def smeared(self, x: Tensor, previous_ids: Tensor, position_ids: Tensor) -> Tensor:
        gate = gates(x, self.smear_gate) * (position_ids > 0)[..., None]
        return x + self.smear_gain * gate * self.tokens(previous_ids)

    def gate_value_embedding(self, layer: int, x: Tensor, shared: Shared) -> None:
        weight = self.value_gates.chunk(len(self.value_layers))[layer // 2]
        by_head = shared.value_embeddings[layer].unflatten(-1, (-1, self.config.head_dim))
        shared.value_embeddings[layer] = (gates(x, weight)[..., None] * by_head).flatten(-2)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        cache: Cache | None = None,  # what later versions of transformers call past_key_values
        previous_ids: Tensor | None = None,  # the id before each of input_ids
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        options = self.config.lmpipe
        if past_key_values is not None:
            cache = past_key_values
        if use_cache and cache is None:
            cache = DynamicCache()
        if position_ids is None:
            past = 0 if cache is None else cache.get_seq_length()
            position_ids = past + torch.arange(input_ids.shape[1], device=input_ids.device)[None]

        x = self.tokens(input_ids)
        if options["positions"] == "learned":
            x = x + self.positions(position_ids)
        if options.get("smear"):
            if previous_ids is None and cache is not None and cache.get_seq_length() > 0:
                raise ValueError("this model smears, so after a cache it needs previous_ids; generate() gives them")
            x = self.smeared(x, input_ids.roll(1, dims=1) if previous_ids is None else previous_ids, position_ids)
        if options["embedding-norm"]:
            x = self.embedding.norm(x)
        shared = Shared(self.config, x, position_ids, attention_mask, cache)
        if options.get("value-embeddings"):
            parts = self.value_embeddings(input_ids).chunk(len(self.value_layers), dim=-1)
            shared.value_embeddings = dict(zip(self.value_layers, parts, strict=True))
        for layer, block in enumerate(self.blocks):
            if layer == len(self.blocks) // 2:
                middle = x
            if options.get("value-gate") and layer in self.value_layers:
                self.gate_value_embedding(layer, x, shared)
            x = block(x, shared)
        if options.get("backout"):
            x = x + self.backout_gain * middle
        logits = functional.linear(self.norm(x), (self.head if options["untied-head"] else self.tokens).weight)
        if options["soft-cap"]:
            logits = options["soft-cap"] * torch.tanh(logits / options["soft-cap"])

        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **kwargs)
        return CausalLMOutputWithPast(loss, logits, cache)
