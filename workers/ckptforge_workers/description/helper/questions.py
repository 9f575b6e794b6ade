"""Each question, and what a failure to answer it means."""

import json
from typing import Any

import transformers

from ckptforge_workers.description.helper import building, facts, loading


def reply_to(question: dict[str, Any]) -> dict[str, Any]:
    """`answer`; or `unknown`, where this installation cannot tell; or `invalid`, where no loader would build it."""
    config = json.dumps(question["config"])
    release = f"transformers {transformers.__version__}"
    if question["config"]["model_type"] not in transformers.CONFIG_MAPPING:
        return {"unknown": f"{release} has no model type {question['config']['model_type'][:100]}"}
    try:
        if question["about"] == "classes":
            return {"answer": facts.of_config(building.configuration(config))}
        model = building.model(config, question["class"], question.get("built_in", "float32"))
        if question["about"] == "model":
            return {"answer": facts.of_model(model)}
        if question["about"] == "float32":
            return {"answer": loading.in_float32(model, question["built_in"])}
        if question["about"] == "read":
            return {"answer": facts.read_directly(model)}
        if question["about"] == "cuts":
            return {"answer": loading.cuts_weights(model)}
        if question["about"] == "stored":
            return {"answer": loading.stored_shapes(model)}
        if question["about"] == "renames":
            return {"answer": loading.renames(model, question["names"])}
        return {"answer": loading.placement(model, question["shapes"])}
    except (ImportError, OSError) as error:
        return {"unknown": f"{release} needs another package or the Hub to build it ({_said(error)})"}
    except Exception as error:
        return {"invalid": _said(error)}


def _said(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
