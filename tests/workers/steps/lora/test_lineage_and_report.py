import pytest
import torch
import transformers as hf
from peft.helpers import rescale_adapter_scale

from ckptforge_workers import load, plan
from tests.support.checks import assert_identical, read_model, refused
from tests.workers.steps.lora.models import Run, llama


def test_a_later_job_knows_the_adapter_however_it_is_stored(run):
    run.convert()
    run.wrapped.save_pretrained(run.folder / "pickled", safe_serialization=False)
    for adapter in (run.adapter, run.folder / "pickled", run.save_state_dict("module.")):
        with refused("already_merged", str(adapter)):
            run.convert(run.step(adapter=adapter), source=run.output, uri=run.folder / "twice")


def test_unmerging_gives_the_base_back_once(tmp_path):
    run = Run.of(tmp_path, llama(attention_bias=True), lora_bias=True)
    run.convert()
    undone = run.convert(run.step("unmerge_lora"), source=run.output, uri=tmp_path / "undone")
    torch.testing.assert_close(read_model(tmp_path / "undone"), read_model(run.base))
    assert ([entry.op for entry in undone.lineage], undone.warnings) == (["merge_lora", "unmerge_lora"], [])
    with refused("not_merged"):
        run.convert(run.step("unmerge_lora"), source=tmp_path / "undone", uri=tmp_path / "twice")
    assert run.check(source=tmp_path / "undone").warnings == []


@pytest.mark.parametrize("tied", [False, True])
def test_unmerging_what_peft_merged(tmp_path, tied):
    run = Run.of(tmp_path, llama(tie_word_embeddings=tied), ["q_proj", "embed_tokens"])
    merged = run.wrapped.merge_and_unload()
    merged.config.tie_word_embeddings = tied
    merged.save_pretrained(tmp_path / "by-peft")
    run.convert(run.step("unmerge_lora"), source=tmp_path / "by-peft")
    torch.testing.assert_close(read_model(run.output), read_model(run.base))


def test_unmerging_a_part_is_said(run):
    (warning,) = run.convert(run.step(), run.step("unmerge_lora", scale=0.25)).warnings
    assert "still in the model at scale 0.75" in warning


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"modules_to_save": ["lm_head"]}, "lm_head.weight"),
        ({"trainable_token_indices": [5]}, "embed_tokens.weight"),
    ],
)
def test_what_overwrites_the_base_cannot_be_unmerged(tmp_path, options, words):
    run = Run.of(tmp_path, llama(), **options)
    with refused("unsupported_feature", words):
        run.convert(run.step("unmerge_lora"))


def test_the_report_says_how_much_changed(run):
    details = run.convert().steps[0].details
    before, after = read_model(run.base), read_model(run.output)
    changes = {name: (after[name] - old).norm() for name, old in before.items() if not after[name].equal(old)}
    total = torch.stack(list(changes.values())).norm().item()
    size = torch.stack([before[name].norm() for name in changes]).norm().item()
    assert (details["tensors_changed"], details["ranks"], details["rounding_error"]) == (len(changes), [4], 0)
    assert (details["delta_norm"], details["relative_change"]) == pytest.approx((total, total / size), rel=0.01)
    assert details["most_changed"] == max(changes, key=lambda name: changes[name] / before[name].norm())
    assert plan({"source": run.base, "steps": [run.step()]}).steps[0].details["delta_norm"] == details["delta_norm"]


def test_sixteen_bits_are_rounded_once(run):
    hf.LlamaForCausalLM.from_pretrained(run.base, dtype=torch.bfloat16).save_pretrained(run.base)
    exact = load(run.base, [run.step()], dtype="float32")
    assert_identical(load(run.base, [run.step()]), {name: tensor.bfloat16() for name, tensor in exact.items()})


def test_a_change_that_rounding_loses_is_refused(run):
    faint = run.step(scale=1e-3)
    assert run.convert(faint).warnings == run.convert(dtype="bfloat16").warnings == []
    with refused("verification_failed", "Rounding to bfloat16 loses most"):
        run.convert(faint, dtype="bfloat16")
    (warning,) = run.convert(faint, {"op": "cast", "dtype": "bfloat16"}, allow="lost_in_rounding").warnings
    assert "Rounding to bfloat16 loses most" in warning


def test_an_untrained_adapter_is_warned_of(tmp_path):
    run = Run.of(tmp_path, llama(tie_word_embeddings=True), ["q_proj", "embed_tokens"])
    run.edit_tensors(lambda tensors: [tensor.zero_() for name, tensor in tensors.items() if "_B" in name])
    assert "changes nothing" in run.convert().warnings[0]
    assert_identical(read_model(run.output), read_model(run.base))


@pytest.mark.parametrize(
    ("values", "error", "code", "words"),
    [
        ({"r": 8}, "ambiguous_input", "other_rank", "another rank"),
        ({"target_modules": ["q_proj", "k_proj", "v_proj"]}, "incomplete_checkpoint", "partial_adapter", "k_proj"),
        ({"use_something_new": True}, "unsupported_feature", "unknown_lora_variant", "use_something_new"),
    ],
)
def test_a_config_that_disagrees_is_refused_unless_allowed(run, values, error, code, words):
    run.edit_config(**values)
    with refused(error, words, f"allow: [{code}]"):
        run.convert()
    (warning,) = run.check(allow=code).warnings
    assert words in warning


def test_alpha_overrides_the_config(run):
    run.edit_config(lora_alpha=1)
    assert "overrides" in run.check(run.step(alpha=12)).warnings[0]


def test_a_folder_may_have_any_name_but_two_hub_names_are_two_models(run, hub_model):
    run.edit_config(base_model_name_or_path="org/base-instruct")
    (warning,) = run.check().warnings
    assert "trained on org/base-instruct" in warning
    with refused("ambiguous_input", "org/base-instruct", "other_base"):
        run.convert(source=hub_model("distilbert/distilgpt2"))


@pytest.mark.parametrize("start", ["pissa", "olora"])
def test_a_scale_is_of_the_factors_alone_as_in_peft_with_a_warning(tmp_path, start):
    run = Run.of(tmp_path, llama(), init_lora_weights=start)
    with rescale_adapter_scale(run.wrapped, 0.25):
        want = run.wrapped.merge_and_unload().state_dict()
    with pytest.warns(UserWarning, match="scaled_start"):
        torch.testing.assert_close(load(run.base, [run.step(scale=0.25)]), want)


def test_pissa_does_not_take_its_start_from_an_earlier_merge(tmp_path):
    first = Run.of(tmp_path / "first", llama())
    second = Run.of(tmp_path / "second", llama(), init_lora_weights="pissa")
    with refused("ambiguous_input", "pissa", "q_proj", "dropped_training"):
        second.convert(first.step(), second.step())
    second.convert(second.step(), first.step())


def test_an_adapter_does_not_fit_weights_with_a_norm_folded_in(tmp_path):
    run = Run.of(tmp_path / "fed", llama())
    with refused("invalid_recipe", "q_proj", "fold_norm after"):
        run.convert({"op": "fold_norm"}, run.step())
    run.check(run.step(), {"op": "fold_norm"})
    other = Run.of(tmp_path / "not-fed", llama(), ["down_proj"])
    other.check({"op": "fold_norm"}, other.step())
