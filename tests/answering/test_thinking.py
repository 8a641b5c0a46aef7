"""Thinking is kept apart from the answer, and each kind of template is asked in its own way."""

import datetime
import functools
import itertools

import openai
import pytest

import retro
from retro import Engine, RetroError, SamplingParams
from retro.answering.form import QuestionForm, assistant, user
from retro.corpus.inputs import open_material
from retro.datasets import questions
from retro.tokenizer.thinking import ReplySplitter, Thinking
from tests.answering.thinkers import ALTERNATING, DATED, OPENED, PLAIN, SWITCHED, save_thinker
from tests.helpers import run_command
from tests.inference.engines import force_output
from tests.server.servers import client_of, serving

QUESTION, FACT = "abc ba?", "abc ba heron."
REPLY = "<think>\nabc?\nba < da\n</think>\n\nheron</s>"
THOUGHT = "abc?\nba < da"


@pytest.fixture(scope="module")
def db(database, tmp_path_factory):
    texts = {"fact": FACT, "other": "def da stork."}
    return retro.prepare(texts, tmp_path_factory.mktemp("facts") / "db", database.path)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda *kind: save_thinker(tmp_path_factory.mktemp("thinker"), *kind))


@pytest.fixture(scope="module")
def engine_of(folder_of, db):
    return functools.cache(lambda *kind: Engine(folder_of(*kind), db, precision="32"))


@pytest.fixture
def says(monkeypatch):
    """Script the next reply of an engine's model."""

    def script(engine, text):
        force_output(monkeypatch, engine.tokenizer.encode_prompt(text))
        return engine

    return script


def prompt_of(engine, messages, think=None):
    tokens = engine._core.asker().form.prompt(messages, [], think)
    return engine.tokenizer.decode_plain(tokens)


@pytest.mark.parametrize(
    ("state", "reply", "expected"),
    [
        (Thinking.POSSIBLE, "\n<think>\na </b\n</think>\n\nc \n", ("a </b", "c \n")),
        (Thinking.POSSIBLE, " a <think>b</think>", ("", " a <think>b</think>")),
        (Thinking.POSSIBLE, "<thin air", ("", "<thin air")),
        (Thinking.CLOSED, "<think>\n\n</think>\na</think>", ("", "a</think>")),
        (Thinking.OPEN, "a<</think>b", ("a<", "b")),
        (Thinking.OPEN, "a\n</thi", ("a\n</thi", "")),
        (Thinking.NEVER, "<think>a</think>b", ("", "<think>a</think>b")),
    ],
)
def test_a_reply_is_split_alike_wherever_its_parts_end(state, reply, expected):
    for first, second in itertools.combinations_with_replacement(range(len(reply) + 1), 2):
        splitter = ReplySplitter(state)
        parts = [splitter.add(reply[:first]), splitter.add(reply[first:second])]
        parts.append(splitter.add(reply[second:], is_last=True))
        assert tuple(map("".join, zip(*parts, strict=True))) == expected


@pytest.mark.parametrize(
    ("kind", "think"),
    [
        ((SWITCHED,), True),
        ((SWITCHED, "special"), True),
        ((OPENED, "spelt"), None),
        ((PLAIN,), None),
    ],
)
def test_thinking_is_kept_apart_and_holds_no_stop_string(engine_of, says, kind, think):
    engine, reply = engine_of(*kind), REPLY.removeprefix("<think>\n" if OPENED in kind else "")
    answer = says(engine, reply).ask(QUESTION, think=think)
    assert (answer.thinking, answer.text, len(answer.citations)) == (THOUGHT, "heron", 1)
    params = SamplingParams(stop=["\n", "da", "on"], ignore_eos=True)
    parts = list(says(engine, reply).stream_answer(QUESTION, params=params, think=think))
    assert "".join(x.thinking for x in parts) == THOUGHT
    assert ("".join(x.text for x in parts), parts[-1].finish_reason) == ("her", "stop")
    assert says(engine, reply).generate(["abc"])[0].text == reply.removesuffix("</s>")


