"""Converts the stored data of earlier format versions. No other module knows of them.

A migration maps the contents of profile.json, tensors.safetensors and documents.json to those of the next
version. It uses literals only, so that later changes to the code do not change its result.
"""

import re
from typing import Any

type _Contents = tuple[dict[str, Any], dict[str, Any], Any]

# Version 1 identifies a feature by its position in these lists.
_GENERATION_FEATURES = (
    "total_logprob", "sequence_probability", "mean_logprob", "min_logprob", "first_logprob", "last_logprob",
    "first_entropy", "mean_entropy", "max_entropy", "first_margin", "min_margin", "log_answer_length",
    "answer_question_overlap", "log_question_length", "has_passage", "question_passage_overlap",
    "is_answer_in_passage", "answer_passage_overlap", "window_5_overlap", "window_15_overlap",
)  # fmt: skip
_RETRIEVAL_FEATURES = (
    "is_lower_ranked_passage",
    "log_bm25",
    "normalized_bm25",
    "passage_cosine",
    "retrieval_margin",
)
_FINAL_FEATURES = ("is_unsteered", "first_token_rank", "hidden_states")
_FAQ_SCORES = ("answer_cosine", "max_question_cosine", "mean_question_cosine", "bm25", "rank_score")

# A stored spec lists every option in declaration order, so these patterns match only the specs of version 1.
_SPEC_REPLACEMENTS = (
    # An empty position list inserted no block.
    (r"^pli\(at=\[\], [^()]*\)\+?", ""),
    # Positions ignored per-layer settings, and a new block took those of its lower neighbour.
    (r"^(pli\([^()]*, c=[^,()]+)\)", r"\1, layer_settings=lower)"),
    # An empty path was equivalent to null.
    (r'(icd\([^()]*, adapter=)""', r"\1null"),
    (r'(icd\(.*, prompt=)""(?=, beta=)', r"\1null"),
)


def migrate_version_1(profile: dict[str, Any], tensors: dict[str, Any], documents: Any) -> _Contents:
    is_faq, is_lito = documents is not None and documents["faq"], profile["recipe"] == "lito"
    if is_faq:
        config = {"allow_refusals": documents.get("allow_refusals", False)}
        feature_names = [*_FAQ_SCORES, *(f"{name}_margin" for name in _FAQ_SCORES)]
    else:
        config = _convert_local_config(profile)
        feature_names = [*_GENERATION_FEATURES, *(_RETRIEVAL_FEATURES if documents else ()), *_FINAL_FEATURES]
    summary = {key: profile[key] for key in ("recipe", "dtype", "method", "rungs", "further")}
    new_profile = {
        "backend": "faq" if is_faq else "local",
        "backend_summary": summary | {"model": None if is_faq else profile["model"]["name"]},
        "backend_config": config,
        "selector": "lito" if is_lito else "linear",
        "feature_names": ["mean_hidden_state"] if is_lito else feature_names,
        "guard": _convert_guard_config(profile),
    }
    detector_keys = {"centre": "mean", "scale": "std", "basis": "basis", "limit": "threshold"}
    new_tensors = {
        "selector": tensors["selector"],
        "pipeline": tensors.get("stack", {}),
        "index": tensors.get("index", {}),
        "ood_detector": {detector_keys[key]: value for key, value in tensors.get("familiarity", {}).items()},
    }
    catalog = documents and {key: documents[key] for key in ("passages", "embedder", "vocabulary")}
    return (
        new_profile,
        new_tensors,
        catalog and catalog | {"embedded_fields": ["heading", "text"] if is_faq else ["content"]},
    )


def migrate_spec(spec: str) -> str:
    """Return the spec that selects the computation that `spec` selected in version 1."""
    for pattern, replacement in _SPEC_REPLACEMENTS:
        spec = re.sub(pattern, replacement, spec)
    return spec or "base"


def _convert_local_config(profile: dict[str, Any]) -> dict[str, Any]:
    return {
        "model": profile["model"],  # its signature is absent, so only the fingerprint is compared
        "dtype": profile["dtype"],
        "method": migrate_spec(profile["method"]),
        "generator": {
            "prompt": profile["prompt"],
            "recipe": profile["recipe"],
            "first_round": profile["rungs"],
            "second_round": profile["further"],
            "context_usage": profile["passages"],
            "allow_truncated": profile.get("allow_truncated", False),
        },
        "question_hashes": {"training": profile.get("trained", []), "held_out": profile.get("held_out")},
    }


def _convert_guard_config(profile: dict[str, Any]) -> dict[str, Any]:
    calibration = profile.get("calibration")
    return {
        "judge": profile["judge"],
        "dataset_name": profile["data"],
        "row_count": profile["rows"],
        "skipped": profile["skipped"],
        "second_round_range": profile["doubt"],
        "default_threshold": 0.5,
        "max_error": profile.get("max_error"),
        "calibration": calibration
        and {
            "thresholds": calibration["levels"],
            "group_count": calibration["groups"],
            "is_pooled": "pooled" in calibration and calibration["pooled"],
            "baseline_accuracy": calibration["plain_accuracy"],
            "probabilities": calibration["probabilities"],
            "labels": calibration["right"],
            "ood_scores": calibration["distances"],
        },
    }


MIGRATIONS = {1: migrate_version_1}  # by source version
