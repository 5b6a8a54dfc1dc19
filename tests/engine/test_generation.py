import copy
import dataclasses
import inspect
import typing

import pydantic
import pytest
from support import scripted, tiny

import ggjit as gg
from ggjit.engine.options import GENERATION_OPTIONS, ChatOptions, Options
from ggjit.sampling.options import Sampling

ASK = [{"role": "user", "content": "Where?"}]


class City(pydantic.BaseModel):
    name: typing.Literal["New York"]
    capital: bool


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with gg.load(tiny.build(tmp_path_factory.mktemp("random"), config=scripted.LONG), device="cpu", threads=1) as model:
        yield model


@pytest.fixture(scope="module")
def paris(tmp_path_factory):
    return scripted.build(tmp_path_factory.mktemp("models") / "paris", "Paris.")


def test_the_keywords_are_those_of_sampling_with_their_types():
    fields, kinds = dataclasses.fields(Sampling), typing.get_type_hints(Sampling)
    declared = {name: kind for name, kind in Options.__annotations__.items() if name not in ("lora", "control_vectors")}
    assert declared == {each.name: kinds[each.name] | None for each in fields if each.kw_only}
    assert GENERATION_OPTIONS.issuperset(each.name for each in fields)
    for method in (gg.Model.generate, gg.Model.generate_many, gg.Model.stream, gg.Model.chat):
        assert GENERATION_OPTIONS.issubset(inspect.signature(method).parameters)


def test_each_overload_has_every_keyword_of_chat():
    _, *taken, _ = inspect.signature(gg.Model.chat).parameters
    overloads = typing.get_overloads(gg.Model.chat)
    assert len(overloads) == 3
    for each in overloads:
        named = list(inspect.signature(each).parameters)[1:-1]
        assert named == taken[: len(named)]
        assert set(taken[len(named) :]) <= ChatOptions.__annotations__.keys()


@pytest.mark.parametrize(("wrong", "meant"), [("temprature", "temperature"), ("max_new_tokens", "max_tokens")])
def test_a_misspelt_keyword_is_named_with_its_correction(model, wrong, meant):
    for call, prompt in [(model.generate, "a"), (model.chat, ASK), (model.generate_many, [ASK])]:
        with pytest.raises(TypeError, match=f"'{wrong}'.*did you mean '{meant}'") as caught:
            call(prompt, **{wrong: 1})
        assert isinstance(caught.value, gg.ArgumentError)


def test_an_answer_to_a_schema_is_parsed(model):
    answer = model.chat(ASK, json_schema=City, seed=1)
    assert answer.parsed == City.model_validate_json(answer.text) == copy.deepcopy(answer).parsed
    assert "New York" in str(dataclasses.asdict(answer))
    assert model.generate("a", json_schema={"const": [1, None]}).parsed == [1, None]
    assert model.generate_many([ASK, "a"], json_schema=City)[1].parsed.name == "New York"
    begun = [*ASK, {"role": "assistant", "content": '{"name": "New'}]
    assert model.chat(begun, json_schema=City).parsed.name == "New York"
    assert model.chat(ASK, 2).parsed is None


def test_an_answer_that_is_not_whole_or_valid_is_not_parsed(model):
    class Never(City):
        @pydantic.model_validator(mode="after")
        def refuse(self):
            raise ValueError("no such city")

    for answer, message in [
        (model.generate("a", 2, json_schema={"const": 12345}), "cut short by max_tokens"),
        (model.chat(ASK, json_schema=City, stream=True).completion, "not finished"),
        (model.chat(ASK, json_schema=City, stop="York"), "does not fit"),
        (model.chat(ASK, json_schema=Never), "no such city"),
    ]:
        with pytest.raises(gg.FormatError, match=message):
            _ = answer.parsed


def test_generate_many_answers_chats_as_chat_does(model):
    longer, options = (*ASK, {"role": "assistant", "content": "Here"}, *ASK), {"seed": 3, "ignore_eos": True}
    alone = [model.chat(ASK, 6, **options), model.generate("Where?", 6, **options), model.chat(longer, 6, **options)]
    together = model.generate_many(iter([ASK, "Where?", longer]), 6, **options)
    assert [(each.prompt_tokens, each.tokens) for each in together] == [(a.prompt_tokens, a.tokens) for a in alone]

    tools = [{"type": "function", "function": {"name": "go", "parameters": {"type": "object", "properties": {}}}}]
    for answer in model.generate_many([ASK, longer], tools=tools, tool_choice=tools[0], json_schema=None, seed=1):
        assert [call.name for call in answer.tool_calls] == ["go"]
    for prompts, options, message in [
        (ASK, {}, "prompt 0: .* a list of chats"),
        ([ASK, "a"], {"tools": tools}, "prompt 1: there is no option 'tools'"),
        ([ASK], {"top_p": 2}, "^top_p"),
        ([ASK], {"stream": True}, "does not stream"),
    ]:
        with pytest.raises(gg.ArgumentError, match=message):
            model.generate_many(prompts, **options)


def test_models_answers_and_streams_print_what_they_are(paris):
    with gg.load(paris, "q8_0", "cpu", 1, 64) as model:
        assert str(model) == "<Model 'paris': llama, q8_0, context 64, on cpu>"
        stream = model.stream("\n", temperature=0)
        assert isinstance(stream, gg.Stream)
        assert (next(stream), str(stream)) == ("P", "<Stream (open), read so far: 'P'>")
        answer = stream.finish()
        assert repr(stream) == "<Stream (finished), read so far: 'Paris.'>"
    assert str(answer) == "Paris."
    counts = f"{answer.prompt_tokens} prompt tokens, 6 new"
    assert repr(answer) == f"<Completion content='Paris.', finish_reason='stop', {counts}>"
    assert repr(model).endswith("closed>")
