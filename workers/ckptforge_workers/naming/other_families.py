"""Model types that transformers renames when it saves them, in ways that the table does not have."""

_TYPES = """
altclip aria aria_text axk1 axk2 bailing_hybrid beam beit cohere_asr cohere_asr_v2 conditional_detr cosmos3_edge
cosmos3_omni d_fine deepseek_ocr2 deepseek_v4 deformable_detr detr dinov3_convnext dinov3_vit dory dots3_note
dots3_note_text ergo ernie4_5_vl_moe esm evolla exaone flint gemma4_unified glm5_next glm5_next_text
gradium_phonon_tts granite_speech_plus gte hrm_text hunyuan_vl hy_v3 hy_v4 hy_v4_vl hy_v4_vl_text
hyperclovax_vision_v2 inkling2 inkling2_loop inkling2_loop_text inkling2_text inkling_mm_model jina_embeddings_v3
kimi_k25 kimi_linear kolibri1 kolibri1_1 laguna lara_mini lfm3 lfm3_vl_vision liquid_codec llava_onevision1_5
llava_onevision1_5_vision lw_detr maskformer mellum mimi mimi_decoder mimi_encoder mimo_v2_flash minicpm5_moe
minimax_m3_vl mistral_large4 mistral_large4_text molmo2 molmo2_text molmo3 molmo3_text musicflamingo nemo_speechlm
nemotron_h_omni nomic_bert olmo_hybrid ovis2_5 paddleocr_vl param2moe pi0 pi05 pixio pp_chart2table pp_doclayout_v3
pp_doclayout_v4 qianfan_ocr qwen2_5_omni_thinker qwen3_omni_moe_thinker qwen3_vl_moe qwen4_exp_text qwen4_moe_text
radio rf_detr rt_detr rt_detr_v2 sam3_tracker sam3_tracker_video sapiens2 sarvam_mla sarvam_moe segformer step3p7
t5gemma2_encoder timesfm2_5 tipsv2 tipsv2_text_model tipsv2_vision_model unlimited_ocr vibevoice_asr videomae
voxtral_realtime yolos
"""
NOT_IN_THE_TABLE = frozenset(_TYPES.split())
