"""vLLM 0.33.0's HTTP protocol, as far as treadle uses it, on the stock forward pass of a tiny model.

vLLM ignores a field that it does not know. This refuses it, and notes in `misuse` what would go wrong silently there.
"""

import copy
import hashlib
import json
import threading
from collections import defaultdict
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, TopKLogitsWarper, TopPLogitsWarper

import tiny

NEUTRAL = {"min_p": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0, "watermarking": False}
OPEN = ("/v1/models", "/v1/completions")  # without VLLM_SERVER_DEV_MODE


class Refusal(Exception):
    def __init__(self, status, message="injected"):
        self.status, self.message = status, message


class Hangup(Exception):
    """The connection closes with no answer."""


class StandIn:
    """Attributes are its flags. `faults[path]` holds exceptions or functions, one for each of the next calls."""

    def __init__(self, folder):
        self.folder, self.tokenizer = folder, tiny.tokenizer()
        self.logprobs_mode, self.max_model_len, self.dtype = "raw_logprobs", 512, torch.float32
        self.dev_mode, self.sleep_mode, self.max_lora_rank, self.key = True, False, 0, None
        self.faults, self.rewrite = defaultdict(list), lambda choice: None
        self.hold_after, self.held = None, threading.Semaphore(0)  # a reply waits after so many tokens, to be aborted
        self.ignores_reloads = False
        self.calls, self.misuse, self.seeds = [], [], []
        self._state, self._aborts, self._starts = threading.Condition(), 0, 0
        self.restart()
        self._http = _Server(("127.0.0.1", 0), _Handler)
        self._http.stand_in = self
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    def restart(self):
        with self._state:
            self.model, self.adapters, self.label = self._read(self.folder), {}, "default"
            self.paused, self.rejects, self.asleep, self._cached = False, False, set(), False
            self._starts += 1
            self._state.notify_all()

    def close(self):
        with self._state:
            self._starts += 1
            self._state.notify_all()
        self._http.shutdown()
        self._http.server_close()

    def _read(self, folder):
        model, report = AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
        )
        self.misuse += [f"{kind}: {keys}" for kind, keys in report.items() if keys]
        return copy.deepcopy(model).eval()  # not mapped to files that are about to go

    def answer(self, method, target, headers, body):
        path, query = urlsplit(target).path, dict(parse_qsl(urlsplit(target).query))
        self.calls.append(path)
        if self.faults[path]:
            fault = self.faults[path].pop(0)
            if isinstance(fault, Exception):
                raise fault
            fault()
        if self.key and path.startswith("/v1") and headers.get("Authorization") != f"Bearer {self.key}":
            raise Refusal(401, "Unauthorized")
        route = getattr(self, f"{method.lower()}{path.replace('/', '_')}", None)
        if not route or not (self.dev_mode or path in OPEN) or ("lora" in path and not self.max_lora_rank):
            raise Refusal(404, "Not Found")
        try:
            if path in ("/v1/completions", "/generate"):
                return route(**body)
            with self._state:
                self._state.notify_all()
                return route(**query, **body)
        except TypeError as error:
            self.misuse.append(str(error))
            raise Refusal(400, str(error)) from error

    def get_v1_models(self):
        return {"object": "list", "data": [{"id": name} for name in (self.folder, *self.adapters)]}

    def get_server_info(self, config_format="text"):
        model = {"logprobs_mode": self.logprobs_mode, "max_model_len": self.max_model_len, "dtype": str(self.dtype)}
        config = {
            "model_config": model | {"enable_sleep_mode": self.sleep_mode},
            "lora_config": {"max_lora_rank": self.max_lora_rank, "target_modules": None}
            if self.max_lora_rank
            else None,
            "scheduler_config": {"max_num_seqs": 4},
            "parallel_config": {"data_parallel_size": 1},
        }
        variables = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": bool(self.max_lora_rank), "VLLM_MAX_STOP_STRINGS": 4}
        return {"vllm_config": config if config_format == "json" else str(config), "vllm_env": variables}

    def get_weight_info(self):
        return {"weight_version": self.label}

    def post_update_weight_version(self, new_version):
        self.label = new_version
        return {"success": True, "new_version": new_version}

    def get_is_paused(self):
        return {"is_paused": self.paused}

    def get_is_sleeping(self):
        return {"is_sleeping": self.paused or bool(self.asleep)}

    def post_pause(self, mode="abort", clear_cache="true"):
        assert mode == "abort"
        self.paused = self.rejects = True
        self._aborts += 1
        self._cached &= clear_cache != "true"
        return {"status": "paused"}

    def post_resume(self):
        if self.asleep:
            self.misuse.append("resumed while asleep")
        self.paused = self.rejects = False
        return {"status": "resumed"}

    def post_reset_prefix_cache(self):
        self._cached = False
        return {"success": True}

    def post_sleep(self, level="1", mode="abort"):
        assert (level, mode) == ("1", "abort")
        self.paused, self.asleep, self._cached = True, {"weights", "kv_cache"}, False
        self._aborts += 1
        return {"status": "sleeping", "level": 1}

    def post_wake_up(self, tags=None):
        self.asleep -= {tags} if tags else self.asleep
        if not self.asleep:  # even where it was only paused
            self.paused = self.rejects = False
        return {"status": "sleeping" if self.asleep else "awake", "tags": tags and [tags]}

    def _before_change(self, folder, status):
        if not Path(folder).is_absolute() or not Path(folder).is_dir():
            raise Refusal(status, f"No such folder: {folder}")
        restarted = self.label == "default"
        if "weights" in self.asleep or not (self.paused or restarted) or (self._cached and not restarted):
            self.misuse.append("weights changed while asleep, running, or with a cache")

    def post_collective_rpc(self, method, kwargs):
        assert (method, list(kwargs)) == ("reload_weights", ["weights_path"])
        self._before_change(kwargs["weights_path"], 500)
        if not self.ignores_reloads:
            self.model = self._read(kwargs["weights_path"])
        self.received = load_file(Path(kwargs["weights_path"]) / "model.safetensors")
        self.adapters = {name: (path, None) for name, (path, _) in self.adapters.items()}
        return {"results": [None]}

    def post_weight_checker(self, action):
        assert action == "checksum"
        digests = {
            name: hashlib.sha256(weight.detach().numpy()).hexdigest() for name, weight in self.model.named_parameters()
        }
        return {"checksums": {f"dp0:pp0:pcp0:tp0:{name}": digest for name, digest in digests.items()}}

    def post_v1_load_lora_adapter(self, lora_name, lora_path, load_inplace=False):
        if lora_name in self.adapters and not load_inplace:
            raise Refusal(400, f"The lora adapter '{lora_name}' has already been loaded.")
        self._before_change(lora_path, 404)
        self.adapters[lora_name] = (lora_path, None)  # read at its first use, as after an eviction
        return f"Success: LoRA adapter '{lora_name}' added successfully."

    def post_v1_unload_lora_adapter(self, lora_name):
        if not self.adapters.pop(lora_name, None):
            raise Refusal(404, f"The lora adapter '{lora_name}' cannot be found.")
        return f"Success: LoRA adapter '{lora_name}' removed successfully."

    def _served(self, name):
        if name is None:
            return self.model
        path, model = self.adapters[name]
        if model is None:
            model, config = copy.deepcopy(self.model), json.loads((Path(path) / "adapter_config.json").read_text())
            assert config["r"] <= self.max_lora_rank and not config["modules_to_save"]
            tensors = load_file(Path(path) / "adapter_model.safetensors")
            for key in (key for key in tensors if key.endswith(".lora_A.weight")):
                layer = model.get_submodule(key.removeprefix("base_model.model.").removesuffix(".lora_A.weight"))
                product = tensors[key.replace("lora_A", "lora_B")] @ tensors[key]
                divisor = config["r"] ** 0.5 if config["use_rslora"] else config["r"]  # as in vLLM's PEFTHelper
                layer.weight.data += config["lora_alpha"] / divisor * product
            self.adapters[name] = (path, model)
        return model

    def post_v1_completions(
        self,
        *,
        prompt,
        max_tokens,
        seed,
        temperature,
        top_k,
        top_p,
        model=None,
        stop=(),
        stop_token_ids=(),
        ignore_eos=False,
        skip_special_tokens=True,
        spaces_between_special_tokens=True,
        logprobs=None,
        return_token_ids=False,
        return_tokens_as_token_ids=False,
        return_weight_versions=False,
        **rest,
    ):
        if rest != NEUTRAL:
            raise TypeError(f"unknown, or left to the server's defaults: {dict(rest.items() ^ NEUTRAL.items())}")
        if len(prompt) + max_tokens > self.max_model_len or len(stop) > 4 or not 0 <= seed < 2**63:
            raise Refusal(400, "The context is too short, there are too many stop strings, or the seed is too large.")
        ends = {*stop_token_ids, *([] if ignore_eos else [self.tokenizer.eos_token_id])}
        tokens, scores, spans, reason = [], [], [], None
        noise = torch.Generator().manual_seed(seed)
        with self._state:
            if model is not None and model not in self.adapters:
                raise Refusal(404, f"The model `{model}` does not exist.")
            if self.rejects:
                raise Refusal(503, "Generation is paused. Please retry after it resumes.")
            self.seeds.append(seed)
            began, hold_after = (self._starts, self._aborts), self.hold_after
        while not reason:
            with self._state, torch.no_grad():
                if len(tokens) == hold_after:
                    self.held.release()
                while began == (self._starts, self._aborts) and (self.paused or len(tokens) == hold_after):
                    self._state.wait()
                if began[0] != self._starts:
                    raise Hangup
                if began[1] != self._aborts:
                    reason = "abort"
                    break
                logits = self._served(model)(torch.tensor([prompt + tokens]), use_cache=False).logits[:, -1]
                self._cached, label = True, self.label
            token, score = self._draw(logits, temperature, top_k, top_p, noise)
            if not spans or spans[-1]["version"] != label:
                spans.append({"version": label, "start": len(tokens)})
            tokens.append(token)
            scores.append(score)
            spans[-1]["end"] = len(tokens)
            text = self.tokenizer.decode(tokens, skip_special_tokens=skip_special_tokens) if stop else ""
            stopped = token in ends or any(string in text for string in stop)
            reason = "stop" if stopped else "length" if len(tokens) == max_tokens else None
        choice = {
            "finish_reason": reason,
            "token_ids": tokens if return_token_ids else None,
            "logprobs": None if logprobs is None else {"token_logprobs": scores},
            "weight_versions": spans if return_weight_versions else None,
        }
        self.rewrite(choice)
        return {"choices": [choice]}

    def _draw(self, logits, temperature, top_k, top_p, noise):
        processed, token = logits, logits.argmax().item()
        if temperature:
            processed = logits / temperature
            processed = TopKLogitsWarper(top_k)(None, processed) if top_k else processed
            processed = TopPLogitsWarper(top_p)(None, processed) if top_p < 1 else processed
            token = torch.multinomial(processed.softmax(-1), 1, generator=noise).item()
        return token, (logits if self.logprobs_mode == "raw_logprobs" else processed).log_softmax(-1)[0, token].item()


