import bz2
import gzip
import json
import lzma
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
import torch
from torch.utils.data import DataLoader

from rollout import Prompt, TaskError, read_prompts
from rollout.data import rows
from rollout.data.prompt_files import RowKeys

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
IMPOSSIBLE = {"properties": {"a": {"type": "integer", "enum": ["1"]}}, "required": ["a"]}
TOOL = {"type": "function", "function": {"name": "f", "parameters": SCHEMA}}
ROWS = [
    {"prompt": "One\u2028two?", "label": "3"},
    {
        "prompt": [{"role": "user", "content": "Né?"}],
        "label": "4.5",
        "metadata": {"k": 1},
        "tools": [TOOL],
    },
]
EXPECTED = [Prompt("One\u2028two?", "3"), Prompt(ROWS[1]["prompt"], "4.5", {"k": 1}, [TOOL])]
CLEAN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture
def read(tmp_path):
    def from_file(data, suffix="", *args, **options):
        (tmp_path / "p").write_bytes(data if isinstance(data, bytes) else data.encode())
        return read_prompts(f"{tmp_path / 'p'}{suffix}", *args, **options)

    return from_file


def parquet(table, **options):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(table), sink, **options)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize(
    "data",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\n\ufeff"),
        CLEAN.replace("\n", "\r\n \r\n"),
        CLEAN.rstrip(),
        CLEAN.encode("utf-16"),
        json.dumps(ROWS, indent=2),
        CLEAN.replace('"3"', "3").replace('"4.5"', "4.50"),
        CLEAN.replace('"3"', "3.0"),
        CLEAN.replace('"prompt"', '"input"'),
        CLEAN.replace(json.dumps([TOOL]), json.dumps(json.dumps([TOOL]))),
        CLEAN.replace(json.dumps(TOOL), json.dumps(TOOL["function"])),
        CLEAN.replace('"3"', '"3", "tools": null, "metadata": null'),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(json.dumps([TOOL]), json.dumps(TOOL)),
        CLEAN.replace('"parameters"', '"inputSchema"'),
        CLEAN.replace('"parameters"', '"input_schema"'),
        CLEAN.replace('"object"', '"dict"').replace('"integer"', '"INT"'),
        CLEAN.replace('[{"role"', '[[{"role"').replace('"Né?"}]', '"Né?"}]]'),
        gzip.compress(CLEAN.encode("utf-16"), mtime=0),
        bz2.compress(CLEAN.encode()),
        lzma.compress(CLEAN.encode()),
    ],
    ids=range(21),
)
@pytest.mark.parametrize("chars_at_once", [3, 2**16])
def test_files_as_people_save_them_read_alike(read, data, chars_at_once, monkeypatch):
    monkeypatch.setattr(rows, "_READ_CHARS", chars_at_once)
    assert read(data) == EXPECTED


def test_parquet_reads_like_jsonl_although_its_structs_share_their_keys(read):
    other = {"type": "function", "function": {"name": "g", "parameters": {"required": ["b"]}}}
    table = [
        ROWS[1] | {"label": 4.5},
        {"prompt": [{"role": "user", "content": "Hi", "name": "x"}], "label": 3, "tools": [other]},
    ]
    assert read(parquet(table)) == read(json.dumps(table))
    assert read(parquet(table), "@[:1]") == EXPECTED[1:]
    with pytest.raises(TaskError, match="row 2: a prompt is text"):
        read(parquet([ROWS[0], {"prompt": None, "label": "1"}]))
    with pytest.raises(TaskError, match="not readable as parquet"):
        read(parquet(table)[:-9])


@pytest.mark.parametrize(
    ("suffix", "labels"),
    [
        ("@[1:3]", "12"),
        ("@[:2]", "01"),
        ("@[-1:]", "3"),
        ("@[0:-3]", "0"),
        ("@[:]", "0123"),
        ("@[-3:2]", "1"),
        ("@[-9:-2]", "01"),
    ],
)
def test_a_slice_counts_rows(read, suffix, labels):
    text = "\n\n".join(json.dumps({"prompt": "Hi", "label": n}) for n in range(4))
    assert [prompt.label for prompt in read(text, suffix)] == list(labels)
    with pytest.raises(TaskError, match="selects none of the 4"):
        read(text, "@[:0]")


