import pytest

from rollout import Prompt, TaskError, read_prompts

CLEAN = (
    '{"prompt": "One\u2028two?", "label": "3"}\n'
    '{"prompt": [{"role": "user", "content": "Né?"}], "label": 4, "metadata": {"k": 1}}\n'
)


@pytest.mark.parametrize(
    "text", [CLEAN, "\ufeff" + CLEAN, CLEAN.replace("\n", "\r\n \r\n"), CLEAN.rstrip()]
)
def test_files_as_people_save_them_read_alike(tmp_path, text):
    (tmp_path / "p.jsonl").write_bytes(text.encode())
    assert read_prompts(tmp_path / "p.jsonl") == [
        Prompt("One\u2028two?", "3"),
        Prompt([{"role": "user", "content": "Né?"}], 4, {"k": 1}),
    ]


def test_keys_can_be_chosen(tmp_path):
    (tmp_path / "p.jsonl").write_text('{"input": "Hi"}')
    assert read_prompts(tmp_path / "p.jsonl", "input", None) == [Prompt("Hi")]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ('{"prompt": "Hi", "label": 1', "not JSON"),
        ("[" * 100_000, "not JSON"),
        ('"Hi"', "not a JSON object"),
        ('{"question": "Hi", "label": 1}', "no 'prompt' among .* set input_key"),
        ('{"prompt": "Hi"}', "no 'label' among .* set label_key"),
        ('{"prompt": null, "label": 1}', "a prompt is text or a list"),
        ('{"prompt": [{"content": "Hi"}], "label": 1}', "a message needs a role"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_row_is_reported_with_its_line(tmp_path, row, reason):
    (tmp_path / "p.jsonl").write_text(CLEAN + row)
    with pytest.raises(TaskError, match=f"line 3: {reason}"):
        read_prompts(tmp_path / "p.jsonl")


@pytest.mark.parametrize(("data", "reason"), [(b"\n", "no prompts"), (b"\xe9", "not UTF-8")])
def test_a_file_without_prompts_is_refused(tmp_path, data, reason):
    (tmp_path / "p.jsonl").write_bytes(data)
    with pytest.raises(TaskError, match=reason):
        read_prompts(tmp_path / "p.jsonl")
