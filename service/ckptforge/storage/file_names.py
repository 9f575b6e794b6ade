"""What a file is, by its name: to a reader, to a hook that holds it, and to a loader of an output."""

import re
from collections.abc import Iterable, Mapping

from ckptforge.storage import locations

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
CHAT_TEMPLATE = "chat_template.jinja"
SENTENCE_MODULES = "modules.json"
INDEX_SUFFIX = ".index.json"
# Each in the order that loaders prefer them.
MODEL_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
MODEL_CARD = "README.md"
GGUF_FILE = "model.gguf"
TRAINER_STATE = "trainer_state.json"
ACCELERATE_FOLDER = "pytorch_model_fsdp_0"
DEEPSPEED_POINTERS = ("latest", "latest_universal")
TRACKER = "latest_checkpointed_iteration.txt"  # in the folder of a run of Megatron or verl
MEGATRON_RANK_FOLDER = re.compile(r"mp_rank_[0-9]{2,3}(_[0-9]{3,4}){0,2}")
MEGATRON_RANK_FILE = "model_optim_rng.pt"
MEGATRON_BACKEND = "metadata.json"
MEGATRON_COMMON = "common.pt"
BRIDGE_CONFIG = "run_config.yaml"  # where Megatron-Bridge records a run's options
TRANSFORMER_CONFIG = "transformer_config.json"  # where verl does
NEMO_CONFIG = "model.yaml"  # and NeMo
FSDP_CONFIG, LORA_TRAIN_META = "fsdp_config.json", "lora_train_meta.json"  # verl's
META_PARAMS = "params.json"
# One rank's share of a model, as verl, Meta and torch's HuggingFaceStorageWriter name it.
VERL_RANK = re.compile(r"model_world_size_(?P<world>[0-9]{1,6})_rank_[0-9]{1,6}\.pt")
CONSOLIDATED = re.compile(r"consolidated\.(?P<rank>[0-9]{2})\.pth")
RANK_SAFETENSORS = re.compile(r"shard-(?P<rank>[0-9]+)-model-[0-9]+-(?P<count>of-[0-9]+)\.safetensors")
SHARD = re.compile(r"(?P<stem>[^/]+)-(?P<number>[0-9]{3,6})-of-(?P<count>[0-9]{3,6})(?P<suffix>\.[\w.]+)")

GPTQ_CONFIG, MODELOPT_CONFIG = "quantize_config.json", "hf_quant_config.json"
QUANTIZER_CONFIGS = (GPTQ_CONFIG, MODELOPT_CONFIG, "quantization_config.json")
# What a model needs beside its weights. Training state, adapters and code are not among them.
SIDE_FILE = re.compile(
    r"""(config|generation_config|quantize_config|quantization_config|hf_quant_config)\.json
    | (tokenizer|tokenizer_config|special_tokens_map|added_tokens|normalizer|tekken|entity_vocab|emoji)\.json
    | vocab(-src|-tgt)?\.(json|txt) | target_vocab\.json | merges\.txt | bpe\.codes | dict\.txt
    | (word_shape|word_pronunciation|byte_maps)\.json | prophetnet\.tokenizer
    | [\w.-]*(tokenizer|spiece|sentencepiece|spm|tiktoken)[\w.-]*\.model(\.v\w+)? | [\w.-]+\.(tiktoken|spm)
    | chat_template\.(json|jinja)
    | (processor|preprocessor|video_preprocessor|feature_extractor|audio_tokenizer)_config\.json
    | spk_dict\.pt | value_head\.(safetensors|bin)
    | (modules|sentence_\w+_config|config_sentence_transformers)\.json
    | (?i:(?!adapter_)([\w -]+[ _-])?(licen[cs]es?|notices?|copying|use_policy)([ _-]([\w -]|\.\d)+)?
        (\.(txt|md|rst|pdf|apache|mit|bsd|model))?)""",
    re.VERBOSE,
)
# Beside an adapter, a folder that may hold a part of the model which was trained whole.
COMPANION_FOLDER = re.compile(r"vision|visual|tower|projector|connector|encoder|resampler|merger|embed|head")
SENTENCE_MODULE = re.compile(r"\d+_\w+")  # sentence-transformers' folders: 1_Pooling, 2_Dense
TOKENIZER_FILE = re.compile(
    r"^tokenizer|_tokens|vocab|merges|tekken|chat_template|bpe|dict\.txt|\.(model|tiktoken|spm)"
)
TRAINABLES = "non_lora_trainables"  # the stem of the file with what was trained beside an adapter
# DeepSpeed's optimizer files are not among these: they hold the master weights.
TRAINING_STATE = re.compile(r"(training_args|optimizer|scheduler|scaler|sampler|(rng|latest_train)_state)(_\d+)?\.\w+")
_FOR_PEOPLE = re.compile(
    r"(?i)(readme|licen[cs]e|notice)([._-][\w-]+)?(\.(txt|rst))?|.*\.(md|pdf|png|jpe?g|gif|svg|webp)"
)
_WEIGHTS = re.compile(r"[^.].*\.(safetensors|pt|pth|bin|ckpt)(\.index\.json)?", re.DOTALL)
_SIGNPOSTS = {*DEEPSPEED_POINTERS, TRACKER, MEGATRON_BACKEND, BRIDGE_CONFIG, TRANSFORMER_CONFIG}
_SIGNPOSTS |= {NEMO_CONFIG, FSDP_CONFIG, LORA_TRAIN_META, META_PARAMS}
_LEADS_A_READER = re.compile(r"\.metadata|.*\.index\.json|(.*\.)?ckptforge\.json|.*\.jinja", re.DOTALL)
_LOOKED_FOR = re.compile(r"(?P<kind>diffusion_|adapter_|)(pytorch_)?model\.(?P<format>safetensors|bin)(\.index\.json)?")
_FORMAT_BY_SUFFIX = {".safetensors": "safetensors", ".pt": "torch", ".pth": "torch", ".bin": "torch", ".gguf": "gguf"}


