"""The tokens that begin and end a text, and those that stop generation."""

from typing import Any

from gguf import Keys

from ckptforge.errors import ConversionError
from ckptforge.schemas.messages import listing
from ckptforge_workers.checkpoint import Checkpoint, Json
from ckptforge_workers.description.fields import text_sections
from ckptforge_workers.findings import Findings
from ckptforge_workers.writers.gguf.container import Metadata
from ckptforge_workers.writers.gguf.tokenizer.vocabulary import Vocabulary

ROLE_KEYS = {
    "bos": Keys.Tokenizer.BOS_ID,
    "eos": Keys.Tokenizer.EOS_ID,
    "unk": Keys.Tokenizer.UNK_ID,
    "pad": Keys.Tokenizer.PAD_ID,
}
_STOPS_BY_NAME = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>")
_STOP_KEYS = (Keys.Tokenizer.EOT_ID, Keys.Tokenizer.EOM_ID)


def named_roles(vocabulary: Vocabulary, settings: Json) -> dict[str, int]:
    """The ids of the tokens that the tokenizer's files give a role."""
    named = {role: _text_of(settings.get(f"{role}_token")) for role in ROLE_KEYS}
    wanted = set(named.values())
    ids = {text: number for number, text in vocabulary.texts.items() if text in wanted}
    return vocabulary.roles | {role: ids[text] for role, text in named.items() if text in ids}


def _text_of(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) else token


def require_listed(vocabulary: Vocabulary, settings: Json, templates: str, findings: Findings) -> None:
    """A special token that only the settings name gets an id as transformers loads them, which no file tells."""
    lists = (settings.get(f"{kind}_special_tokens") or () for kind in ("additional", "extra"))
    others = [_text_of(token) for item in lists for token in (item.values() if isinstance(item, dict) else item)]
    needed = [_text_of(settings.get("eos_token")), *(text for text in others if text in templates)]
    if unlisted := sorted(set(filter(None, needed)).difference(vocabulary.texts.values())):
        message = f"The tokenizer's settings name {listing(unlisted, 4)}, but its vocabulary has no such token."
        advice = "Load the tokenizer and save it again with `save_pretrained`."
        findings.refuse("other_tokens", f"{message} {advice}", "unsupported_feature")


def roles_of(checkpoint: Checkpoint, vocabulary: Vocabulary, settings: Json) -> dict[str, int]:
    """llama.cpp takes an ordinary token for a bos or an eos that it is not given."""
    stated = {role: ids[0] for role in ("bos", "eos") if (ids := _stated(checkpoint, role, vocabulary))}
    roles = stated | named_roles(vocabulary, settings) | (vocabulary.adds or {})
    if "eos" not in roles:
        message = "Neither the tokenizer nor the config names the token that ends a text, which llama.cpp needs."
        raise ConversionError("incomplete_checkpoint", f"{message} Set eos_token_id with set_config.")
    return {"bos": roles["eos"]} | roles


def added_to_texts(vocabulary: Vocabulary, settings: Json) -> Metadata:
    """As in transformers, the settings count only where there is no post-processor to ask."""
    if vocabulary.adds is None:
        bos, eos = bool(settings.get("add_bos_token", True)), bool(settings.get("add_eos_token"))
    else:
        bos, eos = "bos" in vocabulary.adds, "eos" in vocabulary.adds
    return {Keys.Tokenizer.ADD_BOS: bos, Keys.Tokenizer.ADD_EOS: eos}


def further_stops(checkpoint: Checkpoint, vocabulary: Vocabulary, eos: int, findings: Findings) -> Metadata:
    """llama.cpp knows some by their text, and has keys for two more."""
    stated = _stated(checkpoint, "eos", vocabulary)
    unknown = [number for number in stated if number != eos and vocabulary.texts[number] not in _STOPS_BY_NAME]
    stops = [number for number in unknown if number in vocabulary.types][: len(_STOP_KEYS)]
    if rest := [vocabulary.texts[number] for number in unknown if number not in stops]:
        text = "GGUF has room for two further stop tokens, and none for ordinary ones."
        findings.warn("stops_left_out", f"{text} Give llama.cpp {listing(rest)}.")
    return dict(zip(_STOP_KEYS, stops, strict=False))


def _stated(checkpoint: Checkpoint, role: str, vocabulary: Vocabulary) -> list[int]:
    sections = (checkpoint.json("generation_config.json") or {}, *text_sections(dict(checkpoint.config)))
    values = (section.get(f"{role}_token_id") for section in sections)
    ids = (number for value in values for number in (value if isinstance(value, list) else [value]))
    return [number for number in dict.fromkeys(ids) if number in vocabulary.texts]
