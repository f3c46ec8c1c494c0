"""Reading the user's data: its forms, files as people save them, and errors that name the line."""

import csv
import json
import random
from pathlib import Path

import pytest

from helpers import data_files
from helpers.data_files import assistant, user
from hf_freeze import FreezeError
from hf_freeze.config.job_data import DataPlace, Example, Kind
from hf_freeze.data.files import data_sample, row_source
from hf_freeze.data.files.data_sample import read_sample
from hf_freeze.data.files.examples import example_of, unused_columns

CHAT = Example(Kind.CHATS, [], [user("q"), assistant("a")])
CHAT_PAIR = Example(Kind.PAIRS, [user("q")], [assistant("a")], [assistant("b")])
GOOD = json.dumps({"messages": CHAT.messages})


def examples(path):
    return [sampled.example for sampled in sorted(read_sample(DataPlace(str(path))).rows)]


def test_each_form_is_read_as_what_it_means():
    expected = {
        "texts": Example(Kind.TEXT, "", "q a"),
        **dict.fromkeys(("chats", "ShareGPT", "Alpaca", "questions"), CHAT),
        "completions": Example(Kind.COMPLETIONS, "q", " a"),
        "chat completions": Example(Kind.COMPLETIONS, [user("q")], [assistant("a")]),
        "plain pairs": Example(Kind.PAIRS, "q", " a", " b"),
        **dict.fromkeys(("chat pairs", "whole pairs"), CHAT_PAIR),
    }
    assert {form: example_of(make("q", "a", "b")) for form, make in data_files.FORMS.items()} == expected
    assert example_of({"messages": CHAT.messages, "rejected_response": "b"}) == CHAT_PAIR
    assert example_of({"question": "q", "chosen": "a", "rejected": "b"}) == CHAT_PAIR
    assert example_of({"chosen": "q is abc", "rejected": "q is abd"}) == Example(Kind.PAIRS, "q is", " abc", " abd")
    with_context = example_of({"system": "s", "instruction": "q", "input": "c", "output": 4, "history": [["h", "i"]]})
    assert [turn["content"] for turn in with_context.messages] == ["s", "h", "i", "q\n\nc", "4"]


def test_no_part_of_a_row_is_lost_without_being_listed():
    def contents(**row):
        example = example_of(row)
        return [turn["content"] for turn in example.messages], unused_columns(row)

    assert contents(instruction="i", question="q", answer="a", id=7) == (["i\n\nq", "a"], {"id"})
    assert contents(system_prompt="s", Question="q", response="a", images=[]) == (["s", "q", "a"], set())
    assert contents(system="s", conversations=CHAT.messages) == (["s", "q", "a"], set())
    assert contents(system="s", prompt="q", chosen="a", rejected="b") == (["s", "q", "a"], set())
    assert contents(problem="q", solution="so 4", answer="4") == (["q", "so 4"], {"answer"})
    assert contents(messages=[user([{"type": "text", "text": "q"}]), assistant("a")]) == (["q", "a"], set())
    with pytest.raises(FreezeError, match="not to be learnt"):
        example_of({"messages": [user("q"), assistant("a") | {"weight": 0}]})


@pytest.mark.parametrize("answers", [[18, 2.5], ["2020-01-02", "2021-03-04"], [1, "true"]])
def test_answers_keep_their_spelling_whatever_type_the_library_gives_them(answers):
    path = data_files.write_rows({"question": "q", "answer": answer} for answer in answers)
    assert [example.messages[-1]["content"] for example in examples(path)] == list(map(str, answers))


def test_a_csv_may_have_an_index_or_semicolons_and_no_field_too_many():
    Path("a.csv").write_text(",question,answer\n0,q,a\n")
    Path("b.csv").write_text("Question;Answer\nq;a\n")
    assert examples("a.csv") == examples("b.csv") == [CHAT]
    Path("c.csv").write_text("question,answer\nHello, who are you,I am Bob\n")
    with pytest.raises(FreezeError, match="c.csv:2: this row has more fields"):
        examples("c.csv")


def test_a_folder_of_which_other_files_would_be_read_than_were_meant_is_refused():
    for folder, names in (("a", ("sft.jsonl", "test.jsonl")), ("b", ("train.txt",))):
        Path(folder).mkdir()
        for name in names:
            data_files.write("chats", path=f"{folder}/{name}")
        with pytest.raises(FreezeError, match="Name (the )?one file"):
            examples(folder)