def test_keys_can_be_chosen(read):
    row = '{"q": "Hi", "a": [1], "m": {"k": 1}, "t": ["f"]}'
    assert read(row, "", "q", "a", metadata_key="m", tool_key="t") == [
        Prompt("Hi", [1], {"k": 1}, ["f"])
    ]
    whole = Prompt("Hi", None, {"a": [1], "m": {"k": 1}, "t": ["f"]})
    assert read(row, "", "q", None) == read(row, "", "q", labels_optional=True) == [whole]
    with pytest.raises(TaskError, match="line 3: no 'label'"):
        read(CLEAN + '{"prompt": "Hi"}', labels_optional=True)


def test_text_parts_are_joined():
    parts = [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]
    assert Prompt([{"role": "User", "content": parts}]).messages == Prompt("Hi").messages


def row_with(**fields):
    return json.dumps({"prompt": "Hi", "label": 1} | fields)


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ('{"prompt": "Hi", "label": 1', "not JSON"),
        ("[" * 100_000, "nested over 64"),
        ("[" * 65 + "]" * 65, "nested over 64"),
        (row_with(prompt="x" * 2**24), "a row of over 16,777,216"),
        ('"Hi"', "not a JSON object"),
        ('{"question": "Hi", "label": 1}', "no 'prompt' among .* set input_key"),
        ('{"prompt": "Hi"}', "no 'label' among .* set label_key"),
        ('{"prompt": "Hi", "label": 1, "label": 2}', "the key 'label' has two values"),
        (row_with(label=float("nan")), "the label is nan"),
        (row_with(prompt=None), "a prompt is text or a list"),
        (row_with(prompt="\ud83d"), "half of a surrogate pair"),
        (row_with(prompt=[{"content": "Hi"}]), "a message needs a role"),
        (row_with(prompt=[{"role": "human", "content": "Hi"}]), "a role is system"),
        (row_with(metadata=[1]), "metadata is an object"),
        (row_with(metadata="0 stars"), "'metadata' is text, but not JSON"),
        (row_with(metadata=0), "metadata is an object"),
        (row_with(tools=7), "tools are a list"),
        (row_with(tools="calculator"), r"'tools' is text, .* like \[.calculator.\]"),
        (
            row_with(tools=[{"name": "f", "args_schema": SCHEMA}]),
            "the .* unknown key 'args_schema'",
        ),
        (row_with(tools=[{"name": "f", "parameters": SCHEMA["properties"]}]), "the .* no schema"),
        (row_with(tools=[{"name": "f", "parameters": {"pattern": "(a"}}]), "the .* is no pattern"),
        (row_with(tools=[{"name": "f", "parameters": {"$ref": "#/a"}}]), "the .* incomplete"),
        (row_with(tools=[{"name": "f", "parameters": {"not": {}}}]), "the .* impossible"),
        (
            row_with(tools=[{"name": "f", "parameters": IMPOSSIBLE}]),
            "the .* impossible: no value for 'a'",
        ),
        (row_with(tools=[{"name": 'a"b'}]), "a tool is a name"),
        (
            row_with(tools=[{"name": "f", "parameters": {"type": "thing"}}]),
            "the .* not a JSON schema",
        ),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_bad_row_is_reported_with_its_line(read, row, reason):
    with pytest.raises(TaskError, match=f"line 3: {reason}"):
        read(f"{CLEAN}{row}\n{CLEAN}")


