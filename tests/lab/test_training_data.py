"""Whatever is given as training data is trained on by its contents, or is refused."""

import json
import sys

import datasets
import numpy as np
import pandas as pd
import pyarrow
import pytest
import torch
import transformers
from adapters import chat, run_cli, training_examples
from checkpoints import EOS, reference_logits

import gemma3n
from gemma3n.lab.tuning import training
from gemma3n.lab.tuning.data import read_records
from gemma3n.text import ChatTemplate

PAIRS = [("Who, pray; comes?", 'A "friend"\nof the café'), ("007", "NA")]
CHATS = [chat(*pair) for pair in PAIRS]
ROWS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
ONE_STEP = {"steps": 1, "progress": False}


def contents(data):
    return [record.content for record in read_records(data)]


def examples(lm, data, length=512, special=None):
    return [(ids.tolist(), scored.tolist()) for ids, scored in training_examples(lm, data, length, special)]


def sharegpt(messages):
    names = {"user": "human", "assistant": "gpt"}
    return [{"from": names[message["role"]], "value": message["content"]} for message in messages]


LAYOUTS = {
    "prompt": ROWS,
    "messages": [{"messages": messages} for messages in CHATS],
    "parts": [{"messages": chat([{"type": "text", "text": q}], [{"type": "text", "text": a}])} for q, a in PAIRS],
    "sharegpt": [{"id": 1, "conversations": sharegpt(messages)} for messages in CHATS],
    "alpaca": [{"instruction": question, "input": "", "output": reply} for question, reply in PAIRS],
}


@pytest.mark.parametrize("rows", LAYOUTS.values(), ids=LAYOUTS)
def test_every_container_gives_its_rows(exact, tmp_path, rows):
    frame, dataset = pd.DataFrame(rows), datasets.Dataset.from_list(rows)
    frame.to_parquet(tmp_path / "d.parquet")
    frame.to_parquet(tmp_path / "blob")
    frame.to_json(tmp_path / "d.json", orient="records")
    files = [tmp_path / name for name in ("d.parquet", "blob", "d.json")]
    tables = [frame, pd.read_parquet(files[0]), pyarrow.Table.from_pylist(rows), dataset, dataset.with_format("numpy")]
    for data in [rows, *files, *tables, dataset.to_iterable_dataset()]:
        assert examples(exact, data) == examples(exact, CHATS), data


def test_optional_fields_and_empty_cells():
    system = {"role": "system", "content": "s"}
    alpaca = {"system": "s", "history": [["a", "b"]], "instruction": "c", "input": "d", "output": "e"}
    rows = [alpaca, {"instruction": "f", "output": "g"}, {"text": "h"}, {"system": "s", "conversations": CHATS[0]}]
    expected = [[system, *chat("a", "b"), *chat("c\n\nd", "e")], chat("f", "g"), "h", [system, *CHATS[0]]]
    assert contents(rows) == contents(pd.DataFrame(rows)) == expected
    assert contents([alpaca | {"text": "rendered"}]) == ["rendered"]


def as_csv(sep=",", **options):
    return pd.DataFrame(ROWS).to_csv(sep=sep, **{"index": False} | options)


TABLES = {
    "d.csv": as_csv(),
    "index.csv": as_csv(index=True),
    "semicolons.csv": "sep=;\n" + as_csv(";"),
    "d.tsv": as_csv("\t"),
    "table.txt": as_csv("\t"),
    "excel.CSV": "\ufeffMy chats,\n,\n" + as_csv(header=[" Prompt", "COMPLETION "]).replace("\n", "\r\n") + ",\n\n",
    "joined.csv": "".join(pd.DataFrame([row]).to_csv(index=False) for row in ROWS),
    "typed.csv": 'prompt, completion\n"Who, pray; comes?", "A ""friend""\nof the café"\n007, NA',
    "nested.csv": pd.DataFrame({"messages": map(json.dumps, CHATS)}).to_csv(index=False),
}


