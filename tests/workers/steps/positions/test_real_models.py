import pytest
import torch
import transformers as hf
from PIL import Image

from tests.workers.steps.positions.helpers import resize

pytestmark = pytest.mark.hub


@torch.no_grad()
def test_roberta_at_1024_positions(hub_model, tmp_path):
    name = "FacebookAI/roberta-base"
    resize(hub_model(name), tmp_path / "out", length=1024)
    before, after = (hf.AutoModelForMaskedLM.from_pretrained(where) for where in (name, tmp_path / "out"))
    tokenizer = hf.AutoTokenizer.from_pretrained(tmp_path / "out")
    short = tokenizer("The capital of France is <mask>.", return_tensors="pt")
    torch.testing.assert_close(after(**short).logits, before(**short).logits)
    tokens = torch.tensor([tokenizer("A long text. " * 400).input_ids[: tokenizer.model_max_length]])
    logits = after(tokens).logits
    assert logits.shape[1] == 1024
    assert logits.isfinite().all()


@torch.no_grad()
def test_vit_at_384_pixels(hub_model, tmp_path):
    name = "google/vit-base-patch16-224"
    resize(hub_model(name), tmp_path / "out", image_size=384)
    before, after = (hf.ViTForImageClassification.from_pretrained(where) for where in (name, tmp_path / "out"))
    image = Image.effect_mandelbrot((500, 400), (-2, -1, 1, 1), 50).convert("RGB")
    pixels = hf.ViTImageProcessorPil.from_pretrained(tmp_path / "out")(image, return_tensors="pt").pixel_values
    assert pixels.shape == (1, 3, 384, 384)
    want = before(pixels, interpolate_pos_encoding=True).logits
    torch.testing.assert_close(after(pixels).logits, want, atol=1e-4, rtol=1e-4)
