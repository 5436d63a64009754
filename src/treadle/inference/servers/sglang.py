"""A stock SGLang server as the sampler. This follows the source of SGLang 1.0.1, and has met no real server."""

from pathlib import Path
from typing import Any

import torch

from treadle.errors import InputError, require
from treadle.inference.options import ServerOptions
from treadle.inference.servers.http import HttpClient, ServerError
from treadle.inference.servers.server import SAME_ARCHITECTURE, HttpServer, ServerAnswer, ServerSetup, TokenRequest

_DEFAULT_MOST_RUNNING = 256  # for a server that was started without --max-running-requests
_DTYPES = {"float32": torch.float32, "float": torch.float32, "half": torch.float16, "float16": torch.float16}


class SglangServer(HttpServer[ServerSetup]):
    """Talks to SGLang, which always gets the merged model.

    Its log-probs are taken after the temperature and before any top-k or top-p cut, as training needs them.
    """

    software = "SGLang 1.0"
    key_variable = "SGLANG_API_KEY"
    length_flag = "--context-length"

    @classmethod
    def read_setup(cls, http: HttpClient, options: ServerOptions, *, retry: bool) -> ServerSetup:
        require(not options.sleeps, "--rollout.server_sleeps works only with vLLM. Give SGLang GPUs of its own.")
        try:
            info = http.call("GET", "/server_info", retry=retry)
            longest_input = info["max_req_input_len"]
            return ServerSetup(
                context=min(info["context_length"] or longest_input, longest_input),
                dtype=_DTYPES.get(info["dtype"], torch.bfloat16),
                most_running=info["max_running_requests"] or _DEFAULT_MOST_RUNNING,
            )
        except ServerError as error:
            raise InputError(
                f"{error.problem} Start it as in docs/reference/vllm.md, and check --rollout.url."
            ) from None
        except (KeyError, TypeError) as error:
            raise InputError(f"{http.subject} does not describe itself as {cls.software} does ({error!r}).") from None

    async def _post_request(self, request: TokenRequest) -> Any:
        sampling = request.sampling
        settings = {
            "max_new_tokens": request.max_tokens,
            "temperature": sampling.temperature,
            "sampling_seed": request.seed % 2**31,
            "top_k": sampling.top_k or -1,
            "top_p": sampling.top_p,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "stop_token_ids": sampling.stop_tokens,
            "stop": sampling.stop_strings or None,
            "no_stop_trim": True,
            "skip_special_tokens": False,
            "spaces_between_special_tokens": False,
        }
        body = {"input_ids": request.token_ids, "sampling_params": settings, "return_logprob": True}
        return await self._http.post("/generate", body)

    def _parse_answer(self, answer: Any) -> ServerAnswer:
        info = answer["meta_info"]
        entries = info.get("output_token_logprobs") or []  # An aborted request may have none.
        spans = info.get("weight_versions")
        if not spans:
            spans = [{"version": info["weight_version"], "start": 0, "end": len(entries)}]
        return ServerAnswer(
            token_ids=[token_id for _, token_id, *_ in entries],
            logprobs=[logprob for logprob, *_ in entries],
            label_spans=spans,
        )

    def _pause_and_resume(self) -> None:
        self._http.call("POST", "/pause_generation", {"mode": "abort"})
        self._http.call("POST", "/continue_generation", {})

    def _swap_weights(self, label: str, model: Path | None, adapter: Path | None, *, needs_earlier_sync: bool) -> bool:
        assert model and not adapter
        self._http.call("POST", "/pause_generation", {"mode": "abort"})
        update = {"model_path": str(model), "weight_version": label, "flush_cache": True}
        self._post_folder("/update_weights_from_disk", update, folder=model, requirement=SAME_ARCHITECTURE)
        self._http.call("POST", "/continue_generation", {})
        return self._fetch("/model_info", "weight_version") == label
