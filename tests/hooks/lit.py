import lightning
import torch

from tests.hooks.kit import llama, record, rows


class Learner(lightning.LightningModule):
    """Keeps its weights after each step, to compare the outputs with."""

    def __init__(self, folder):
        super().__init__()
        self.model, self.folder = llama(), folder

    def training_step(self, batch):
        return self.model(**batch).loss

    def on_train_batch_end(self, *_):
        if self.global_rank == 0:
            record(self.folder, self.global_step, self.model.state_dict())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(rows(), batch_size=2)
