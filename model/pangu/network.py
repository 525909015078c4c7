"""The PanGu-α decoder. Parameters have the names that published checkpoints use.

It is a GPT-2-style transformer whose last block is a query layer. That layer takes its attention queries from a second
table of position embeddings, and not from the hidden states.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import Cache, DynamicCache, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.masking_utils import create_causal_mask
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS, slice_logits_to_keep
from transformers.utils.deprecation import deprecate_kwarg
from transformers.utils.generic import can_return_tuple, merge_with_config_defaults
from transformers.utils.output_capturing import capture_outputs

from pangu_dialogue.model.ops.dropout import Dropout
from pangu_dialogue.model.ops.training_kernels import Gelu, has_kernels_for


class PanguAlphaConfig(PreTrainedConfig):
    """The defaults are the 2.6B model. `num_hidden_layers` counts the query layer."""

    model_type = "pangu_alpha"

    vocab_size: int = 40_000
    max_position_embeddings: int = 1024
    hidden_size: int = 2560
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    hidden_dropout: float = 0.1
    attention_dropout: float = 0.1
    layer_norm_eps: float = 1e-5
    initializer_range: float = 0.02
    use_cache: bool = True
    tie_word_embeddings: bool = True
    pad_token_id: int | None = None
    eos_token_id: int | None = None


def eager_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float,
    dropout: float,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    """query, key, value: [rows, heads, tokens, head_width]; the mask is added to the scores."""
    scores = query @ key.transpose(-1, -2) * scaling
    if attention_mask is not None:
        scores = scores + attention_mask
    weights = functional.dropout(scores.softmax(-1, dtype=torch.float32).to(query.dtype), dropout, module.training)
    return (weights @ value).transpose(1, 2), weights


def _select_tokens(kept: Tensor | None, states: Tensor) -> Tensor:
    """kept: the indices of the tokens to keep, or None for all; states: [rows, tokens, width]."""
    return states if kept is None else states.index_select(1, kept)


class Attention(nn.Module):
    def __init__(self, config: PanguAlphaConfig, layer_idx: int) -> None:
        super().__init__()
        self.config, self.layer_idx, self.is_causal = config, layer_idx, True
        width = config.hidden_size
        self.head_width = width // config.num_attention_heads
        self.q_proj = nn.Linear(width, width)
        self.k_proj = nn.Linear(width, width)
        self.v_proj = nn.Linear(width, width)
        self.c_proj = nn.Linear(width, width)

    def _split_heads(self, states: Tensor) -> Tensor:
        return states.view(*states.shape[:-1], -1, self.head_width).transpose(1, 2)

    def forward(
        self,
        hidden: Tensor,
        queries: Tensor | None,
        kept: Tensor | None,
        attention_mask: Tensor | None,
        cache: Cache | None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """hidden, queries: [rows, tokens, width]. Without `queries`, they are projected from `hidden`."""
        query = self._split_heads(self.q_proj(hidden) if queries is None else queries)
        key, value = self._split_heads(self.k_proj(hidden)), self._split_heads(self.v_proj(hidden))
        if cache is not None:
            key, value = cache.update(key, value, self.layer_idx)
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager_attention)
        dropout = self.config.attention_dropout if self.training else 0.0
        attended, weights = attend(
            self, query, key, value, attention_mask, scaling=self.head_width**-0.5, dropout=dropout, **kwargs
        )
        return self.c_proj(_select_tokens(kept, attended.flatten(-2))), weights


class FeedForward(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.c_fc = nn.Linear(width, 4 * width)
        self.c_proj = nn.Linear(4 * width, width)

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = self.c_fc(hidden)
        gelu = Gelu.apply if self.training and has_kernels_for(hidden) else functional.gelu
        output: Tensor = self.c_proj(gelu(hidden))
        return output


class Block(GradientCheckpointingLayer):
    """A pre-LayerNorm block. Given `position_queries`, it is the query layer."""

    def __init__(self, config: PanguAlphaConfig, layer_idx: int) -> None:
        super().__init__()
        self.ln_1 = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.attn = Attention(config, layer_idx)
        self.ln_2 = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.mlp = FeedForward(config.hidden_size)
        self.dropout = Dropout(config.hidden_dropout)

    def forward(
        self,
        hidden: Tensor,
        position_queries: Tensor | None,
        kept: Tensor | None = None,
        attention_mask: Tensor | None = None,
        cache: Cache | None = None,
        **kwargs: Any,
    ) -> Tensor:
        attended = self.attn(self.ln_1(hidden), position_queries, kept, attention_mask, cache, **kwargs)[0]
        hidden = _select_tokens(kept, hidden) + self.dropout(attended)
        output: Tensor = hidden + self.dropout(self.mlp(self.ln_2(hidden)))
        return output


class PanguAlphaPreTrainedModel(PreTrainedModel):
    config: PanguAlphaConfig
    base_model_prefix = "transformer"
    supports_gradient_checkpointing = True
    _no_split_modules = ["Block"]  # noqa: RUF012 - the base class declares these as plain attributes.
    _can_record_outputs = {"hidden_states": Block, "attentions": Attention}  # noqa: RUF012
    _supports_sdpa = True
    _supports_flash_attn = True
    _supports_flex_attn = True
    _supports_attention_backend = True


class PanguAlphaModel(PanguAlphaPreTrainedModel):
    _input_embed_layer = "wte"

    def __init__(self, config: PanguAlphaConfig) -> None:
        super().__init__(config)
        self.wte = nn.Embedding(config.vocab_size, config.hidden_size)
        self.wpe = nn.Embedding(config.max_position_embeddings, config.hidden_size)
        self.wqe = nn.Embedding(config.max_position_embeddings, config.hidden_size)
        self.dropout = Dropout(config.hidden_dropout)
        self.h = nn.ModuleList(Block(config, index) for index in range(config.num_hidden_layers))
        self.ln_f = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.post_init()

    @merge_with_config_defaults
    @capture_outputs
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        outputs_to_keep: Tensor | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        """`outputs_to_keep` lists the tokens whose output is wanted. The query layer skips most work on the others."""
        embeddings = self.wte(input_ids) if inputs_embeds is None else inputs_embeds
        if use_cache and cache is None:
            cache = DynamicCache(config=self.config)
        if position_ids is None:
            past_tokens = 0 if cache is None else cache.get_seq_length()
            position_ids = torch.arange(embeddings.shape[1], device=embeddings.device)[None] + past_tokens
        mask = create_causal_mask(
            config=self.config,
            inputs_embeds=embeddings,
            attention_mask=attention_mask,
            cache=cache,
            position_ids=position_ids,
        )
        block_kwargs = {"attention_mask": mask, "cache": cache, "position_ids": position_ids, **kwargs}

        hidden = self.dropout(embeddings + self.wpe(position_ids))
        *blocks, query_layer = self.h
        for block in blocks:
            hidden = block(hidden, None, **block_kwargs)
        # The "final" norm comes before the query layer, and none follows it.
        queries = self._position_queries(position_ids).expand_as(hidden)
        hidden = query_layer(self.ln_f(hidden), queries, outputs_to_keep, **block_kwargs)
        return BaseModelOutputWithPast(last_hidden_state=hidden, cache=cache)

    def _position_queries(self, position_ids: Tensor) -> Tensor:
        """The query layer's queries depend only on the position, so a large batch projects each position once."""
        project, positions = self.get_submodule(f"h.{len(self.h) - 1}.attn.q_proj"), self.config.max_position_embeddings
        if position_ids.numel() <= positions:
            queries: Tensor = project(self.wqe(position_ids))
            return queries
        return functional.embedding(position_ids, project(self.wqe(torch.arange(positions, device=self.device))))


class PanguAlphaForCausalLM(PanguAlphaPreTrainedModel, GenerationMixin):
    _tied_weights_keys = {"lm_head.weight": "transformer.wte.weight"}  # noqa: RUF012

    def __init__(self, config: PanguAlphaConfig) -> None:
        super().__init__(config)
        self.transformer = PanguAlphaModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """To isolate packed dialogues, reset `position_ids`, and pass `use_cache=False` and no `attention_mask`."""
        outputs = self.transformer(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=cache,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            **kwargs,
        )
        logits = self.lm_head(slice_logits_to_keep(outputs.last_hidden_state, logits_to_keep))
        loss = None
        if labels is not None:
            loss = self.loss_function(logits=logits, labels=labels, vocab_size=self.config.vocab_size, **kwargs)
        return CausalLMOutputWithPast(
            loss=loss,
            logits=logits,
            cache=outputs.cache,
            hidden_states=outputs.hidden_states,
            attentions=outputs.attentions,
        )
