import numpy as np
import pytest
from openai.types import Completion
from support import tiny
from support.serving import strictly

pytestmark = pytest.mark.xdist_group("server")

PATH = "/v1/completions"
NAMED = tiny.IDS[:8]


def test_ids_continue_as_in_transformers(served):
    body = {"prompt": NAMED, "temperature": 0, "ignore_eos": True}
    answer = strictly(Completion, served.http.post(PATH, json=body).json())
    tokenizer = served.model.tokenizer
    expected = [token for token in tiny.reference("untied")["greedy"] if token < len(tokenizer)]
    assert answer.choices[0].text == tokenizer.decode(expected)
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (8, 16)


def test_each_form_of_prompt(served):
    texts = ["Hello world", "the end"]
    ids = [served.model.tokenizer.encode(text) for text in texts]
    alone = [served.complete(text, temperature=0).choices[0].text for text in texts]
    assert alone[0] != alone[1]
    for prompts in (texts, ids):
        answer = served.complete(prompts, temperature=0, n=2, echo=True)
        assert [each.index for each in answer.choices] == [0, 1, 2, 3]
        assert [each.text for each in answer.choices] == [texts[at] + alone[at] for at in (0, 0, 1, 1)]
        assert answer.usage.prompt_tokens == sum(map(len, ids))


@pytest.mark.parametrize("alternatives", [0, 2])
def test_an_echoed_prompts_logprobs_are_transformers(served, alternatives):
    ids, known = tiny.IDS, tiny.reference("untied")
    places = [at for at in range(1, len(ids)) if ids[at] in tiny.COLUMNS]
    assert places
    scores = served.complete(ids, echo=True, logprobs=alternatives, max_tokens=0).choices[0].logprobs
    assert (len(scores.tokens), scores.token_logprobs[0], scores.top_logprobs[0]) == (len(ids), None, None)
    expected = [known["logits"][at - 1, tiny.COLUMNS.index(ids[at])] - known["logsumexp"][at - 1] for at in places]
    np.testing.assert_allclose([scores.token_logprobs[at] for at in places], expected, atol=0.01)
    for at in range(1, len(ids)):
        top = scores.top_logprobs[at]
        assert top[scores.tokens[at]] == scores.token_logprobs[at]
        assert alternatives <= len(top) <= alternatives + 1
        if alternatives and (best := known["argmax"][at - 1]) in tiny.COLUMNS:
            peak = known["logits"][at - 1, tiny.COLUMNS.index(best)] - known["logsumexp"][at - 1]
            assert max(top.values()) == pytest.approx(peak, abs=0.01)


def test_offsets_count_characters(endless):
    (choice,) = endless.complete("Hello é\n", echo=True, logprobs=1, max_tokens=2).choices
    assert choice.text == "Hello é\nab"
    assert choice.logprobs.tokens == ["Hello", " ", "bytes:\\xc3", "bytes:\\xa9", "\n", "a", "b"]
    assert choice.logprobs.text_offset == [0, 5, 6, 6, 7, 8, 9]
    body = {"prompt": "Hello é\n", "logprobs": 1, "max_tokens": 2}
    assert strictly(Completion, endless.http.post(PATH, json=body).json()).choices[0].logprobs.text_offset == [8, 9]


def test_a_stream_adds_up_to_the_whole_answer(served):
    options = {"echo": True, "logprobs": 2, "seed": 3, "max_tokens": 8}
    whole = served.complete(["Hello", "the"], **options)
    *chunks, last = served.complete(["Hello", "the"], stream=True, stream_options={"include_usage": True}, **options)
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    for choice in whole.choices:
        own = [each for chunk in chunks for each in chunk.choices if each.index == choice.index]
        assert "".join(each.text for each in own) == choice.text
        assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        for column, values in choice.logprobs:
            assert [value for each in own for value in getattr(each.logprobs, column)] == values


def test_an_answer_that_ends_at_once_has_the_end_tokens_row(served):
    eos = served.model.tokenizer.eos
    body = {"prompt": NAMED, "echo": True, "logprobs": 0, "max_tokens": 1, "logit_bias": {eos: 100}}
    (whole,) = served.http.post(PATH, json=body).json()["choices"]
    streamed = [row for each in served.events(PATH, **body) for row in each["choices"][0]["logprobs"]["token_logprobs"]]
    assert (whole["logprobs"]["token_logprobs"], whole["finish_reason"]) == (streamed, "stop")
    np.testing.assert_allclose(streamed[1:], served.model.log_probs([*NAMED, eos]), atol=1e-4)