@pytest.mark.parametrize("name", TABLES)
def test_tables_as_people_save_them(tmp_path, name):
    (tmp_path / name).write_bytes(TABLES[name].encode())
    assert contents(tmp_path / name) == CHATS


@pytest.mark.parametrize("start", ["id,text", "source url,text", "My texts\n\nid,text", "sep=,\nid,text"])
def test_a_table_of_texts_is_not_learnt_as_prose_for_lack_of_a_suffix(tmp_path, start):
    (tmp_path / "d.txt").write_text(f'{start}\n1,Hark\n2,"Who, pray?"\n')
    assert contents(tmp_path / "d.txt") == ["Hark", "Who, pray?"]


def test_prose_is_no_table_and_a_cell_may_be_long(tmp_path):
    for text in ("Text\nof a play\n", "Sound, text, and fury\n", "A list:\ntext,prompt\n", "word " * 40_000 + "end\n"):
        (tmp_path / "d.txt").write_text(text)
        pd.DataFrame({"text": [text]}).to_csv(tmp_path / "d.csv", index=False)
        assert contents(tmp_path / "d.txt") == contents(tmp_path / "d.csv") == [text]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("d.csv", b"question,answer\na,b\n", "needs a header row: .* starts with 'question,answer'"),
        ("d.csv", b"kind,body\ntext,a\ntext,b\n", "needs a header row"),
        ("d.csv", b"prompt,completion\n", "is empty"),
        ("d.csv", b'prompt,completion\n"a\nb",c\nd,\n', 'line 4: "completion" must be text, but is empty'),
        ("d.csv", b"prompt,completion\nyes, sir,b\n", "line 2: there are 3 cells for 2 columns"),
        ("d.txt", b"id,text\n1,yes, sir\n", "line 2: there are 3 cells for 2 columns"),
        ("d.csv", b'prompt,completion\na,"b\nc,d\n', "line 2: a quoted cell does not end"),
        ("d.csv", b"text,Text\na,b\n", "more than one column named 'text'"),
        ("d.parquet", b"PAR1\xff\0", "cut short, damaged or not Parquet"),
        ("d.xlsx", b"PK\3\4\xff", "save it as CSV"),
        ("d.jsonl.gz", b"\x1f\x8b", "unpack it first"),
    ],
)
def test_a_bad_file_is_refused_for_its_true_cause(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(gemma3n.InvalidArgument, match=message):
        read_records(tmp_path / name)


def test_parquet_names_its_extra(tmp_path, monkeypatch):
    pd.DataFrame(ROWS).to_parquet(tmp_path / "d.parquet")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(gemma3n.MissingExtra, match=r"\[parquet\]"):
        read_records(tmp_path / "d.parquet")


def test_no_name_is_taken_for_a_text(tmp_path, monkeypatch):
    class LazyTable(list):
        columns = ("text",)

    monkeypatch.chdir(tmp_path)
    for name in ("my chats.csv", "notes"):
        (tmp_path / name).write_text(as_csv() if "csv" in name else "Ahoy\n")
    assert contents(["my chats.csv", "notes"]) == contents(tmp_path / n for n in ("my chats.csv", "notes"))
    assert contents(["my chats.csv", "notes"]) == [*CHATS, "Ahoy\n"]
    texts = ["notes", "See the file a.txt", "either/or", "/", "a\0b", "x" * 9999]
    assert contents(texts) == contents(pd.Series(texts)) == texts
    with (tmp_path / "notes").open() as file:
        for data, message in [
            (["my chats.csv", "missing.jsonl"], "cannot read missing.jsonl"),
            (["my chats.csv", "chats.jsnl"], "'my chats.csv' beside 'chats.jsnl', which names no file"),
            ([str(tmp_path)], "cannot read"),
            (pd.DataFrame({"question": ["a"]}), r"record 0: .* this one has \['question'\]"),
            (pd.DataFrame(columns=["text"]), "is empty"),
            (datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)), r"pass one, as in data\['train'\]"),
            ({"text": ["a"]}, "not a dict"),
            (LazyTable(["text"]), "cannot read the rows"),
            (file, "pass its path"),
        ]:
            with pytest.raises(gemma3n.Error, match=message):
                read_records(data)


