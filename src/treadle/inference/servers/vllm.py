"""A stock vLLM server as the sampler."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from treadle.errors import InputError, TreadleError, require
from treadle.inference.options import ServerOptions
from treadle.inference.requests import Sampling
from treadle.inference.servers.http import HttpClient, ServerError
from treadle.inference.servers.server import (
    SAME_ARCHITECTURE,
    SERVED_ADAPTER,
    HttpServer,
    ServerAnswer,
    ServerSetup,
    TokenRequest,
)
from treadle.model.weights.tensor_files import bytes_of

VERSION = "0.33.0"  # This module follows the source of that version of vLLM.

# These are values of vLLM's --logprobs-mode. Raw log-probs come before the temperature and the top-k or top-p cut.
_RAW = "raw_logprobs"
_PROCESSED = "processed_logprobs"
_PAUSE = "/pause?mode=abort"
_CLOSING_SECONDS = 5

# A setting that a request leaves out is taken from the model's generation_config.json or from the server's flags.
_FIXED_SETTINGS = {
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "watermarking": False,
    "ignore_eos": True,  # Only the stop tokens in the request end a reply.
    "skip_special_tokens": False,  # A stop string may hold a special token.
    "spaces_between_special_tokens": False,
    "logprobs": 0,  # This asks for the log-prob of the sampled token, and of no other.
    "return_token_ids": True,
    "return_tokens_as_token_ids": True,
    "return_weight_versions": True,
}


@dataclass(frozen=True, kw_only=True)
class VllmSetup(ServerSetup):
    logprobs_mode: str
    most_stop_strings: int
    can_sleep: bool


class VllmServer(HttpServer[VllmSetup]):
    """Talks to vLLM, through its completions route and the routes of its development mode."""

    software = f"vLLM {VERSION}"
    key_variable = "VLLM_API_KEY"
    length_flag = "--max-model-len"

    def __init__(
        self,
        options: ServerOptions,
        weightless: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        scratch: Path,
        check_stop: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(options, weightless, tokenizer, scratch, check_stop)
        # These weights' checksums have once been those of our files. The server fuses, shards or repacks the others.
        self._kept_as_sent: set[str] = set()

    @classmethod
    def read_setup(cls, http: HttpClient, options: ServerOptions, *, retry: bool) -> VllmSetup:
        info = _server_info(http, retry=retry)
        try:
            setup = _parse_setup(info)
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"{http.subject} does not describe itself as vLLM {VERSION} does ({error!r}). "
                "Check --rollout.url, or use that version."
            ) from None
        require(
            setup.can_sleep or not options.sleeps,
            f"{http.subject} cannot sleep. Start it with --enable-sleep-mode, or leave out --rollout.server_sleeps.",
        )
        _check_sampling(http, setup, options.sampling)
        return setup

    async def _post_request(self, request: TokenRequest) -> Any:
        sampling = request.sampling
        _check_sampling(self._http, self._setup, sampling)
        body = _FIXED_SETTINGS | {
            "model": request.adapter,
            "prompt": request.token_ids,
            "max_tokens": request.max_tokens,
            "seed": request.seed,
            "temperature": sampling.temperature,
            "top_k": sampling.top_k,
            "top_p": sampling.top_p,
            "stop_token_ids": sampling.stop_tokens,
            # These only save work. `generate` finds the other stop strings, and any that spans a sync.
            "stop": sampling.stop_strings[: self._setup.most_stop_strings],
        }
        return await self._http.post("/v1/completions", body)

    def _parse_answer(self, answer: Any) -> ServerAnswer:
        [choice] = answer["choices"]
        if choice["token_ids"] == []:
            return ServerAnswer(token_ids=[], logprobs=[], label_spans=[])
        return ServerAnswer(
            token_ids=choice["token_ids"],
            logprobs=choice["logprobs"]["token_logprobs"],
            label_spans=choice["weight_versions"],
        )

    def _pause_and_resume(self) -> None:
        if not self._fetch("/is_sleeping", "is_sleeping"):
            self._http.call("POST", _PAUSE)
            self._http.call("POST", "/resume")

    def _swap_weights(self, label: str, model: Path | None, adapter: Path | None, *, needs_earlier_sync: bool) -> bool:
        # Ask, since a killed run may have left the server asleep. To wake one that is awake would end a pause.
        is_asleep = self._fetch("/is_sleeping", "is_sleeping")
        if is_asleep:
            torch.cuda.empty_cache()  # The server needs the memory that training has used.
            self._http.call("POST", "/wake_up?tags=weights")
        self._http.call("POST", _PAUSE)
        if needs_earlier_sync:
            found_label = self._label_on_server()
            if found_label != self._label:
                self._note_lost_weights(str(found_label), self._interruptions)
                return False

        # The label goes first. A restart before it shows as the end of the pause, and one after it as the label's loss.
        self._http.call("POST", "/update_weight_version", {"new_version": label})
        if not self._fetch("/is_paused", "is_paused"):
            return False
        if model:
            reload = {"method": "reload_weights", "kwargs": {"weights_path": str(model)}}
            self._post_folder("/collective_rpc", reload, folder=model, requirement=SAME_ARCHITECTURE)
        if adapter:
            request = {"lora_name": SERVED_ADAPTER, "lora_path": str(adapter), "load_inplace": True}
            requirement = "supports --lora.targets (or drop --enable-lora)"
            self._post_folder("/v1/load_lora_adapter", request, folder=adapter, requirement=requirement)
        if not self._fetch("/reset_prefix_cache", "success", method="POST"):
            raise TreadleError(
                f"{self._http.subject} cannot drop the keys and values that the old weights computed. "
                "Restart it, with no other clients. The same command continues the run."
            )

        if is_asleep:
            self._http.call("POST", "/wake_up?tags=kv_cache")
        self._http.call("POST", "/resume")
        return self._label_on_server() == label

    def _label_on_server(self) -> str | None:
        return self._fetch("/weight_info", "weight_version")

    def _verify_checksums(self, model: Path) -> None:
        on_server = self._fetch("/weight_checker", "checksums", method="POST", body={"action": "checksum"})
        in_files = _checksums_in(model, names={_tensor_name(key) for key in on_server})
        equal = {key for key, checksum in on_server.items() if in_files.get(_tensor_name(key)) == checksum}
        stale = sorted(self._kept_as_sent - equal)
        if stale:
            raise TreadleError(
                "After a sync, the checksums of the server show that it has not taken the new "
                f"{_tensor_name(stale[0])}. Restart it with the flags in docs/reference/vllm.md."
            )
        self._kept_as_sent |= equal

    def sleep(self) -> None:
        if self._options.sleeps:
            self._interrupt()
            # Level 2 would also discard what no sync brings back, such as the base weights under an adapter.
            self._http.call("POST", "/sleep?level=1&mode=abort")

    def close(self) -> None:
        """Unload the adapter and delete the files. A sleeping server stays asleep, as the trainer holds the memory."""
        if self._adapter and self._label:
            self._http.timeout = min(self._http.timeout, _CLOSING_SECONDS)
            with suppress(ServerError):  # A failed server may be the reason why the run ends.
                self._http.call("POST", "/v1/unload_lora_adapter", {"lora_name": SERVED_ADAPTER}, retry=False)
        super().close()


def _server_info(http: HttpClient, *, retry: bool) -> Any:
    """Return the server's description of itself, and refuse a server that lacks the routes that a sync needs."""
    try:
        http.call("GET", "/v1/models", retry=retry)  # Of these three routes, only this one asks for the API key.
        info = http.call("GET", "/server_info?config_format=json", retry=retry)
        http.call("GET", "/weight_info", retry=retry)
    except ServerError as error:
        if error.status is None:
            remedy = "Start it as in docs/reference/vllm.md, wait until it is ready, and check --rollout.url."
        elif error.status == HTTPStatus.NOT_FOUND:
            remedy = (
                f"It must be vLLM {VERSION} or later, started with VLLM_SERVER_DEV_MODE=1. See docs/reference/vllm.md."
            )
        else:
            raise InputError(str(error)) from None
        raise InputError(f"{error.problem} {remedy}") from None
    return info