def test_any_row_is_read_or_refused_clearly():
    draw = random.Random(0)
    columns = (
        "text messages conversations prompt completion chosen rejected question answer input system history".split()
    )
    values = [None, "", "a b", 3, True, [], {}, ["a"], [[]], user("q"), [user("q")], [assistant("a")], CHAT.messages]
    values += [[{"role": "user"}], [{"role": 1, "content": "a"}], [["a", "b"]]]
    n_read = 0
    for _ in range(20_000):
        try:
            example = example_of({name: draw.choice(values) for name in draw.sample(columns, draw.randint(0, 4))})
        except FreezeError:
            continue
        n_read += 1
        assert type(example.prompt) is type(example.answer)
        assert not example.is_chat or "assistant" in [message["role"] for message in example.messages]
    assert n_read > 500


def test_files_are_read_as_people_save_them():
    import datasets

    rows = [{"question": 'é, "q"\nnext', "answer": "007"}, {"question": "NA", "answer": "1.50"}]
    Path("a.jsonl").write_text("\r\n\r\n".join(map(json.dumps, rows)), "utf-8-sig", newline="")
    Path("b [1].JSON").write_text(json.dumps(rows, indent=2, ensure_ascii=False), "utf-8-sig", newline="\r\n")
    for name, dialect in (("c.csv", "excel"), ("d.tsv", "excel-tab")):
        with open(name, "w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file, dialect).writerows([rows[0].keys(), *(row.values() for row in rows)])
    datasets.Dataset.from_list(rows).to_parquet("e.parquet")
    datasets.Dataset.from_list(rows).save_to_disk("f")
    Path("g").mkdir()
    data_files.write_rows(rows, "g/train.jsonl")
    for name in ("a.jsonl", "b [1].JSON", "c.csv", "d.tsv", "e.parquet", "f", "g"):
        assert examples(name) == list(map(example_of, rows)), name


def test_a_plain_text_is_read_whole_in_pieces():
    text = "".join(f"line {index}\n" + "\n" * (index % 3) for index in range(1000))
    Path("book.txt").write_text(text, "utf-8-sig", newline="\r\n")
    pieces = [example.answer for example in examples("book.txt")]
    assert "".join(pieces) == text and len(pieces) == 5


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"messages": [}', "not JSON"),
        (b"# a comment", "not JSON"),
        (b'{"messages": "\xe9"}', "not UTF-8"),
        (b'{"messages": [{"role": "robot", "content": "a"}]}', "the role 'robot'"),
        (b'{"messages": [{"role": "user", "content": "a"}]}', "no answer"),
        (b'{"text": "a"}', "not of the same form"),
        (b'{"title": "a"}', "has title, and needs the columns"),
    ],
)
def test_a_bad_row_is_refused_with_its_line(line, message):
    Path("d.jsonl").write_bytes(f"{GOOD}\n\n{GOOD}\n".encode() + line + f"\n{GOOD}\n".encode())
    with pytest.raises(FreezeError, match=f"^d.jsonl:4: .*{message}"):
        examples("d.jsonl")


def test_what_is_no_data_is_refused_by_name(monkeypatch):
    Path("empty.jsonl").touch()
    Path("d.pkl").touch()
    Path("list.json").write_text(f"[\n{GOOD},\n{GOOD}\n{GOOD}]")
    messages = {"empty.jsonl": "is empty", "d.pkl": "no format", "gone/d.jsonl": "no file", "list.json": "list.json:4"}
    for name, message in messages.items():
        with pytest.raises(FreezeError, match=message):
            examples(name)
    monkeypatch.setattr(row_source, "MAX_LIST_BYTES", 100)
    with pytest.raises(FreezeError, match="one object on each line"):
        examples("list.json")


@pytest.mark.parametrize("name", ["d.jsonl", "d.parquet", "d.json"])
def test_large_data_is_read_only_in_part_and_its_rows_are_estimated(name, monkeypatch):
    import datasets

    monkeypatch.setattr(data_sample, "MOST_ROWS_READ", 200)
    monkeypatch.setattr(row_source, "_BYTES_SEARCHED", 2**15)
    rows = [*data_files.rows_of("chats", 100) * 30, {"messages": [user("never read")]}]
    data_files.write_rows(rows, "d.jsonl")
    Path("d.json").write_text(json.dumps(rows))
    datasets.Dataset.from_list(rows).to_parquet("d.parquet")
    sample = read_sample(DataPlace(name))
    assert len(sample.rows) == 200 and not sample.is_whole and sample.n_rows == pytest.approx(3000, rel=0.03)
