"""How each kind of model lays out its position table, by `model_type`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TextFamily:
    fields: tuple[str, ...] = ("max_position_embeddings",)  # that hold the table's length; the first is the one read
    reserved: int | None = 0  # rows before position 0; None where they end with the row `pad_token_id`
    uncounted: int = 0  # rows that the model adds to the config's number
    holds_audio: bool = False


OTHER_TEXT = TextFamily(("max_position_embeddings", "n_positions", "n_ctx"))
_TEXT_FAMILIES = {
    TextFamily(): "bert distilbert electra albert gpt_neo clip clip_text_model siglip siglip_text_model",
    TextFamily(("n_positions", "n_ctx", "max_position_embeddings")): "gpt2 gpt_bigcode",
    TextFamily(reserved=None): (
        "roberta xlm-roberta camembert longformer data2vec-text xlm-roberta-xl roberta-prelayernorm xmod ibert esm "
        "altclip_text_model clap_text_model"
    ),
    TextFamily(reserved=2): "mpnet",
    TextFamily(reserved=2, uncounted=2): "opt bart mbart biogpt mvp plbart trocr mra nystromformer yoso",
}
_TEXT = {model_type: family for family, types in _TEXT_FAMILIES.items() for model_type in types.split()}
_ENCODER_AND_DECODER = {
    "whisper": (TextFamily(("max_source_positions",), holds_audio=True), TextFamily(("max_target_positions",))),
    "led": (TextFamily(("max_encoder_position_embeddings",)), TextFamily(("max_decoder_position_embeddings",))),
}
DEFAULT_PAD_TOKEN_ID = 1
NAMES_WITH_RESERVED_ROWS = ("roberta.", "mpnet.", "embed_positions")

ANY_GRID = ("vit", "deit", "timm_wrapper")
SQUARE_GRID_ONLY = ("clip", "siglip", "dinov2", "llava", "idefics", "smolvlm", "blip")  # parts of a model_type
ANTIALIASED = ("dinov2_with_registers",)
GRID_TOKENS = ("cls_token", "dist_token", "distillation_token", "reg_token")
PATCH_KERNELS = (
    "patch_embed.proj.weight",
    "patch_embeddings.projection.weight",
    "patch_embedding.weight",
    "conv1.weight",
)


def text_family(model_type: str | None, name: str) -> TextFamily:
    if model_type in _ENCODER_AND_DECODER:
        encoder, decoder = _ENCODER_AND_DECODER[model_type]
        return decoder if "decoder" in name.split(".") else encoder
    return _TEXT.get(model_type or "", OTHER_TEXT)