def test_only_the_answer_is_cited(engine_of, says):
    answer = says(engine_of(SWITCHED), f"<think>{FACT}</think>zq</s>").ask(QUESTION, think=True)
    assert (answer.text, answer.citations) == ("zq", [])


def test_a_model_without_thinking_keeps_the_tags_and_refuses_the_switch(engine_of, says):
    engine = says(engine_of(PLAIN, "spelt"), REPLY)
    assert engine.ask(QUESTION, think=False).text == REPLY.removesuffix("</s>")
    for think, message in ((True, "no way to switch thinking on"), ("no", "True, False or None")):
        with pytest.raises(RetroError, match=message):
            engine.ask(QUESTION, think=think)


@pytest.mark.parametrize(
    ("template", "think", "end", "limit"),
    [
        (SWITCHED, None, "<think>\n\n</think>\n\n", 256),
        (SWITCHED, True, "", 4352),
        (OPENED, None, "<think>\n", 4352),
        (OPENED, False, "<think>\n\n</think>\n\n", 256),
        (PLAIN, False, "<think>\n\n</think>\n\n", 256),
    ],
)
def test_the_prompt_and_the_default_limit_follow_the_switch(engine_of, template, think, end, limit):
    engine = engine_of(template)
    assert prompt_of(engine, [user("a")], think) == f"<s>user\na</s>\n<s>assistant\n{end}"
    assert engine.answer_params(think).max_new_tokens == limit


def test_the_default_limit_fits_a_small_cache(folder_of, says):
    engine = says(Engine(folder_of(SWITCHED), cache_tokens=512), REPLY)
    assert engine.ask(QUESTION, think=True).text == "heron"


@pytest.mark.parametrize("tags", ["added", "special"])
def test_an_earlier_turn_s_thinking_is_left_out(engine_of, tags):
    engine = engine_of(SWITCHED, tags)
    said = assistant("<think>x</think>\nb") | {"reasoning_content": "x"}
    plain = prompt_of(engine, [user("a"), assistant("b"), user("c")])
    assert prompt_of(engine, [user("a"), said, user("c")]) == plain


def test_the_command_prints_thinking_apart_and_explains_a_missing_answer(
    engine_of, folder_of, db, says
):
    def ask(*options):
        says(engine_of(SWITCHED), REPLY)
        return run_command("ask", folder_of(SWITCHED), "--db", db.path, QUESTION, *options)

    shown = ask("--think")
    assert shown.stdout.startswith("heron\n\n[1] fact")
    assert f"Thinking: {THOUGHT}\n\n" in shown.stderr
    cut = ask("--think", "--max-new-tokens", 4, "--json")
    assert (cut.json()["text"], cut.json()["citations"]) == ("", [])
    assert THOUGHT.startswith(cut.json()["thinking"])
    assert "ran out while the model was thinking" in cut.stderr


def test_the_chat_route_has_the_fields_of_vllm(engine_of, says):
    engine, on = engine_of(SWITCHED), {"chat_template_kwargs": {"enable_thinking": True}}
    with serving(engine.model, engine.db) as url, client_of(url) as http:
        create = openai.OpenAI(base_url=f"{url}/v1", api_key="none").chat.completions.create
        body = {"model": "any", "messages": [user(QUESTION)], "extra_body": on}
        says(engine, REPLY)
        message = create(**body).choices[0].message
        assert (message.reasoning, message.reasoning_content) == (THOUGHT, THOUGHT)
        assert message.content == "heron"
        says(engine, REPLY)
        deltas = [x.choices[0].delta for x in create(**body, stream=True)]
        assert "".join(getattr(x, "reasoning", "") for x in deltas) == THOUGHT
        assert "".join(x.content for x in deltas) == "heron"
        says(engine, "<think>" + "zq " * 99)  # long enough to be formatted in slices
        (cut,) = create(**body, max_tokens=140, logprobs=True).choices
        assert (cut.message.content, cut.finish_reason) == ("", "length")
        assert cut.message.reasoning.startswith("zq zq")

        def post(**fields):
            messages = [user("a"), message.model_dump(), user("c")]
            asked = {"messages": messages, "max_tokens": 0, "echo": True} | fields
            return http.post("/v1/chat/completions", json=asked).json()

        def thinks(**fields):
            return "</think>" not in post(**fields)["choices"][0]["message"]["content"]

        assert [thinks(), thinks(reasoning_effort="none")] == [False, False]
        assert all([thinks(**on), thinks(reasoning_effort="low"), thinks(**on, contexts=[], k=0)])
        assert "disagree" in post(**on, reasoning={"effort": "none"})["error"]["message"]
        assert post(chat_template_kwargs={"other": 1})["error"]["param"] == "chat_template_kwargs"


