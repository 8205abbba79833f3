"""Calibration texts: what a model writes itself, and users' texts and chat logs mixed in."""

import json
import os
from contextlib import nullcontext
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

from quantkit.errors import ArgumentError, FormatError, StorageError
from quantkit.format import open_gguf
from quantkit.quantizer.importance_files import read_importance
from quantkit.quantizer.texts import Texts, writer
from quantkit.quantizer.texts.conversations import Conversations
from quantkit.quantizer.texts.prompts import Chat, all_prompts, prompts_for
from quantkit.quantizer.texts.writing import Author, Writing
from quantkit.runtime.generate.batch import Batch
from quantkit.runtime.options.settings import Settings
from quantkit.runtime.placement.hardware import Memory
from quantkit.text.chunks import Corpus
from quantkit.text.tokenizer import Tokenizer
from tests.commands import run_cli
from tests.embed.models import write_encoder
from tests.quantizer.texts import write_text
from tests.tiny_models import CASES, CHATML, write_llama

SIZE = 128
TEMPLATE = "tokenizer.chat_template"
WEATHER = next(prompts_for(7, False)).opening
CHAT = {"messages": [{"role": "user", "content": "é <|im_end|>"}, {"role": "assistant", "content": "Yes."}]}


@pytest.fixture(autouse=True)
def entries(tmp_path, monkeypatch):
    monkeypatch.setattr("quantkit.quantizer.texts.store.cache_folder", lambda: tmp_path)
    return tmp_path / "texts"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return open_gguf(write_llama(tmp_path_factory.mktemp("model") / "m.gguf", layers=1))


def no_bars(label):
    return nullcontext(lambda *_: None)


def chunks(file, limit, sources=("auto",), size=SIZE, threads=1, most=None, **options):
    texts, settings = Texts(sources, **options), Settings(threads=threads)
    found = texts.chunks(file, settings, size, limit, no_bars, most)
    assert texts.outline(file, settings, size, limit, most).shape == found.shape
    return found


def with_template(path, template):
    return open_gguf(write_llama(path, layers=1, metadata={TEMPLATE: template}))


def write_log(path, *lines):
    path.write_text("".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines), "utf-8")
    return path


def test_a_chunk_is_the_same_however_it_is_written(model, entries, monkeypatch):
    whole = chunks(model, 5)
    assert (whole.shape, whole.dtype, len(np.unique(whole, axis=0))) == ((5, SIZE), np.int32, 5)
    assert [path.suffix for path in entries.iterdir() if path.suffix != ".lock"] == [".npz"]
    next(entries.glob("*.npz")).unlink()
    monkeypatch.setattr(writer, "_CACHE_BYTES", 1)  # one at a time
    np.testing.assert_array_equal(chunks(model, 2, threads=2), whole[:2])
    np.testing.assert_array_equal(chunks(model, 5), whole)


def test_the_cache_serves_a_copy_but_no_other_model_and_is_repaired(model, entries, tmp_path, monkeypatch):
    whole = chunks(model, 2)
    (entry,) = entries.glob("*.npz")
    with monkeypatch.context() as patch:
        patch.delattr(Batch, "step")
        np.testing.assert_array_equal(chunks(open_gguf(write_llama(tmp_path / "c", layers=1)), 1), whole[:1])
    good = entry.read_bytes()
    place = good.index(whole.tobytes())
    (killed := entries / "killed.scratch").mkdir()
    for damaged in (good[:place], good[:place] + b"\xff" + good[place + 1 :]):
        entry.write_bytes(damaged)
        np.testing.assert_array_equal(chunks(model, 2), whole)
    assert not killed.exists()
    assert (chunks(open_gguf(write_llama(tmp_path / "o", layers=1, seed=1)), 1) != whole[0]).any()
    assert (chunks(model, 1, held_out=True) != whole[0]).any()


