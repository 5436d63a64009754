"""A GGUF export against stand-ins for llama.cpp's three programs. They show how it is driven, and convert nothing."""

import json
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

import treadle
from treadle import TreadleError
from treadle.commands.export import gguf
from treadle.data.formats.chat import prompt_tokens

import tiny

CONVERTER = """
import sys
from pathlib import Path
_, model, _, file, _, kind = sys.argv
assert Path(model, "model.safetensors").exists()
Path(file).write_text(kind)
"""
QUANTIZER = """
import sys
from pathlib import Path
_, file, to, kind = sys.argv
if kind == "Q9":
    sys.exit("main: invalid ftype 'Q9'\\nusage: llama-quantize")
Path(to).write_text(f"{kind} of {Path(file).read_text()}")
"""
SERVER = """
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(Path(__file__).with_name("answer.json").read_bytes())

    do_POST = do_GET

HTTPServer(("127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1])), Handler).serve_forever()
"""


def checkout(folder, model, **wrong):
    """Make the programs. The server's one answer serves every route, and is the stock model's but for `wrong`."""
    prompt = prompt_tokens(tiny.tokenizer(), [{"role": "user", "content": gguf._QUESTION}])
    with torch.no_grad():
        logprobs = AutoModelForCausalLM.from_pretrained(model)(torch.tensor([[*prompt, 7]])).logits[0].log_softmax(-1)
    reply = [{"id": 7, "logprob": logprobs[-2, 7].item()}, {"id": 9, "logprob": logprobs[-1, 9].item()}]
    answer = {"prompt": "", "tokens": prompt, "stop_type": "eos", "completion_probabilities": reply}
    folder.mkdir()
    (folder / "answer.json").write_text(json.dumps(answer | wrong))
    for name, code in {"convert_hf_to_gguf.py": CONVERTER, "llama-quantize": QUANTIZER, "llama-server": SERVER}.items():
        (folder / name).write_text(f"#!{sys.executable}\n{code}")
        (folder / name).chmod(0o755)
    return folder


@pytest.mark.parametrize(("kind", "content"), [("f32", "f32"), ("q4_k_m", "Q4_K_M of bf16")])
def test_a_file_that_passes_its_check_is_kept_with_a_modelfile(llama, tmp_path, kind, content):
    tools = checkout(tmp_path / "tools", llama)
    file = treadle.export(llama, tmp_path / "to", format="gguf", quantize=kind, llama_cpp=tools)
    assert file.read_text() == content
    assert {path.name for path in file.parent.iterdir()} == {f"model-{kind}.gguf", "Modelfile"}
    lines = (file.parent / "Modelfile").read_text().splitlines()
    assert lines[0] == f"FROM ./{file.name}"
    assert f'PARAMETER stop "{tiny.tokenizer().eos_token}"' in lines


@pytest.mark.parametrize(
    ("kind", "wrong", "message"),
    [
        ("f32", {"tokens": [1]}, r"turns a chat into the tokens \[1\]"),
        ("f32", {"stop_type": "limit"}, "does not stop at"),
        ("f32", {"completion_probabilities": [{"id": 7, "logprob": 0.0}]}, "log-probs differ from the model's"),
        ("q9", {}, "llama-quantize failed: main: invalid ftype"),
    ],
)
def test_a_file_that_fails_is_not_kept(llama, tmp_path, kind, wrong, message):
    tools = checkout(tmp_path / "tools", llama, **wrong)
    with pytest.raises(TreadleError, match=message):
        treadle.export(llama, tmp_path / "to", format="gguf", quantize=kind, llama_cpp=tools)
    assert not list((tmp_path / "to").iterdir())
