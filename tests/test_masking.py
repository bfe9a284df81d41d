"""What counts as a secret, and what does not."""

import json
import shlex

import pytest

from runner.errors import RunnerError
from runner.masking import masks

S = "Zq81xFAKE"


@pytest.fixture(autouse=True)
def no_known_secrets(monkeypatch):
    monkeypatch.setattr(masks, "_labels", {})


@pytest.mark.parametrize(
    "line",
    [
        *(f"--{name} {S}" for name in ("hf-token", "token", "key", "apiKey", "apikey", "db_pass", "pwd", "acme-key")),
        *(
            f"{name}={S}"
            for name in ("--hf_token", "token", "+a.api_key", "++a.b.clientSecret", "AWS_SECRET_ACCESS_KEY")
        ),
        *(f"{name}={S}" for name in ("PGPASSWORD", "--hftoken", "token_hf", "--api-key2", "github_pat", "--pass")),
        f"-password {S}",
        f"--password -{S}",
        f"--api-keys first {S} --lr 1",
        f"'--password=two words,{S}'",
        f"""'a.password="x {S}"'""",
        f"'+a={{b:{{api_key:{S},c:1}}}}'",
        f"'a.api_keys=[first,{S}]'",
        f"""--extra '{{"a": {{"accessToken": "{S}"}}, "b": 1}}'""",
        f"--env WANDB_API_KEY={S}",
        f"--set=a.token={S}",
        f"--opts lr 0.1 model.api_key {S}",
        f"--db postgresql://me:{S}@host:5432/db",
        f"--db=redis://:p@{S}@host",
        f"--db=s3://me:a/{S}@host",
        f"--data 'https://host/a.csv?x=1&token={S}&y=2'",
        f"--data 'https://host/a.csv?X-Amz-Signature={S}'",
        f"--repo https://{S}{S}@host/a.git",
        f"-H 'Authorization: Bearer {S}'",
        f"--header 'Authorization: Basic {S}=='",
        f"--header 'X-Api-Key: {S}'",
        f"--before 'fetch --token {S} --fast'",
        f"-t hf_{S}{S}",
        f"--anything=sk-proj-{S}{S}",
        f"--name {S} --password {S}",
        *(f"--opts {name} {S}" for name in ("HUB.TOKEN", "api_key")),
        *(f"{name}={S}" for name in ("--secretkey", "--n8n-api-key", "tokens.hf", "api_keys.x", "passwords.db")),
        *(f"{name} {S}{S}" for name in ("--pat", "--keys", "--data-token", "--acme-pass", "--token-read")),
        *(f"--repo https://{S}{rest}@host/a.git" for rest in ("", ":", ":x-oauth-basic")),
        f"--mail smtp://me@work.org:{S}@host",
        f"--db me:{S}@host:5432/db",
        f"'a.api_key=${{oc.env:MY_KEY,{S}}}'",
    ],
)
def test_an_argument_is_masked_and_comes_back(line, monkeypatch):
    words = shlex.split(line)
    hidden = masks.masked(words)
    assert S not in str(hidden)
    assert masks.masked(hidden) == hidden
    for name, value in masks.variables().items():
        monkeypatch.setenv(name, value)
    assert masks.restored(hidden) == words


@pytest.mark.parametrize(
    "line",
    [
        "--max_tokens 512 --max-new-tokens=1000000 --tokens 100000000 --tokens_per_batch 4096 --num_keys 8",
        "--tokenizer gpt2 --tokenizer_name=EleutherAI/gpt-neox-20b --hf-tokenizer bert-base-uncased",
        "'pad_token=<pad>' --eos-token '</s>' --mask_token '[MASK]' --pad_token_id 50256 --placeholder_token sks",
        "--sort-key createdAt key_dim=64 --key label --label_key=Class1 --monitor-key val/loss --key=layer1.0.weight",
        "--use_auth_token True token=false --token --lr 0.1 --no-password data.csv --token-file my.tok --token 5",
        "--freeze vit.dist_token vit.pos_embed --task_key sst2 --model-key resnet50",
        "--token char hooks.tokens.kind=output",
        "--no-decay cls_token dist_token pos_embed --data train.csv out2",
        "--user_key user_id --secret_bits 100 --hf_key_prefix model.",
        "--keyword Cats2 --monkey Bonobo7 --passes 3 --forward-pass fused-v2 --bypass Layer3 --author Ada1815",
        "--data https://host:8080/a@b?page=2 git@host:a/b.git ssh://git@host/a --model hf_bert_base --lib sk-learn",
        "--token-dropout 0.1 --token_mixer MLP-v2 --pattern 'a*B2' risk-Model2024abcd --credentials creds.json",
        "'model.api_key=${oc.env:MY_KEY}' '+hooks.token={target:tokens,kind:output}' --hf-model gpt2 --key_padding 1",
    ],
)
def test_other_arguments_stay(line):
    assert masks.masked(shlex.split(line)) == shlex.split(line)


