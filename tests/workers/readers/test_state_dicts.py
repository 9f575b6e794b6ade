import argparse

import pytest
import torch

from ckptforge_workers import load, plan
from tests.support.checks import assert_identical, refused, save_model
from tests.workers.readers.saving import save, weights


def _optimizer_state():
    layer = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(layer.parameters())
    layer(torch.ones(2)).sum().backward()
    optimizer.step()
    return optimizer.state_dict()


def test_training_state_is_not_mistaken_for_a_second_model(tmp_path):
    extras = {"optimizer": _optimizer_state(), "loss": torch.tensor(0.5), "rng": {"cpu": torch.get_rng_state()}}
    path = save(tmp_path / "last.pt", {"net": weights(), **extras})
    planned = plan({"source": path})
    assert planned.recipe["source"]["key"] == "net"
    assert any("loss" in warning for warning in planned.warnings)
    with pytest.warns(UserWarning, match="loss, rng"):
        assert_identical(load(path), weights())


def test_two_models_need_a_key(tmp_path):
    path = save(tmp_path / "last.pt", {"runs": [{"model": weights(1), "ema": weights(2)}]})
    with refused("ambiguous_input", "runs.0.model", "runs.0.ema", "`key`"):
        load(path)
    with refused("tensor_not_found", "'ema'", "runs.0.ema"):
        load({"uri": path, "key": "ema"})
    assert_identical(load({"uri": path, "key": "runs.0.ema"}), weights(2))


def test_state_dict_is_the_default_even_when_saved_twice(tmp_path):
    state = weights()
    path = save(tmp_path / "m.pt", {"best": state, "ema": weights(1), "state_dict": state})
    assert_identical(load(path), state)


def test_an_empty_state_dict_does_not_fall_back_on_other_tensors(tmp_path):
    path = save(tmp_path / "m.ckpt", {"state_dict": {}, "callbacks": {"best": {"score": torch.tensor(1.0)}}})
    with refused("incomplete_checkpoint", "state_dict"):
        load(path)


def test_nested_weights_get_dotted_names(tmp_path):
    table = torch.ones(2, 2)
    path = save(tmp_path / "m.pt", {"scale": table, "heads": [table * 2], "tower": {"weight": table * 3}})
    with refused("ambiguous_input", "top level", "tower"):
        load(path)
    assert_identical(load({"uri": path, "key": "."}), {"scale": table, "heads.0": table * 2, "tower.weight": table * 3})


def test_extra_state_is_left_out_with_a_warning(tmp_path):
    path = save(tmp_path / "m.pt", weights() | {"layer._extra_state": {"history": torch.ones(4)}})
    with pytest.warns(UserWarning, match="layer._extra_state"):
        assert_identical(load(path), weights())


def test_a_key_is_never_ignored(tmp_path):
    with refused("tensor_not_found", "'ema'"):
        load({"uri": save_model(tmp_path, weights()), "key": "ema"})


def test_a_lightning_checkpoint(tmp_path):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self, options):
            super().__init__()
            self.save_hyperparameters()
            self.net = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))

        def training_step(self, batch):
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    model = Model(argparse.Namespace(width=3))
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(default_root_dir=tmp_path, max_epochs=1, accelerator="cpu", **quiet)
    trainer.fit(model, torch.utils.data.DataLoader(torch.randn(4, 2), batch_size=2))
    assert_identical(load(tmp_path / "checkpoints"), model.state_dict())


@pytest.mark.parametrize(
    ("marks", "code"),
    [
        ({"ds_version": "1", "ds_config": {"zero_optimization": {"stage": 3}}}, "incomplete_checkpoint"),
        ({"ds_version": "1", "mp_world_size": 2}, "incomplete_checkpoint"),
        ({"ds_version": "1", "num_experts": [4]}, "incomplete_checkpoint"),
        ({"ds_config": {"zero_optimization": {"stage": 2}}, "frozen_param_shapes": None}, "incomplete_checkpoint"),
        ({"args": argparse.Namespace(tensor_model_parallel_size=2)}, "incomplete_checkpoint"),
    ],
)
def test_one_ranks_file_is_refused_under_any_name(tmp_path, marks, code):
    with refused(code, "one of several files"):
        load(save(tmp_path / "renamed.pt", {"module": weights(), **marks}))


def test_deepspeed_model_states_that_hold_the_whole_module(tmp_path):
    path = save(tmp_path / "mp_rank_00_model_states.pt", {"module": weights(), "ds_version": "1", "mp_world_size": 1})
    with pytest.warns(UserWarning, match="training precision"):
        assert_identical(load(path), weights())


@pytest.mark.parametrize("prompts", [[torch.ones(2, 3)], {0: torch.ones(2, 3)}])
def test_numbered_weights_beside_the_state_dict_are_pointed_out(prompts, tmp_path):
    with pytest.warns(UserWarning, match="prompts"):
        assert_identical(load(save(tmp_path / "m.pt", {"net": weights(), "prompts": prompts})), weights())


def test_load_refuses_stored_nan_unless_allowed(tmp_path):
    file = save(tmp_path / "m.pt", {"gain": torch.tensor([1, torch.nan])})
    with refused("non_finite", "gain"):
        load(file)
    with pytest.warns(UserWarning, match="non_finite: gain"):
        assert load(file, allow=["non_finite"])["gain"][1].isnan()
