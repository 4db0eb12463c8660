"""The rule for secrets finds keys, and leaves alone what only resembles one."""

import json
import os
from urllib.parse import quote, quote_plus

import pytest

from sglang_bridge.secrets import masked, secret_in

KEY = "made0up1key2of3some4length"
ODD = 'mäde/up+"key" =&1'


@pytest.mark.parametrize(
    "name", ["SERPER_KEY", "GITHUB_TOKEN", "PGPASSWORD", "API_KEY_PROD", "my_secret", "GH_PAT"]
)
@pytest.mark.parametrize(
    "spell",
    [str, quote, quote_plus, lambda key: quote(quote(key)), lambda key: json.dumps(key)[1:-1]],
)
def test_a_secret_variables_value_is_masked_in_any_spelling(monkeypatch, name, spell):
    monkeypatch.setenv(name, ODD)
    assert masked(f"GET /v1/{spell(ODD)}/search failed") == "GET /v1/HIDDEN/search failed"


def test_a_dump_of_the_environment_keeps_all_but_its_secrets(monkeypatch):
    plain = {"TOKENIZERS_PARALLELISM": "false", "SSH_AUTH_SOCK": "/tmp/ssh-X1/agent.12"}
    plain |= {"PWD": "/home/Me", "EOS_TOKEN": "<|im_end|>", "HF_TOKEN_PATH": "/home/Me/token"}
    plain |= {"MAX_TOKENS": "16000", "USE_AUTH": "true", "INPUT_KEY": "question_text"}
    secret = {"DB_PASSWORD": "postgres", "JUDGE_KEYS": f"{KEY},{KEY[::-1]}"}
    monkeypatch.setattr(os, "environ", plain | secret | {"DB": "pg://me:hunter2@db"})
    expected = plain | dict.fromkeys(secret, "HIDDEN") | {"DB": "pg://me:HIDDEN@db"}
    assert json.loads(masked(json.dumps(os.environ))) == expected
    assert masked(f"postgres refused hunter2, {KEY}") == "postgres refused HIDDEN, HIDDEN"


@pytest.mark.parametrize(
    "text",
    [
        f"404, url='http://127.0.0.1/search?q=x&api_key={KEY}&n=1'",
        f"Max retries exceeded with url: /v1?key={KEY} (Caused by",
        f"http://127.0.0.1/a?X-Amz-Signature={KEY}",
        f"http://me:{KEY}@127.0.0.1/a",
        f"<CIMultiDict('Authorization': 'Bearer {KEY}', 'X-Api-Key': '{KEY}')>",
        f"Authorization: Basic {KEY}",
    ],
)
def test_a_key_in_an_address_or_header_is_masked(text):
    assert masked(text) == text.replace(KEY, "HIDDEN")


@pytest.mark.parametrize("prefix", ["sk-", "sk-proj-", "ghp_", "hf_", "xoxb-1-", "tvly-"])
def test_a_well_known_format_is_masked_anywhere(prefix):
    assert masked(f"Wrong key: {prefix}{KEY}.") == "Wrong key: HIDDEN."


@pytest.mark.parametrize(
    "text",
    [
        "token = next(it); f(max_tokens=5, key=len, api_key=api_key, password=args.password)",
        'The password is hunter2. {"password": "hunter2", "access_token": "abc123def456ghi789"}',
        'get(f"http://a/?api_key={key}", headers={"Authorization": f"Bearer {token}"})',
        "http://a/?api_key=YOUR_API_KEY postgres://user:password@localhost ssh://git@host/a",
        f"http://a/items?page_token={KEY}&key=user1234&sort_key=created_at_2",
        "pip install sk-learn-is-not-its-name task-0123456789abcdefghijklmn hf_hub_download",
        "flags = a&key=b; the bearer of bad news; http://host:8080?mail=me@example.org",
        "api_key: self.settings.openai_api_key",
        "{cache-key: linux-x86_64-node-18, primary-key: customer_id_2024_orders}",
    ],
)
def test_innocent_text_is_unchanged(text):
    assert masked(text) == text


def test_a_variable_that_holds_no_key_changes_no_prose(monkeypatch):
    variables = {"OPENAI_API_KEY": "placeholder", "LLM_KEY": "not-needed"}
    variables |= {"SECRET_NAMESPACE": "production", "SECRETS_REGION": "us-east-1"}
    monkeypatch.setattr(os, "environ", variables)
    text = "The placeholder is not-needed in production, in us-east-1."
    assert masked(text) == text


def test_a_cut_leaves_no_part_of_a_key(monkeypatch):
    monkeypatch.setenv("SEARCH_KEY", KEY)
    cuts = {masked(f"a {KEY} b {KEY}", length) for length in range(2, len(KEY) + 9)}
    assert cuts == {"a ", "a HIDDEN", "a HIDDEN ", "a HIDDEN b", "a HIDDEN b ", "a HIDDEN b HIDDEN"}


@pytest.mark.parametrize("piece", ["a", "://a:", "?a=", "sk-", "-key:", "bearer ", " ", "a=:"])
def test_a_long_repetition_is_got_through(piece):
    text = piece * 100_000  # a quadratic pattern would take minutes
    assert masked(text) == text
    secret_in(text)


@pytest.mark.parametrize(
    "command",
    [
        "env GITHUB_TOKEN=hunter server",
        "env OPENAI_KEY=hunter server",
        "docker run -e DB_PASS=hunter image",
        "server --github-token hunter",
        "server --brave-key=hunter2",
        f"server ghp_{KEY}",
        "remote http://127.0.0.1 --header 'X-Api-Key:hunter'",
        "remote http://127.0.0.1 --header 'Authorization: Bearer hunter'",
        f"remote http://127.0.0.1 --header 'Cookie: id={KEY}'",
        "remote http://127.0.0.1/mcp?tavilyApiKey=hunter",
        "server postgres://me:hunter@127.0.0.1/db",
        """server --config '{"notionToken":"hunter2"}'""",
    ],
)
def test_a_secret_in_a_command_is_found_and_not_repeated(command):
    assert "hunter" not in secret_in(command)


@pytest.mark.parametrize(
    "command",
    [
        "env TOKENIZERS_PARALLELISM=false SSH_AUTH_SOCK=/tmp/a MAX_TOKENS=4096 server",
        "docker run -i -e GITHUB_TOKEN image:1@sha256:0123",
        "env GOOGLE_APPLICATION_CREDENTIALS=/etc/a.json server --token-file t --no-auth a1b2c3d4",
        "server --eos-token </s> --max-tokens 5 --sort-key field_12 --id-key name --auth oauth",
        "remote http://127.0.0.1 --header 'Authorization: Bearer ${TOKEN}' --api-key ${KEY}",
        "uvx --from git+ssh://git@host/a@main server postgres://me:${PASSWORD}@127.0.0.1/db",
        "Answer as key: value, and pass=1 if the token is right",
    ],
)
def test_an_innocent_command_passes(command):
    assert secret_in(command) is None