def test_scoring_gives_thinking_room_and_looks_only_at_the_answer(
    engine_of, folder_of, db, monkeypatch
):
    reply = engine_of(OPENED).tokenizer.encode_prompt("stork " * 20 + "</think>heron</s>")
    chat_batch = Engine.chat_batch

    def scripted(*arguments, **options):
        force_output(monkeypatch, reply)
        return chat_batch(*arguments, **options)

    monkeypatch.setattr(Engine, "chat_batch", scripted)
    records = [{"question": QUESTION, "answer": x} for x in ("heron", "stork")]
    scores = retro.evaluate(folder_of(OPENED), db, records)
    assert (len(reply) > 64, scores.ask.exact_match, scores.ask.contained) == (True, 0.5, 0.5)


@pytest.mark.parametrize(
    ("template", "target"),
    [(SWITCHED, "heron</s>"), (OPENED, "\n</think>\n\nheron</s>"), (ALTERNATING, "heron<over>")],
)
def test_fine_tuning_uses_the_prompts_that_are_asked(engine_of, db, template, target):
    engine = engine_of(template)
    records = [{"question": QUESTION, "answer": "heron"}] * 2
    config, tokenizer = engine.model.config, engine.tokenizer
    data = questions.QuestionDataset(open_material(records), config, tokenizer, db)
    (reading,) = engine._read([[user(QUESTION)]], None, {})
    tokens, is_target, _ = data.example(0)
    assert tokens[: is_target.argmax()].tolist() == reading.prompt.tokens
    assert tokenizer.decode_plain(tokens[is_target].tolist()) * len(data) == target * 2


def test_only_fine_tuning_has_a_fixed_date(engine_of, db):
    engine = engine_of(DATED)
    config, tokenizer = engine.model.config, engine.tokenizer
    records = open_material([{"question": QUESTION, "answer": "heron"}])
    trained = questions.QuestionDataset(records, config, tokenizer, db).example(0).tokens
    assert tokenizer.decode(trained).startswith("15 January 2026<s>")
    days = [datetime.date.today()]
    asked = tokenizer.decode(QuestionForm(config, tokenizer).prompt([user("a")], []))
    days.append(datetime.date.today())
    assert asked.startswith(tuple(f"{day:%d %B %Y}" for day in days))


def test_turns_are_joined_for_a_template_that_needs_them_to_alternate(engine_of):
    engine, system = engine_of(ALTERNATING), {"role": "system", "content": "s"}
    assert prompt_of(engine, [system, user("a"), user("b")]) == "<s>s\n\na\n\nb<over><s>"
    assert prompt_of(engine, [assistant("a"), user("b")]) == "<s><over><s>a<over><s>b<over><s>"


def test_a_system_message_reaches_a_model_whose_template_would_drop_it(engine_of):
    engine = engine_of(PLAIN.replace("in messages", "in messages if x.role != 'system'"))
    messages = [{"role": "system", "content": "s"}, user("a")]
    assert prompt_of(engine, messages) == "<s>user\ns\n\na</s>\n<s>assistant\n"


def test_the_template_s_end_of_turn_ends_an_answer_but_no_raw_completion(engine_of, says):
    engine, reply = engine_of(ALTERNATING), "heron<over>abc</s>"
    answer = says(engine, reply).ask(QUESTION)
    assert (answer.text, answer.finish_reason) == ("heron", "stop")
    assert says(engine, reply).generate(["abc"])[0].text == "heron<over>abc"