class SglangStandIn(StandIn):
    """The same behind SGLang's routes, as its source has them at 1.0.1."""

    def get_server_info(self):
        return {"context_length": None, "max_req_input_len": 506, "dtype": "float32", "max_running_requests": None}

    def get_model_info(self):
        return {"weight_version": self.label}

    def post_pause_generation(self, mode):
        self.post_pause(mode)

    def post_continue_generation(self):
        self.post_resume()

    def post_update_weights_from_disk(self, model_path, weight_version, flush_cache):
        assert flush_cache
        self.post_collective_rpc("reload_weights", {"weights_path": model_path})
        self.label = weight_version
        return {"success": True, "message": "", "num_paused_requests": 0}

    def post_generate(self, input_ids, sampling_params, return_logprob):
        given, self.logprobs_mode = sampling_params, "processed_logprobs"
        assert return_logprob and given["top_k"] == -1
        same = {name: given[name] for name in ("temperature", "top_p", "stop_token_ids")}
        wanted = {"logprobs": 0, "return_token_ids": True, "return_weight_versions": True, "top_k": 0}
        (choice,) = self.post_v1_completions(
            prompt=input_ids,
            max_tokens=given["max_new_tokens"],
            seed=given["sampling_seed"],
            **same,
            **wanted,
            **NEUTRAL,
        )["choices"]
        pairs = zip(choice["logprobs"]["token_logprobs"], choice["token_ids"], strict=True)
        drawn = [[logprob, token, None] for logprob, token in pairs]
        return {
            "meta_info": {
                "output_token_logprobs": drawn,
                "weight_version": self.label,
                "weight_versions": choice["weight_versions"],
            }
        }


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        try:
            status, answer = 200, self.server.stand_in.answer(self.command, self.path, self.headers, body)
        except Hangup:
            return
        except Refusal as refusal:
            status, answer = refusal.status, {"error": {"message": refusal.message, "code": refusal.status}}
        except Exception as error:
            self.server.stand_in.misuse.append(repr(error))
            status, answer = 500, {"error": {"message": repr(error), "code": 500}}
        data = (answer if isinstance(answer, str) else json.dumps(answer)).encode()
        with suppress(ConnectionError):  # the client has cancelled
            self.send_response(status)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

    do_GET = do_POST

    def log_message(self, *args):
        pass