def test_a_bad_row_in_an_array_is_reported_with_its_line(read):
    with pytest.raises(TaskError, match="line 3: no 'label'"):
        read(f'[\n{row_with()},\n{{"prompt": "Hi"}}\n]')


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"\n", "no prompts"),
        (b"[]", "no prompts"),
        (b"\n\xe9", "line 2: not UTF-8"),
        (f'[\n{row_with()},\n{{"prompt": "c', "line 3: the file ends inside this row"),
        (f"[\n{row_with()},\n{row_with()}", "line 3: the file ends before the `]`"),
        ('{\n"prompt": "a",\n"label": one\n}', "line 3: not JSON"),
        (f"[{row_with()}]\n[2]", "line 2: more follows a JSON array"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-12], "compressed data is damaged"),
        (b"PK\x03\x04...", "a zip archive"),
    ],
    ids=range(9),
)
def test_a_file_without_prompts_is_refused(read, data, reason):
    with pytest.raises(TaskError, match=reason):
        read(data)


def test_a_file_beyond_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "p").open("wb") as file:
        file.truncate(rows.MAX_FILE_BYTES + 1)
    with pytest.raises(TaskError, match="over 1 GiB"):
        read_prompts(tmp_path / "p")


def test_a_huge_row_is_refused_before_it_is_parsed_or_all_read(tmp_path):
    with gzip.open(tmp_path / "p", "wb", compresslevel=1) as file:
        file.writelines([b'{"prompt": "', *[b"x" * 2**20] * 400, b'"}'])
    tracemalloc.start()
    try:
        with pytest.raises(TaskError, match="line 1: a row of over"):
            read_prompts(tmp_path / "p")
        assert tracemalloc.get_traced_memory()[1] < 8 * rows.MAX_ROW_CHARS
    finally:
        tracemalloc.stop()


def test_a_key_may_name_a_nested_value(read):
    nested = {"prompt": "Hi", "reward_model": {"ground_truth": 12}}
    as_text = nested | {"reward_model": json.dumps(nested["reward_model"])}
    flat = {"prompt": "Hi", "reward_model.ground_truth": 12}
    for data in (json.dumps([nested, as_text, flat]), parquet([nested] * 3)):
        prompts = read(data, label_key="reward_model.ground_truth")
        assert [(prompt.content, prompt.label) for prompt in prompts] == [("Hi", "12")] * 3
    with pytest.raises(TaskError, match=r"no 'label' among .*'reward_model\.ground_truth'"):
        read(json.dumps(nested))


@pytest.mark.parametrize(
    ("given", "standard"),
    [
        ({"type": "float"}, {"type": "number"}),
        ({"type": "any", "default": {"type": "dict"}}, {"default": {"type": "dict"}}),
        ({"type": "String", "nullable": True}, {"type": ["string", "null"], "nullable": True}),
        ({"minimum": 1, "exclusiveMinimum": True}, {"exclusiveMinimum": 1}),
        (
            {"type": "tuple", "items": [{"type": "long"}]},
            {"type": "array", "prefixItems": [{"type": "integer"}], "items": True},
        ),
        (
            {"properties": {"type": {"required": True}}},
            {"properties": {"type": {}}, "required": ["type"]},
        ),
    ],
)
def test_other_ecosystems_schemas_become_standard(given, standard):
    (tool,) = Prompt("Hi", tools=[{"name": "f", "parameters": {"properties": {"a": given}}}]).tools
    assert tool["function"]["parameters"] == {"properties": {"a": standard}}


def test_other_columns_join_the_metadata(read):
    row = row_with(tests=["a"], k=0, metadata={"k": 1})
    assert read(row) == [Prompt("Hi", "1", {"tests": ["a"], "k": 1})]


