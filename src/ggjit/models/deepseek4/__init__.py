"""DeepSeek-V4: compressed attention, several residual streams, and experts that the first layers pick by token id."""

import math
from functools import partial

from ggjit import ops
from ggjit.models.deepseek4.checkpoint import SQRT_SOFTPLUS, map_checkpoint
from ggjit.nn.compressed_attention import CompressedAttention
from ggjit.nn.decoder import decoder, rms_norm
from ggjit.nn.experts import Experts, ExpertShape
from ggjit.nn.hyper_connection import HyperConnection
from ggjit.nn.linear import GatedMlp, Linear
from ggjit.nn.rotary import Rotary
from ggjit.ops import Tensor
from ggjit.ops.moe import gather_scores
from ggjit.runtime.model_loader import Weights
from ggjit.runtime.network import Batch, Layer, Network
from ggjit.weights.mapping import TABLE, Architecture


class _Mixture:
    def __init__(self, weights: Weights, name: str) -> None:
        settings, shape = weights.settings, ExpertShape.read(weights.settings)
        settings.choice("expert_gating_func", SQRT_SOFTPLUS)
        settings.choice("expert_weights_norm", True)
        self.scores = Linear.load(weights, f"{name}.ffn_gate_inp", shape.count, weights.width)
        self.used, self.scale = shape.used, settings.number("expert_weights_scale")
        table = f"{name}.ffn_gate_tid2eid.weight"
        self.hashed = weights.index < settings.count("hash_layer_count", least=0) or table in weights
        if self.hashed:  # each token's experts
            vocab = weights.find(TABLE, None, weights.width).shape[0]
            self.choice = weights.copy(weights.find(table, vocab, shape.used, indices=True))
        else:  # a bias for picking them
            self.choice = weights.vector(f"{name}.exp_probs_b.bias", shape.count)
        weights.pass_over(f"{name}.exp_probs_b_vl.")  # for images
        limit = settings.number("swiglu_clamp_exp")
        gate, shared_gate = (
            partial(ops.swiglu_clamp, limit=x) for x in (limit, settings.number("swiglu_clamp_shexp", limit))
        )
        self.experts = Experts.load(weights, name, shape, gate)
        self.shared = GatedMlp.load(
            weights, name, shared_gate, shape.hidden * settings.count("expert_shared_count"), "_shexp"
        )

    def __call__(self, x: Tensor, tokens: Tensor) -> Tensor:
        scores = ops.sqrt(ops.softplus(self.scores(x)))  # (tokens, experts)
        ids = ops.get_rows(self.choice, tokens) if self.hashed else ops.top_k(scores + self.choice, self.used)
        shares = gather_scores(scores, ids)
        return self.experts(x, ids, shares / (ops.sum_rows(shares) + 1e-20) * self.scale) + self.shared(x)


def load(weights: Weights) -> Network:
    settings, depth = weights.settings, len(weights.split.layers)
    scaled = Rotary.load(weights, settings.count("attention.key_length"), "normal")
    plain = Rotary({key: scaled.options[key] for key in ("n_dims", "mode", "freq_base")})
    scaled = scaled.changed(freq_base=settings.number("attention.compress_rope_freq_base"))
    if "ext_factor" in scaled.options and not settings.get("rope.scaling.yarn_attn_factor"):  # YaRN has no gain here
        scaled = scaled.changed(attn_factor=1 / (1 - 0.1 * math.log(scaled.options["freq_scale"])))
    settings.read.update(f"attention.indexer.{x}" for x in ("head_count", "key_length", "top_k"))  # even if unused

    def layer(weights: Weights, name: str) -> Layer:
        attention, mlp = CompressedAttention.load(weights, name, plain, scaled), _Mixture(weights, name)
        attention_norm, mlp_norm = (rms_norm(weights, f"{name}.{part}_norm") for part in ("attn", "ffn"))
        around_attention, around_mlp = (HyperConnection.load(weights, f"{name}.hc_{part}") for part in ("attn", "ffn"))
        end = HyperConnection.load(weights, "output_hc", writes=False) if weights.index == depth - 1 else None

        def run(x: Tensor, batch: Batch, last: bool) -> Tensor:
            x = x if weights.index else ops.concat([x] * around_mlp.streams, 1)  # (tokens, streams * width)
            x = batch.wanted(around_attention(x, lambda x: attention(attention_norm(x), batch)), last)
            x = around_mlp(x, lambda x: mlp(mlp_norm(x), batch.wanted(batch.tokens[:, None], last)[:, 0]))
            return end(x) if end else x

        return run

    return decoder(weights, layer)


ARCHITECTURE = Architecture("deepseek4", {"DeepseekV4ForCausalLM": "deepseek_v4"}, map_checkpoint)
