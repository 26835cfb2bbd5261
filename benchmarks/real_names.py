"""The files that real_models.py builds. Both environments import this, so it needs nothing."""

FOUR_BIT = ("minilm_q4", "minilm_q4f16", "minilm_bnb4")
# The float32 networks, which the suite times.
FLOAT32 = (
    *("minilm", "piper", "kokoro", "silero", "silero_16k", "wav2vec2"),
    *("whisper_enc", "whisper_dec", "whisper_step"),
    *("ocr_cls", "ocr4_det", "ocr4_rec", "ocr6_det", "ocr6_rec"),
)
NAMES = (
    *("minilm", "minilm_quantized", "minilm_int8", "minilm_uint8", "minilm_fp16"),
    *("minilm_ortsaved", "minilm_ortopt", *FOUR_BIT),
    *("piper", "kokoro", "kokoro_quantized", "silero", "silero_16k", "wav2vec2"),
    *("whisper_enc", "whisper_dec", "whisper_dec_dynq", "whisper_step"),
    *("ocr_cls", "ocr4_det", "ocr4_rec", "ocr6_det", "ocr6_rec"),
    *("ocr6_det_qdq", "ocr6_det_qop", "ocr6_det_dynq"),
    *("skl_pipeline", "skl_pipeline_nozip", "skl_gbt", "skl_forest", "skl_svc"),
)