def test_rows_outside_a_slice_are_not_kept(read):
    data = gzip.compress((row_with(prompt="x" * 2**14) + "\n").encode() * 2000, 1)
    for suffix in ("@[:2]", "@[1998:]", "@[-2:]"):
        tracemalloc.start()
        try:
            assert len(read(data, suffix)) == 2
            assert tracemalloc.get_traced_memory()[1] < 2**23
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize(
    "pack",
    [
        lambda table: gzip.compress(json.dumps(table).encode()),
        lambda table: lzma.compress(json.dumps(table).encode()),
        parquet,
        lambda table: parquet(
            [{"prompt": [{"role": "user", "content": r["prompt"]}]} for r in table]
        ),
        lambda table: parquet([{"prompt": "Hi", "all": table}]),
        lambda table: parquet(table, use_dictionary=False, column_encoding="DELTA_BYTE_ARRAY"),
    ],
    ids=["gzip", "xz", "dictionary", "in messages", "in one row", "prefixes"],
)
def test_a_file_that_expands_beyond_the_limit_yields_no_row(tmp_path, monkeypatch, pack):
    (file := tmp_path / "p").write_bytes(pack([{"prompt": "x" * 1000}] * 1000))
    assert next(rows.read_rows(file))
    monkeypatch.setattr(rows, "MAX_FILE_BYTES", 500_000)
    with pytest.raises(TaskError, match="GiB of rows"):
        next(rows.read_rows(file))


def rich_row(n):
    return {
        "prompt": [{"role": "system", "content": "Add."}, {"role": "user", "content": f"{n}+1?"}],
        "label": n + 1,
        "metadata": {"level": n / 10, "source": {"tags": [f"a{n}", f"b{n}"]}},
        "tests": [f"first {n}", f"second {n}"],
        "bounds": [n, n + 5],
        "hints": [],
    }


@pytest.mark.parametrize("size", [1, 2, 3])  # with 2, each list is as long as the batch
@pytest.mark.parametrize(
    "keys", [rich_row(0), ["prompt"], ["tests"], ["bounds"], ["label", "metadata"]], ids=" ".join
)
def test_a_batch_reads_like_its_rows_in_a_file(read, size, keys):
    table = [{"prompt": f"Q{n}"} | {key: rich_row(n)[key] for key in keys} for n in range(size)]
    arrow = pyarrow.Table.from_pylist(table)
    (collated,) = DataLoader(table, batch_size=size)
    expected = read(json.dumps(table), labels_optional=True)
    for batch in (table, iter(table), collated, arrow, arrow.to_pydict()):
        assert RowKeys().given(batch) == expected


def test_texts_prompts_and_rows_with_tensors_can_be_mixed():
    row = {"x": {"q": "c"}, "a": torch.tensor(7), "ids": torch.tensor([1, 2])}
    keys, expected = RowKeys("x.q", "a"), Prompt("c", "7", {"x": {"q": "c"}, "ids": [1, 2]})
    assert keys.given(["a", Prompt("b", 1), row]) == [Prompt("a"), Prompt("b", 1), expected]
    assert keys.given(next(iter(DataLoader([row, row], batch_size=2)))) == [expected] * 2


def test_the_nulls_that_a_dataset_pads_with_are_dropped():
    other = {"type": "function", "function": {"name": "g", "parameters": {"required": ["b"]}}}
    named = [{"role": "user", "content": "Hi", "name": "x"}]
    table = [ROWS[1], ROWS[1] | {"prompt": named, "tools": [other]}]
    first, second = RowKeys().given(pyarrow.Table.from_pylist(table).to_pydict())
    assert (first.messages, first.tools, second.tools) == (ROWS[1]["prompt"], [TOOL], [other])


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ("Hi", "Put this one in a list"),
        (Prompt("Hi"), "Put this one in a list"),
        (ROWS[0], "one row, and not columns"),
        ({"prompt": ROWS[1]["prompt"]}, "one row, and not columns"),
        ({"question": ["Hi"]}, r"no 'prompt' among the keys \['question'\]"),
        ({"prompt": ["a", "b"], "label": "12"}, "'label' has no value for each of 2 rows"),
        ({"prompt": ["a", "b"], "label": [1]}, "'label' has no value for each of 2 rows"),
        ({"prompt": ["a", "b"], "m": [{"k": ["1", "2"]}, {"k": ["3", "4"]}]}, "in two ways"),
        ([{"prompt": "Hi"}, ROWS[0]], "row 1: no 'label'"),
    ],
)
def test_what_is_no_batch_of_prompts_is_refused(given, reason):
    with pytest.raises(TaskError, match=reason):
        RowKeys().given(given)