def test_a_config_keeps_its_shape_and_types(monkeypatch):
    monkeypatch.setenv("MY_SERVICE_TOKEN", "from-the-environment")
    config = {
        "a": {"url": f"https://host/{S}/x", "apiKey": S, "password": 314159, "max_tokens": 512, "token": None},
        "b": {"password": "other", "greeting": "from-the-environment", "secrets": {"db": "third"}},
        "wandb": {"key": "plain", "project": "other"},
    }
    hidden = masks.masked(config)
    assert hidden == {
        "a": config["a"]
        | {
            "url": "https://host/***secret:api_key***/x",
            "apiKey": "***secret:api_key***",
            "password": "***secret:password#***",
        },
        "b": {
            "password": "***secret:password_2***",
            "greeting": "***secret:$MY_SERVICE_TOKEN***",
            "secrets": {"db": "***secret:db***"},
        },
        "wandb": {"key": "***secret:key***", "project": "other"},
    }
    with pytest.raises(RunnerError, match="HOOKRUNNER_SECRET_API_KEY and HOOKRUNNER_SECRET_PASSWORD and"):
        masks.restored(hidden)
    for name, value in masks.variables().items():
        monkeypatch.setenv(name, value)
    assert masks.restored(json.loads(json.dumps(hidden))) == config


@pytest.mark.parametrize(
    "line",
    [
        'login(token="{}")',
        "login('{}')",
        'os.environ["API_KEY"] = "{}"; model = Net()',
        'os.environ.setdefault("HF_TOKEN", "{}")',
        'password: str = "{}"',
        'parser.add_argument("--token", type=str, default="{}")',
        'model = load("gpt2", headers={{"x-api-key": "{}"}})',
        'get(url, headers={{"Authorization": "Bearer {}"}})',
        'get(url, auth=("me", "{}"))',
        'wandb.login(key="{}")',
        'data = read("https://me:{}@host/a.csv")',
        'model = Net(secret="{}',
        'data = read("https://host/a.csv?api_key={}&page=1")',
        'connect("host=db password={}")',
        'os.system("fetch --token {}")',
        "loss.backward()  # token: {}",
        'token = os.getenv("HF_TOKEN") or "{}"',
        'login("{}", add_to_git_credential=True)',
        'ftp.login("me", "{}")',
        'set_api_key("{}")',
        'Net(api_keys=["{}"])',
        'Net(password=SecretStr("{}"))',
    ],
)
def test_only_the_literal_leaves_a_line_of_code(line):
    before, after = line.format(S).split(S)
    hidden = masks.code(line.format(S))
    assert S not in hidden and hidden.startswith(f"{before}***secret:") and hidden.endswith(f"***{after}")


@pytest.mark.parametrize(
    "line",
    [
        "model = load(name, token=args.token, password=os.environ['PASSWORD'])",
        'loss = criterion(model(batch["token"]), batch["key"])',
        'key = self.key(x); token = tokens[:, 0]; rows.sort(key=len); log(key="val/loss")',
        'tokenizer.pad_token = "[PAD]"; out = [batch[k] for k in ("token", "label")]',
        'get(f"https://{user}:{password}@host?token={token}", headers={"Authorization": f"Bearer {token}"})',
        'key = f"layer-{number}"; TAG_KEY = "__float__"',
        'print("token:", token, f"key={key}"); keys = ["q_proj", "Conv2d"]  # the token of each key',
        'path = hf_hub_download(repo, token=f"{token}")',
    ],
)
def test_other_code_stays(line):
    assert masks.code(line) == line


@pytest.mark.parametrize("text", ["Incorrect API key provided: {}.", "invalid token '{}'", "wandb login {}"])
def test_an_unknown_secret_is_masked_in_a_message(text):
    assert masks.message(text.format(S + S)) == text.format("***secret:token***")


def test_a_known_secret_is_masked_in_any_message():
    masks.masked(["--password", "p@ss w0rd\\", "--token", "train"])
    text = masks.message("No p@ss w0rd\\, 'p@ss w0rd\\\\' or p%40ss%20w0rd%5C for train in training. Unknown key: fc1.")
    assert "w0rd" not in text and text.endswith("for ***secret:token*** in training. Unknown key: fc1.")
    assert masks.code("model.train()") == "model.train()"