def test_the_command_takes_several_files_and_special(demo, tmp_path, capsys):
    (tmp_path / "a.csv").write_text(as_csv())
    (tmp_path / "b").write_text("Ahoy<end_of_turn>\n")
    files = [tmp_path / "a.csv", tmp_path / "b"]
    held_out = [argument for file in files for argument in ("--eval-data", file)]
    out, err = run_cli(capsys, "finetune", "-m", "demo", *held_out, *files, "--special", "-o", tmp_path / "out")
    assert repr(demo.finetune(files, eval_data=files, special=True, **ONE_STEP)) in out
    assert "3 examples" in err and "warning" not in err


def test_rendered_data_trains_its_markers_on_request_and_is_otherwise_reported(fresh):
    lm, prompt = fresh(), "<bos><start_of_turn>user\nthe<end_of_turn>\n<start_of_turn>model\n"
    ids = [*lm.encode_chat(chat("the", "")[:1]), EOS]
    expected = torch.nn.functional.cross_entropy(reference_logits("gemma3n", ids)[:-1], torch.tensor(ids[1:]))
    for text in (prompt, prompt + "<eos>"):
        assert lm.finetune([text], special=True, **ONE_STEP).losses == [pytest.approx(expected.item(), rel=1e-4)]
    for completion in ("rain", "rain<end_of_turn>"):
        rendered = [{"prompt": prompt, "completion": completion}]
        assert examples(lm, rendered, special=True) == examples(lm, [chat("the", "rain")])
    for record in (prompt, *rendered):
        with pytest.warns(RuntimeWarning, match="record 1 holds the marker <bos>.*special=True") as caught:
            examples(lm, ["plain", record, record])
        assert len(caught) == 1


def test_a_reply_counts_however_its_role_is_written(fresh):
    lm, talk = fresh(chat_template="chatml"), CHATS[0] + CHATS[1]
    for role in ("Assistant", "gpt", "model"):
        assert examples(lm, [[talk[0], talk[1] | {"role": role}, *talk[2:]]]) == examples(lm, [talk])
    with pytest.raises(gemma3n.InvalidArgument, match="record 0: message 1 has the role 'asistant'"):
        examples(lm, [[talk[0], talk[1] | {"role": "asistant"}, *talk[2:]]])


LABELLED = (
    "{{ bos_token }}{% for m in messages %}<start_of_turn>{{ m.role }}{{ NUMBER }}\n{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<end_of_turn>{% endgeneration %}{% else %}{{ m.content }}<end_of_turn>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<start_of_turn>assistant\n{% endif %}"
)


@pytest.mark.parametrize("number", ["''", "loop.index if m.role == 'user'"], ids=["uniform turns", "numbered turns"])
def test_a_long_conversation_is_masked_as_by_transformers(fresh, folders, tmp_path, number):
    (tmp_path / "t.jinja").write_text(source := LABELLED.replace("NUMBER", number))
    talk = [{"role": "system", "content": "be"}]
    talk += [message for i in range(6) for message in chat("the " * i + "do", "sing" + " a" * i)]
    theirs = transformers.AutoTokenizer.from_pretrained(folders["gemma3n"]).apply_chat_template(
        talk, chat_template=source, return_dict=True, return_assistant_tokens_mask=True
    )
    lm, ids, scored = fresh(chat_template=tmp_path / "t.jinja"), theirs["input_ids"], theirs["assistant_masks"]
    assert examples(lm, [talk]) == [(ids, scored)]
    with pytest.warns(RuntimeWarning, match="lose what follows"):
        assert examples(lm, [talk], 70) == [(ids[:70], scored[:70])]


