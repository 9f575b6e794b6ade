"""What a LoRA run publishes behaves as the model that was being trained."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, LlamaForCausalLM

from ckptforge.hooks.transformers import ConvertCallback
from tests.service.hooks.kit import Recorder, llama, make_trainer, recorded, saved_base
from tests.service.hooks.loops import LOOPS
from tests.support.checks import contents

PROMPT = torch.tensor([[4, 9, 16, 25, 36, 5]])
LORA = {"r": 2, "lora_alpha": 8, "target_modules": ["q_proj", "k_proj", "up_proj"], "init_lora_weights": False}


def sharp_base(folder, **changes):
    """With weights large enough for positions to matter."""
    config = llama().config
    config.update({"initializer_range": 0.5, **changes})
    return saved_base(folder / "base", LlamaForCausalLM(config))


def unfreeze(model, part):
    for name, parameter in model.named_parameters():
        if part in name:
            parameter.requires_grad_()


def assert_behaves_as(output, live, kind=AutoModelForCausalLM):
    model, report = kind.from_pretrained(output, output_loading_info=True)
    assert not any(report.values()), report
    with torch.no_grad():
        torch.testing.assert_close(model(PROMPT).logits, live.eval()(input_ids=PROMPT).logits, atol=1e-4, rtol=1e-4)
    if model.can_generate():
        assert model.generate(PROMPT).tolist() == live.generate(input_ids=PROMPT).tolist()
    return model


@pytest.mark.parametrize("loop", LOOPS)
def test_rope_scaling_unfrozen_norms_and_a_new_end_token_are_kept(service, folder, loop):
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 10_000.0}
    base = AutoModelForCausalLM.from_pretrained(sharp_base(folder), rope_parameters=rope)
    live = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", **LORA))
    unfreeze(live, "norm")
    live.generation_config.update(eos_token_id=list(range(4, 37)), min_new_tokens=2, max_new_tokens=9)
    LOOPS[loop](folder, 2, None, None, {"client": service.url, "output": folder / "out", "wait": True}, live)
    published = assert_behaves_as(folder / "out", live)
    assert published.generate(PROMPT).shape[1] < PROMPT.shape[1] + 9
    assert AutoTokenizer.from_pretrained(folder / "out")("w7").input_ids == [7]


@pytest.mark.parametrize(
    ("tied", "options", "unfrozen"),
    [(True, {}, "embed_tokens"), (True, {"modules_to_save": ["lm_head"]}, "norm"), (False, {}, "q_proj.base_layer")],
)
def test_other_tensors_that_train_beside_the_adapter(service, folder, tied, options, unfrozen):
    base = AutoModelForCausalLM.from_pretrained(sharp_base(folder, tie_word_embeddings=tied))
    live = get_peft_model(base, LoraConfig(**LORA, **options))
    unfreeze(live, unfrozen)
    make_trainer(live, folder, [ConvertCallback(service.url, output=folder / "out", wait=True)], max_steps=2).train()
    assert_behaves_as(folder / "out", live)


@pytest.mark.parametrize("loop", LOOPS)
def test_of_two_adapters_the_one_in_use_is_merged(service, folder, loop):
    live = get_peft_model(AutoModelForCausalLM.from_pretrained(sharp_base(folder)), LoraConfig(**LORA))
    live.add_adapter("tuned", LoraConfig(**LORA | {"lora_alpha": 3}))
    live.set_adapter("tuned")
    LOOPS[loop](folder, 1, None, None, {"client": service.url, "output": folder / "out", "wait": True}, live)
    assert_behaves_as(folder / "out", live)


def test_an_adapter_that_transformers_added_itself(service, folder):
    live = AutoModelForCausalLM.from_pretrained(sharp_base(folder))
    live.add_adapter(LoraConfig(**LORA), "tuned")
    unfreeze(live, "norm")
    make_trainer(live, folder, [ConvertCallback(service.url, output=folder / "out", wait=True)], max_steps=1).train()
    assert_behaves_as(folder / "out", live)


@pytest.mark.parametrize("loop", LOOPS)
def test_only_the_adapter_is_published_if_that_is_all_that_was_trained(service, folder, loop, caplog):
    base = sharp_base(folder, attention_bias=True)
    live = get_peft_model(AutoModelForCausalLM.from_pretrained(base), LoraConfig(bias="all", **LORA))
    options = {"client": service.url, "output": {"uri": folder / "out", "format": "peft"}, "wait": True, "run": "one"}
    LOOPS[loop](folder, 1, None, None, options, live)
    published = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder / "out")
    torch.testing.assert_close(published(PROMPT).logits, live.eval()(PROMPT).logits)
    before = contents(folder / "out")
    unfreeze(live, "norm")
    LOOPS[loop](folder, 1, None, None, options, live)
    assert "An adapter has no place for" in caplog.text
    assert contents(folder / "out") == before


def test_a_classifier_keeps_its_labels(service, folder):
    def classifier(source, *labels):
        names = {"id2label": dict(enumerate(labels)), "label2id": {name: at for at, name in enumerate(labels)}}
        return AutoModelForSequenceClassification.from_pretrained(source, pad_token_id=3, **names)

    base = saved_base(folder / "sentiment", classifier(sharp_base(folder), "NEGATIVE", "POSITIVE"))
    live = get_peft_model(classifier(base, "clean", "toxic"), LoraConfig(task_type="SEQ_CLS", **LORA))
    trainer = make_trainer(live, folder, [ConvertCallback(service.url, output=folder / "out", wait=True)], max_steps=2)
    trainer.train_dataset = [row | {"labels": at % 2} for at, row in enumerate(trainer.train_dataset)]
    trainer.train()
    published = assert_behaves_as(folder / "out", live, AutoModelForSequenceClassification)
    assert published.config.id2label == {0: "clean", 1: "toxic"}


def test_the_best_step_has_its_own_norms(service, folder):
    """The Trainer itself ends on the best adapter with the last step's norms, which no step ever had."""
    live = get_peft_model(AutoModelForCausalLM.from_pretrained(sharp_base(folder)), LoraConfig(**LORA))
    unfreeze(live, "norm")
    callback = ConvertCallback(service.url, every="end", output=folder / "out", wait=True)
    best = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "score", "label_names": ["labels"]}
    trainer = make_trainer(live, folder, [Recorder(folder), callback], load_best_model_at_end=True, **best)
    trainer.compute_metrics = lambda _: {"score": float(trainer.state.global_step == 2)}
    trainer.train()
    live.load_state_dict(recorded(folder, 2))
    assert_behaves_as(folder / "out", live)


def test_a_lora_run_in_the_folder_of_a_full_one(service, folder):
    base = sharp_base(folder)
    make_trainer(AutoModelForCausalLM.from_pretrained(base), folder, [], max_steps=1).train()
    live = get_peft_model(AutoModelForCausalLM.from_pretrained(base), LoraConfig(**LORA))
    make_trainer(live, folder, [ConvertCallback(service.url, output=folder / "out", wait=True)], max_steps=1).train()
    assert_behaves_as(folder / "out", live)
