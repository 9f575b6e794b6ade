"""Tiny models of every kind that the forward check has to feed."""

import torch
import transformers as hf

LAYERS = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = {**LAYERS, "vocab_size": 50, "max_position_embeddings": 24}
DECODER = {**TEXT, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
VISION = {**LAYERS, "image_size": 16, "patch_size": 4}
_HALF = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
SEQ2SEQ = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in _HALF.items()} | {
    "d_model": 16,
    "vocab_size": 50,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 2,
    "decoder_start_token_id": 2,
}
_LLAVA = {
    "text_config": {**DECODER, "model_type": "llama"},
    "vision_config": {**VISION, "model_type": "clip_vision_model"},
    "image_token_index": 49,
    "image_seq_length": 16,
    "vision_feature_layer": -1,
}
CONFIGS = {
    "BertForMaskedLM": TEXT,
    "BertForMultipleChoice": TEXT,
    "RobertaModel": TEXT,
    "MPNetModel": TEXT,
    "GPT2LMHeadModel": {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 24, "vocab_size": 50},
    "OPTForCausalLM": {**TEXT, "ffn_dim": 16, "word_embed_proj_dim": 16},
    "LlamaForCausalLM": {**DECODER, "max_position_embeddings": 131072},
    "BartForConditionalGeneration": {**SEQ2SEQ, "max_position_embeddings": 24},
    "BartForSequenceClassification": {**SEQ2SEQ, "max_position_embeddings": 24},
    "T5ForConditionalGeneration": {
        "d_model": 16,
        "d_ff": 16,
        "d_kv": 8,
        "num_layers": 1,
        "num_heads": 2,
        "vocab_size": 50,
        "decoder_start_token_id": 0,
    },
    "ViTForImageClassification": VISION,
    "DeiTModel": VISION,
    "Dinov2Model": VISION,
    "Dinov2WithRegistersModel": VISION,
    "SiglipVisionModel": VISION,
    "ResNetModel": {"embedding_size": 4, "hidden_sizes": [4], "depths": [1]},
    "CLIPModel": {"text_config": DECODER, "vision_config": VISION, "projection_dim": 8},
    "WhisperForConditionalGeneration": {
        **SEQ2SEQ,
        "num_mel_bins": 8,
        "max_source_positions": 50,
        "max_target_positions": 24,
        "begin_suppress_tokens": None,
    },
    "Wav2Vec2ForCTC": {
        **LAYERS,
        "conv_dim": [4, 4],
        "conv_stride": [20, 20],
        "conv_kernel": [20, 20],
        "num_conv_pos_embeddings": 4,
        "num_conv_pos_embedding_groups": 2,
    },
    "VisionEncoderDecoderModel": {
        "encoder": {**VISION, "model_type": "vit"},
        "decoder": {**SEQ2SEQ, "model_type": "trocr", "max_position_embeddings": 24},
        "decoder_start_token_id": 2,
        "pad_token_id": 1,
    },
    "LlavaForConditionalGeneration": _LLAVA,
    "LlavaNextForConditionalGeneration": {**_LLAVA, "image_grid_pinpoints": [[16, 32], [32, 32]]},
    "Idefics3ForConditionalGeneration": {
        "text_config": {**DECODER, "model_type": "llama"},
        "vision_config": VISION,
        "image_token_id": 49,
        "pad_token_id": 0,
    },
    "Qwen2VLForConditionalGeneration": {
        "text_config": {**DECODER, "rope_parameters": {"rope_type": "default", "mrope_section": [1, 1, 2]}},
        "vision_config": {"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2, "patch_size": 4},
        "image_token_id": 49,
    },
}


def save_tiny(name, folder, seed=0, **changes):
    torch.manual_seed(seed)
    kind = getattr(hf, name)
    fields = {key: dict(value) if isinstance(value, dict) else value for key, value in CONFIGS[name].items()}
    model = kind(kind.config_class(**fields | changes)).eval()
    model.save_pretrained(folder)
    return model
