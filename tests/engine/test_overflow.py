"""Keys and values past f16's range. Each model here computes what it did before one channel was scaled up."""

import numpy as np
import pytest
from support import drafts, tiny, variants
from support.edited import Edited, assert_follows
from support.variants import TOLERANCE, error

import ggjit as gg

IDS = np.random.RandomState(3).randint(3, tiny.VOCAB, 600).tolist()
OPTIONS = {"seed": 1, "ignore_eos": True, "logprobs": 0}
HUGE, RARE = 1e8, 2  # a token that IDS lacks
pytestmark = pytest.mark.xdist_group("models")


def outlier(folder, kind, **settings):
    edited = Edited.of(folder, context_length=1024, **settings)
    arrays = edited.arrays
    if kind == "values":
        arrays["blk.1.attn_v.weight"][3] *= HUGE
        arrays["blk.1.attn_output.weight"][:, [3, 35]] /= HUGE
    elif kind == "keys":
        arrays["blk.0.attn_k.weight"][:2] *= HUGE
        arrays["blk.0.attn_q.weight"][[0, 1, 32, 33]] /= HUGE
    else:  # one token's key alone, which would score minus infinity and be left out
        arrays["token_embd.weight"][:, :2] = 0, 0.3
        arrays["token_embd.weight"][RARE, 0] = 0.3
        arrays["blk.0.attn_k.weight"][30:32] = arrays["blk.0.attn_q.weight"][[30, 31, 62, 63]] = 0
        arrays["blk.0.attn_k.weight"][30, 0] = 2e5
        arrays["blk.0.attn_q.weight"][[30, 62], 1] = -1e-6
    return edited


kinds = pytest.mark.parametrize(
    ("kind", "cache_type"),
    [("values", "f16"), ("keys", "q8_0"), ("keys", "q4_0"), ("values", "q4_0"), ("one key", "f16")],
)


@kinds
def test_logits(tmp_path, kind, cache_type):
    check_logits(tmp_path, kind, cache_type=cache_type)


@kinds
@pytest.mark.exhaustive
@pytest.mark.slow
def test_logits_on_a_gpu(tmp_path, gpu, kind, cache_type):
    check_logits(tmp_path, kind, cache_type=cache_type, device=gpu)


def check_logits(folder, kind, **options):
    edited, ids = outlier(folder, kind), [*IDS[:9], RARE, *IDS[9:12]]
    assert error(edited.load(**options).logits(ids), edited.logits(ids)) < 1e-4


@pytest.mark.parametrize(("cache_type", "settings"), [("q8_0", {}), ("f16", {"attention.causal": False})])
def test_embeddings_and_states(tmp_path, cache_type, settings):
    edited, texts = outlier(tmp_path, "values", **settings), [IDS[:40], IDS[5:9]]
    model = edited.load(cache_type=cache_type)
    expected = [edited.logits(text, states=True) for text in texts]
    assert error(model.embed(texts, False, pooling="mean"), np.stack([each.mean(0) for each in expected])) < 1e-4
    assert error(model.hidden_states(texts[0])[-1], expected[0]) < 1e-4


def test_an_overflow_in_a_later_pass_gives_each_row_once(tmp_path):
    edited, ids = outlier(tmp_path, "one key"), [*IDS[:590], RARE, *IDS[590:]]
    assert error(edited.load().logits(ids), edited.logits(ids)) < TOLERANCE


@pytest.mark.parametrize("logprobs", [0, None])
def test_answers_under_way_go_on_with_the_same_random_numbers(tmp_path, logprobs):
    edited, prompts = outlier(tmp_path, "one key"), [IDS[:20], [*IDS[:9], RARE, 7]]
    model, options = edited.load(), OPTIONS | {"logprobs": logprobs}
    first, narrow = model.stream(prompts[0], 8, **options), model.stats().cache_bytes
    next(first.deltas())
    assert model.stats().cache_bytes == narrow
    answers = [model.generate(prompts[1], 8, **options), first.finish()][::-1]
    assert model.stats().cache_bytes == 2 * narrow
    expected = edited.load(cache_type="f32").generate_many(prompts, 8, **OPTIONS)
    assert [each.tokens for each in answers] == [each.tokens for each in expected]
    for prompt, answer in zip(prompts, expected if logprobs is None else answers, strict=True):
        assert_follows(answer, prompt, edited.logits, 0.01)


def test_a_cache_of_latents(tmp_path):
    edited = Edited.of(tmp_path, "deepseek-v3")
    edited.arrays["blk.0.attn_kv_a_norm.weight"] *= HUGE
    for part in "kv":
        edited.arrays[f"blk.0.attn_{part}_b.weight"] /= HUGE
    logits = edited.load().logits(variants.IDS)
    assert error(variants.sample(logits), variants.reference("deepseek-v3")["logits"]) < TOLERANCE


@pytest.mark.parametrize(("matrices", "tolerance"), [("f16", TOLERANCE), ("q8_0", 0.05)])
def test_activations_are_never_rounded_to_f16(tmp_path, matrices, tolerance):
    edited = Edited.of(tmp_path)
    edited.arrays["blk.0.ffn_norm.weight"] *= 1e5
    model = edited.load(matrices)
    narrow = model.stats().cache_bytes
    assert error(model.logits(IDS[:9]), edited.logits(IDS[:9])) < tolerance
    assert model.stats().cache_bytes == narrow


def test_what_f32_cannot_mend_is_an_error(tmp_path):
    edited = Edited.of(tmp_path)
    edited.arrays["blk.1.attn_k.weight"][3, 3] = np.nan
    model, ids = edited.load(), IDS[:9]
    for call in (model.generate, model.logits, model.log_probs, lambda ids: model.embed([ids], pooling="last")):
        with pytest.raises(gg.FormatError, match="not finite"):
            call(ids)


def test_a_draft_model_widens_its_own_cache(tmp_path, monkeypatch):
    drafts.fake_clock(monkeypatch)
    edited = outlier(tmp_path, "values")
    edited.arrays["output_norm.weight"] *= 10  # sure enough of itself to guess
    model = edited.load(draft=tmp_path / "f32.gguf")
    assert_follows(model.generate(IDS[:9], 8, temperature=0, **OPTIONS), IDS[:9], edited.logits, 0.01)
    assert model.stats().accepted_tokens


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", variants.everything())
def test_no_architecture_hides_an_overflow(tmp_path, name):
    """Routers, sinks, recurrences and soft caps all come between a NaN in the cache and the results."""
    edited = Edited.of(tmp_path, name)
    for key, array in edited.arrays.items():
        if key.endswith(("attn_v.weight", "attn_qkv.weight", "attn_kv_a_norm.weight")):
            array[-1] *= HUGE
    model, wide = edited.load(), edited.load(cache_type="f32")
    np.testing.assert_array_equal(model.hidden_states(IDS[:9], -1), wide.hidden_states(IDS[:9], -1))
    if not variants.everything()[name].encoder:
        assert model.generate(IDS[:9], 3, **OPTIONS).logprobs == wide.generate(IDS[:9], 3, **OPTIONS).logprobs