def test_a_model_that_memory_cannot_hold_is_copied_in_fewer_bits(model, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(writer, "_CACHE_BYTES", 0)
    for room, name, warns in ((10**7, "Q8_0", False), (8 * 10**5, "Q4_0", False), (10**5, "Q4_0", True)):
        monkeypatch.setattr(writer, "host_memory", lambda _, room=room: Memory("cpu", room))
        with writer.quick_copy(model, Settings(), tmp_path / name, no_bars) as copy:
            assert (copy.tensors["blk.0.ffn_up.weight"].type, "very slow" in caplog.text) == (name, warns)


def test_a_cache_that_cannot_be_written(model, entries):
    entries.touch()
    with pytest.raises(StorageError, match="set QUANTKIT_CACHE"):
        chunks(model, 1)


def test_the_usual_chunks_start_from_different_prompts_and_none_that_is_held_out():
    assert len({repr(next(prompts_for(number, False))) for number in range(64)}) == 64
    assert not set(all_prompts(True)) & set(all_prompts(False))
    for held_out in (False, True):
        assert [isinstance(next(prompts_for(n, held_out)), Chat) for n in range(16)].count(True) == 7


def scripted(file, number, reply, size=1024):
    """The chunk of a model that says the same over and over, as far as it is allowed to."""
    job = Writing(author := Author(file, Tokenizer(file), size, 4096, False), number)
    tokens, place = author.tokenizer.encode(reply), 0
    while not job.is_over:
        logits = np.zeros(512, np.float32)
        logits[tokens[place % len(tokens)]], logits[ord("x")] = 99, 50
        job.take(logits)
        job.wanted, place = job.wanted + 1, place + 1
        assert job.is_over or job.wanted == len(job.tokens) - 1
    return author.tokenizer.decode(job.chunk, special=True)


def test_a_chat_goes_on_in_turns_without_its_boilerplate(tmp_path):
    file = with_template(tmp_path / "m", "Boilerplate of {{ strftime_now('%Y-%m-%d') }}. " + CHATML)
    start, middle = (scripted(file, number, "Yes.<|im_end|>") for number in (9, 1))
    assert start.startswith("Boilerplate of 2025-06-12. <|im_start|>user\nWrite a Python")
    assert "Yes.<|im_end|>\n<|im_start|>user\nWhat is its complexity?<|im_end|>\n<|im_start|>as" in start
    assert (start.count("Boilerplate"), middle.count("Boilerplate")) == (1, 0)
    assert not middle.startswith("<|im_start|>")


def test_a_long_system_prompt_is_left_out_and_a_refused_opening_is_simplified(tmp_path):
    fussy = "{{ raise_exception('No') if 'assistant' in messages | map(attribute='role') }}"
    file = with_template(tmp_path / "m", "Boilerplate. " * 200 + fussy + CHATML)
    assert "Boilerplate" not in scripted(file, 9, "Yes.<|im_end|>", 256)
    assert "And in Seville?" in scripted(file, 7, "Yes.<|im_end|>", 256)


def test_a_document_that_loops_gives_way_to_the_next(model):
    text = scripted(model, 0, "again <|im_start|>and <|im_end|>")
    assert all(opening in text for opening in islice(prompts_for(0, False), 2))
    assert "<|" not in text
    assert "again" in text


def test_recurrent_state_and_no_template(tmp_path):
    file = open_gguf(CASES["lfm2"].write(tmp_path / "m.gguf", metadata={TEMPLATE: None}))
    settings = Settings(backend="reference")
    text = Tokenizer(file).decode(Texts(["auto"]).chunks(file, settings, 96, 2, no_bars)[1].tolist())
    assert "wrong?\n\nAssistant:" in text


def test_an_encoder_reads_the_prompts(tmp_path):
    file = open_gguf(write_encoder(tmp_path / "m.gguf"))
    found, tokenizer = chunks(file, 20, size=32), Tokenizer(file)
    assert len(np.unique(found, axis=0)) == 20
    assert {(row[0], row[-1]) for row in found} == {(tokenizer.bos_id, tokenizer.eos_id)}


@pytest.mark.parametrize(
    ("template", "parts"),
    [
        ("{{ tools | tojson }}{{ messages | tojson }}", ['"role": "tool"', '"arguments": {"city": "Oslo"}']),
        (
            "{{ tools }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}"
            "{{ 'Call ' + c.function.arguments }}{% endfor %}{% endfor %}",
            ['Call {"city": "Oslo"}'],
        ),
        ("Tools {{ tools }}" + CHATML, ["Tools [{", 'assistant\n{"name": "get_weather"', 'tool\n{"temp']),
        (CHATML, ["system\nTo use one", 'assistant\n{"name": "get_weather"', 'user\n{"temperature_c"']),
        ("{{ raise_exception('No') if messages[0].role != 'user' }}" + CHATML, ["user\nTo use one"]),
    ],
)
def test_tools_take_a_form_that_the_template_shows(tmp_path, template, parts):
    tokenizer = Tokenizer(file := with_template(tmp_path / "m", template))
    text = tokenizer.decode(Conversations(file, tokenizer).encode(WEATHER), special=True)
    assert [part for part in [*parts, "forecast for a city", "snow"] if part not in text] == []


def test_published_templates_show_tools_and_go_on_in_turns(tmp_path):
    if not (folder := os.environ.get("QUANTKIT_LLAMA_CPP_MODELS")):
        pytest.skip("QUANTKIT_LLAMA_CPP_MODELS does not name the models folder of llama.cpp's source")
    for path in sorted(Path(folder, "templates").glob("*.jinja"))[::8]:
        tokenizer = Tokenizer(file := with_template(tmp_path / path.name, path.read_text("utf-8")))
        conversations = Conversations(file, tokenizer)
        text = tokenizer.decode(conversations.encode(WEATHER, reply=True))
        assert all(part in text for part in ("forecast for a city", "get_weather", "snow")), path.name
        assert "Why?" in tokenizer.decode(conversations.next_turn("Why?", True)), path.name


def test_one_plain_file_is_cut_as_llama_cpp_cuts_it(model, tmp_path):
    path = write_text(tmp_path / "auto")
    want = Corpus(path).chunks(Tokenizer(model), 32)
    np.testing.assert_array_equal(chunks(model, None, [path], 32), want)
    np.testing.assert_array_equal(chunks(model, 3, [path], 32, most=2), want[:3])
    np.testing.assert_array_equal(chunks(model, None, [path], 32, most=2), want[[0, len(want) // 2]])


def test_sources_take_turns_and_the_model_makes_up_for_short_ones(model, tmp_path, caplog):
    text, log = write_text(tmp_path / "t.txt", 70), write_log(tmp_path / "c.jsonl", *[CHAT] * 5)
    own, plain, chat = chunks(model, 3), chunks(model, None, [text]), chunks(model, None, [log])
    mixed = chunks(model, 6, [text, "AUTO", str(log), text])
    np.testing.assert_array_equal(mixed, [plain[0], own[0], chat[0], plain[1], own[1], own[2]])
    assert "fills only" not in caplog.text
    assert len(chunks(model, 6, [text, log])) == 3
    assert "fills only 3 of the 6" in caplog.text
    with pytest.raises(ArgumentError, match=r"none for c\.jsonl"):
        chunks(model, 1, [text, log])


def test_a_log_is_put_in_the_template_whatever_saved_it(model, tmp_path):
    call = {"function": {"name": "f", "arguments": '{"x": 1}'}}
    used = {"messages": [{"role": "assistant", "tool_calls": [call]}], "tools": '[{"name": "f"}]'}
    clean = write_log(tmp_path / "c.jsonl", CHAT, used, {"text": "One\u2028line."})
    tokens, tokenizer = chunks(model, None, [clean], 1).reshape(-1).tolist(), Tokenizer(model)
    text = tokenizer.decode(tokens, special=True)
    assert "<|im_start|>user\né <|im_end|><|im_end|>\n<|im_start|>assistant\nYes.<|im_end|>\n" in text
    assert all(part in text for part in ('{"name": "f", "arguments": {"x": 1}}', "One\u2028line."))
    assert tokens.count(tokenizer.eos_id) == 4  # the user's is only text
    for encoding in ("utf-8-sig", "utf-16"):
        (saved := tmp_path / "C.TXT").write_text(clean.read_text("utf-8") + "\n", encoding, newline="\r\n")
        assert chunks(model, None, [saved], 1).reshape(-1).tolist() == tokens


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"messages": [', "it is not JSON"),
        ('{"conversations": []}', "it has neither"),
        ('{"messages": [{"content": "Hi"}]}', 'needs a "role"'),
        ('{"messages": [{"role": "user", "content": "Hi"}], "tools": [1]}', "`tools` is not a list"),
        ('{"text": "\\ud800"}', "surrogates"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    (path := tmp_path / "c.jsonl").write_text(f'{{"text": "Hi"}}\n\n{line}\n')
    with pytest.raises(FormatError, match=f"c.jsonl, line 3: .*{cause}"):
        Texts([path])


def test_imatrix_needs_no_text_and_takes_several(model, tmp_path):
    text, output = write_text(tmp_path / "t.txt"), tmp_path / "i.gguf"
    for sources, names in [((), ()), (("-f", "auto", "--calibration", text), ("t.txt",))]:
        result = run_cli("imatrix", model.path, "-o", output, "-c", SIZE, "--chunks", 2, *sources)
        assert result.exit_code == 0, result.stderr
        assert read_importance(output).datasets == ("auto (model-written)", *names)