def _parse_setup(info: dict[str, Any]) -> VllmSetup:
    config = info["vllm_config"]
    variables = info["vllm_env"]
    model = config["model_config"]
    lora = config["lora_config"]
    # A server that was started with --lora-target-modules would ignore the rest of an adapter.
    takes_adapters = lora and variables["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] and not lora["target_modules"]
    return VllmSetup(
        context=model["max_model_len"],
        dtype=getattr(torch, model["dtype"].removeprefix("torch.")),
        most_running=config["scheduler_config"]["max_num_seqs"] * config["parallel_config"]["data_parallel_size"],
        most_adapter_rank=lora["max_lora_rank"] if takes_adapters else 0,
        logprobs_mode=model["logprobs_mode"],
        most_stop_strings=variables["VLLM_MAX_STOP_STRINGS"],
        can_sleep=model["enable_sleep_mode"],
    )


def _check_sampling(http: HttpClient, setup: VllmSetup, sampling: Sampling) -> None:
    """Refuse sampling settings under which the server's log-probs would not be those that training needs.

    Training needs them after the temperature and before the top-k or top-p cut. vLLM's come before both, or after both.
    """
    temperature = sampling.temperature
    require(
        temperature == 0 or 0.01 <= temperature <= 2,
        f"--rollout.temperature is {temperature:g}, and vLLM samples only between 0.01 and 2. Choose one of those.",
    )
    is_scaled = temperature not in (0, 1)
    is_cut = temperature > 0 and (sampling.top_k > 0 or sampling.top_p < 1)
    require(
        not (is_scaled and is_cut),
        "vLLM cannot give log-probs after the temperature and before the top-k or top-p cut, as training needs them. "
        "Use --rollout.temperature 1, or leave out --rollout.top_k and --rollout.top_p.",
    )
    if is_scaled:
        right_modes = [_PROCESSED]
        purpose = f"a temperature of {temperature:g}"
    elif is_cut:
        right_modes = [_RAW]
        purpose = "top-k or top-p"
    else:
        right_modes = [_RAW, _PROCESSED]
        purpose = "training"
    require(
        setup.logprobs_mode in right_modes,
        f"{http.subject} gives {setup.logprobs_mode}, which are wrong for {purpose}. "
        f"Start it with --logprobs-mode {right_modes[0]}.",
    )


def _tensor_name(checksum_key: str) -> str:
    """Return the tensor's name in a key of the server's checksums, which begins with the rank that holds it."""
    return checksum_key.rpartition(":")[2]


def _checksums_in(model: Path, *, names: set[str]) -> dict[str, str]:
    """Return the checksums, as vLLM computes them, of those of the named tensors that a model's folder has."""
    checksums = {}
    for file in model.glob("*.safetensors"):
        with safe_open(file, "pt") as stored:
            for name in names.intersection(stored.keys()):
                checksums[name] = hashlib.sha256(bytes_of(stored.get_tensor(name)).numpy().data).hexdigest()
    return checksums