def holds_weights(name: str) -> bool:
    """A file of weights, or the index of several."""
    return bool(_WEIGHTS.fullmatch(name)) and not TRAINING_STATE.fullmatch(name)


def is_weights(name: str) -> bool:
    """The same, or a file that only has pieces of them."""
    return holds_weights(name) or name.endswith(".distcp")


def describes_model(name: str) -> bool:
    return name == ADAPTER_CONFIG or bool(SIDE_FILE.fullmatch(name))


def is_for_people(name: str) -> bool:
    """A model card, a licence or a picture, which no loader reads."""
    return bool(_FOR_PEOPLE.fullmatch(name)) and not holds_weights(name)


def is_input(name: str) -> bool:
    """Whether a conversion may open it."""
    is_signpost = name in _SIGNPOSTS or bool(_LEADS_A_READER.fullmatch(name))
    return is_signpost or is_weights(name) or describes_model(name)


def format_of_single_file(uri: str) -> str | None:
    """The format that a location's ending names; None for a folder."""
    return next((format for suffix, format in _FORMAT_BY_SUFFIX.items() if uri.rstrip("/").endswith(suffix)), None)


def single_file_of(output: str | None) -> str | None:
    return locations.name(output) if output and format_of_single_file(output) and locations.parent(output) else None


def manifest_name(single_file: str | None) -> str:
    return f"{single_file}.ckptforge.json" if single_file else "ckptforge.json"


def marker_name(manifest: str) -> str:
    return f"{manifest}.in-progress"


def leads_to_weights(name: str) -> bool:
    """A loader starts from such a file, so changing it is what switches models. Shards count only through an index."""
    return name == GGUF_FILE or bool(_LOOKED_FOR.fullmatch(name))


def in_loading_order(names: Iterable[str]) -> list[str]:
    """Weights come before an index, which makes loaders expect them."""
    return sorted(names, key=lambda name: (name.endswith(".json"), name))


def is_looked_for(name: str) -> bool:
    """A loader that is given the folder could take this for the model."""
    return name == ADAPTER_CONFIG or bool(_LOOKED_FOR.fullmatch(name))


def hides(name: str, other: str) -> bool:
    """Whether a loader that is given a folder with both files would take `name`. Loaders prefer safetensors."""
    new, old = _LOOKED_FOR.fullmatch(name), _LOOKED_FOR.fullmatch(other)
    if not (new and old) or name == other or new["kind"] != old["kind"]:
        return False
    return new["format"] in ("safetensors", old["format"])


def weights_stem(config: Mapping[str, object], usual: str) -> str:
    return "diffusion_pytorch_model" if "_diffusers_version" in config and "model_type" not in config else usual


def is_tagged(shard: str) -> bool:
    """As are the shards of an output that has replaced another."""
    return bool(re.search(r"-[0-9a-f]{8}-[0-9]+-of-", shard))


def shards_among(names: Iterable[str]) -> list[str]:
    return list(filter(SHARD.fullmatch, names))