@pytest.mark.filterwarnings("ignore:.*lose what follows")
@pytest.mark.parametrize(("length", "shown"), [(4096, "true"), (64, "true"), (64, "loop.last or m.role == 'user'")])
def test_preparing_a_conversation_renders_each_message_a_few_times(tmp_path, monkeypatch, length, shown):
    (tmp_path / "t.jinja").write_text(f"{{% for m in messages %}}{{{{ m.content if {shown} }}}}<eos>{{% endfor %}}")
    lm, render, rendered = gemma3n.load("demo", chat_template=tmp_path / "t.jinja"), ChatTemplate.render, []
    monkeypatch.setattr(
        ChatTemplate, "render", lambda self, turns, **more: rendered.extend(turns) or render(self, turns, **more)
    )
    assert examples(lm, [chat("Who?", "I.") * 300], length) and len(rendered) < 10 * 600


def test_the_examples_are_shuffled_once_an_epoch(demo, monkeypatch):
    real, shuffles, seen = np.random.RandomState, [], []
    monkeypatch.setattr(np.random, "RandomState", lambda seed: shuffles.append(seed) or real(seed))
    monkeypatch.setattr(training, "mean_loss", lambda _, batch, backward: seen.extend(batch) or 1.0)
    texts = list("abcde")
    demo.finetune(texts, epochs=2, batch_size=2, seed=7, progress=False)
    expected = [texts[i] for epoch in range(2) for i in real([7, epoch]).permutation(5)]
    assert [demo.tokenizer.decode(ids) for ids, *_ in seen] == expected and shuffles == [[7, 0], [7, 1]]


def test_names_in_odd_places_are_not_trained_on(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "d").mkdir()
    files = {
        "d/a.txt": "Hark\n",
        "table.txt": "A title\n\nUnnamed: 0\tprompt\tcompletion\n0\tWho?\tI.\n",
        "rows.jsonl": '["prompt", "completion"]\n["Who?", "I."]\n',
        "names.json": '["d/a.txt"]',
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert contents(["d/a.txt\n"]) == ["Hark\n"] and contents("table.txt") == [chat("Who?", "I.")]
    assert contents(["and/or", "https://example.com/a.html"]) == ["and/or", "https://example.com/a.html"]
    for data in (["src/a.py", "src/b.py"], ["d"], ["https://example.com/a.jsonl?download=true"]):
        with pytest.raises(gemma3n.FileAccessError, match="cannot read"):
            contents(data)
    for name, message in [("rows.jsonl", "line 1: a record has"), ("names.json", "lists file names")]:
        with pytest.raises(gemma3n.InvalidArgument, match=message):
            contents(name)


def test_no_contents_are_passed_over():
    system, turns = [{"role": "system", "content": "Be brief."}], chat("Who?", "I.")
    assert contents([{"instruction": "Who?", "output": "I.", "text": ""}]) == [turns]
    rows = [{"prompt": "Who?", "completion": "I."}, {"messages": turns}, {"messages": system + turns}]
    assert contents([row | {"system": "Be brief."} for row in rows]) == [system + turns] * 3


def test_an_adapter_has_the_template_that_it_was_trained_under(fresh, tmp_path):
    trained, later, plain = fresh(chat_template="chatml"), fresh(), fresh()
    trained.finetune(ROWS, tmp_path / "a", **ONE_STEP)
    later.load_lora(tmp_path / "a")
    assert later.encode_chat(CHATS[0]) == trained.encode_chat(CHATS[0]) != plain.encode_chat(CHATS[0])
    plain.finetune(ROWS, tmp_path / "a", force=True, **ONE_STEP)
    later.load_lora(tmp_path / "a")
    assert later.encode_chat(CHATS[0]) == plain.encode_chat(CHATS[0])


def test_a_damaged_model_is_not_blamed_on_the_learning_rate(fresh):
    (lm := fresh()).model.layers[1].input_layernorm.weight.data.fill_(torch.nan)
    for call in (lambda: lm.finetune(ROWS, **ONE_STEP), lambda: lm.derive_control_vector("a", "b")):
        with pytest.raises(gemma3n.NumericalError, match="weights may be damaged"):
            call()
