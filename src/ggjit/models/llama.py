"""Llama, and the models that differ from it only in their sizes: SmolLM, TinyLlama, Mistral."""

from dataclasses import dataclass

from ggjit.errors import UnsupportedError
from ggjit.models import mapping
from ggjit.models.blocks import Attention, AttentionShape, Embedding, GatedMlp, Norm, Rotary
from ggjit.models.mapping import CheckpointMapping, Config, Translation, Weight, linear, pair_halves
from ggjit.models.network import Batch, Network
from ggjit.models.weights import Weights
from ggjit.ops import Tensor, get_rows


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: GatedMlp

    @property
    def page_shape(self) -> tuple[int, ...]:
        return self.attention.page_shape

    def __call__(self, x: Tensor, cache: Tensor, batch: Batch, last: bool) -> tuple[Tensor, Tensor]:
        attended, cache = self.attention(self.attention_norm(x), cache, batch)
        x = x + attended  # (tokens, width)
        if last:
            x = get_rows(x, batch.rows)  # (rows, width)
        return x + self.mlp(self.mlp_norm(x)), cache


def load(weights: Weights) -> Network:
    settings = weights.settings
    if settings.get("expert_count"):
        raise UnsupportedError("this Llama is a mixture of experts, which ggjit lacks")
    width, hidden = settings.count("embedding_length"), settings.count("feed_forward_length")
    shape = AttentionShape.read(settings, width)
    rotary = Rotary.load(weights, shape.size)
    eps = settings.number("attention.layer_norm_rms_epsilon")

    def layer(name: str) -> Layer:
        return Layer(
            Norm.load(weights, f"{name}.attn_norm", width, eps),
            Attention.load(weights, name, width, shape, rotary),
            Norm.load(weights, f"{name}.ffn_norm", width, eps),
            GatedMlp.load(weights, name, width, hidden),
        )

    layers = [layer(name) for name in weights.layer_names()]
    norm, embedding = Norm.load(weights, "output_norm", width, eps), Embedding.load(weights, width)
    return Network(embedding.vocab, embedding.lookup, layers, lambda x: embedding.output(norm(x)))


def _translate(config: Config) -> Translation:
    vocab, width, hidden = (config.count(key) for key in ("vocab_size", "hidden_size", "intermediate_size"))
    layers = config.count("num_hidden_layers", most=mapping.MAX_LAYERS)
    heads = config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    head = config.count("head_dim", width // heads, most=mapping.MAX_HEAD_SIZE)
    context = config.count("max_position_embeddings", 2048)
    if heads % kv_heads:
        raise config.invalid("num_key_value_heads", kv_heads, f"a divisor of the {heads} attention heads")
    config.choice("hidden_act", "silu", "swish")
    if config.get("model_type") == "mistral" or "MistralForCausalLM" in config.get("architectures", ()):
        # Mistral has a window of 4096 unless its config gives another, or an explicit null.
        window = config.count("sliding_window", context if "sliding_window" in config.values else 4096)
        if window < context:
            raise UnsupportedError(
                f"{config.origin} has a sliding_window of {window} in a context of {context}, which ggjit lacks"
            )

    weights = [Weight("token_embd.weight", "model.embed_tokens.weight", (vocab, width))]
    attention_bias, mlp_bias = config.flag("attention_bias"), config.flag("mlp_bias")
    for index in range(layers):
        block, layer = f"blk.{index}", f"model.layers.{index}"
        attention, queries, keys = f"{layer}.self_attn", (heads * head, width), (kv_heads * head, width)
        weights += [
            Weight(f"{block}.attn_norm.weight", f"{layer}.input_layernorm.weight", (width,)),
            *linear(f"{block}.attn_q", f"{attention}.q_proj", queries, attention_bias, pair_halves(heads)),
            *linear(f"{block}.attn_k", f"{attention}.k_proj", keys, attention_bias, pair_halves(kv_heads)),
            *linear(f"{block}.attn_v", f"{attention}.v_proj", keys, attention_bias),
            *linear(f"{block}.attn_output", f"{attention}.o_proj", (width, heads * head), attention_bias),
            Weight(f"{block}.ffn_norm.weight", f"{layer}.post_attention_layernorm.weight", (width,)),
            *linear(f"{block}.ffn_gate", f"{layer}.mlp.gate_proj", (hidden, width), mlp_bias),
            *linear(f"{block}.ffn_up", f"{layer}.mlp.up_proj", (hidden, width), mlp_bias),
            *linear(f"{block}.ffn_down", f"{layer}.mlp.down_proj", (width, hidden), mlp_bias),
        ]
    weights += [
        Weight("output_norm.weight", "model.norm.weight", (width,)),
        Weight("output.weight", "lm_head.weight", (vocab, width), optional=config.flag("tie_word_embeddings")),
    ]

    rope_settings, computed = mapping.rope(config, head)
    settings = {
        "vocab_size": vocab,
        "context_length": context,
        "embedding_length": width,
        "feed_forward_length": hidden,
        "block_count": layers,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head,
        "attention.value_length": head,
        "attention.layer_norm_rms_epsilon": config.number("rms_norm_eps", 1e-6),
        **rope_settings,
    }
    return Translation(settings, weights, computed, ignored=["*.rotary_emb.inv_freq"])


CHECKPOINT = CheckpointMapping(
    "llama", {"LlamaForCausalLM": "llama", "LLaMAForCausalLM": "llama", "MistralForCausalLM": "mistral"}, _translate
)
