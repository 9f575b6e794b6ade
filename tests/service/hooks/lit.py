import lightning
import torch

from tests.service.hooks.kit import llama, record, rows

UNWRAP = [{"op": "strip_prefix", "prefix": "model."}]


class Learner(lightning.LightningModule):
    """Keeps its weights after each step, to compare the outputs with."""

    def __init__(self, folder, model=None):
        super().__init__()
        self.model, self.folder = model or llama(), folder

    def training_step(self, batch):
        return self.model(**batch).loss

    def on_train_batch_end(self, *_):
        if self.global_rank == 0:
            record(self.folder, self.global_step, self.model.state_dict())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(rows(), batch_size=2)


def fit(module, callbacks, checkpoint=None, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "max_steps": 3}
    lightning.Trainer(accelerator="cpu", callbacks=callbacks, **quiet | options).fit(module, ckpt_path=checkpoint)
    return module
