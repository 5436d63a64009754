"""Says which settings enter the checksum that a stored journal is found by, so that a new flag changes no checksum.

A flag counts if it is set. At its default, it counts only if the first release with journals had it.
"""

from collections.abc import Collection
from typing import Any

# These are the flags that entered that release's checksums, by their groups. Never add to them.
_RELEASED_BY_GROUP = {
    "": "aux_loss_weight batch_size deterministic from_scratch objective precision quantize reward seed",
    "data.": "last_reply_only max_length overlong ramp_steps shuffle stream template_kwargs test_share valid_share",
    "distill.": "divergence on_policy teacher temperature",
    "grpo.": "advantages average baseline clip clip_high entropy kl length_penalty_tokens loss ratio scale_advantages "
    "teacher teacher_weight",
    "lora.": "alpha dropout rank targets tokens",
    "optim.": "betas clip_norm eps floor freeze lr lr_scale momentum name no_decay schedule warmup_steps weight_decay "
    "wsd_share",
    "ppo.": "clip critic critic_lr_scale gamma kl lam value_clip value_weight whiten",
    "replay.": "episodes groups pick start",
    "rollout.": "agent correction_cap environment group_size mask_truncated max_calls max_new_tokens max_staleness "
    "max_turns only passes redraws reuse_routing reward_each_group saved steps_per_episode stop temperature tools "
    "top_k top_p",
}
_RELEASED = {group + name for group, names in _RELEASED_BY_GROUP.items() for name in names.split()}


def counted_in_checksum(
    identity: dict[str, str], settings: dict[str, Any], *, unset: Collection[str]
) -> tuple[dict[str, str], dict[str, Any]]:
    """Return a run's identity and its settings, without the flags that are `unset` and newer than the release."""
    left_out = set(unset) - _RELEASED
    left_out_keys = {f"--{flag}" for flag in left_out}
    counted_identity = {key: value for key, value in identity.items() if key not in left_out_keys}
    counted_settings = {flag: value for flag, value in settings.items() if flag not in left_out}
    counted_settings["deterministic"] = bool(settings["deterministic"])  # In the release, it could not be None.
    return counted_identity, counted_settings
