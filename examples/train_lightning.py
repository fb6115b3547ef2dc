"""Train a classifier with Lightning, on all GPUs or the CPU: python examples/train_lightning.py FOLDER"""

import lightning
import torch
from classifier import make_loaders, make_network, parse_options
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.nn import functional as F


class Classifier(lightning.LightningModule):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.network = make_network(classes)

    def training_step(self, batch: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        images, labels = batch
        loss = F.cross_entropy(self.network(images), labels)
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch: tuple[torch.Tensor, torch.Tensor]) -> None:
        images, labels = batch
        self.log("accuracy", (self.network(images).argmax(1) == labels).float().mean(), sync_dist=True)

    def on_train_epoch_end(self) -> None:
        loss, accuracy = (self.trainer.callback_metrics[name] for name in ("loss", "accuracy"))
        self.print(f"epoch {self.current_epoch}: loss {loss:.3f}, accuracy {accuracy:.0%}")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=2e-3)


options = parse_options(__doc__)
lightning.seed_everything(options.seed)
# The loaders find the process group and their GPU once Lightning has set those up. Its checkpoints hold the
# training loader's state.
train, val, classes = make_loaders(options)
trainer = lightning.Trainer(
    max_epochs=options.epochs,
    callbacks=ModelCheckpoint(options.out, "lightning", enable_version_counter=False),
    logger=False,
    enable_progress_bar=False,
)
checkpoint = options.out / "lightning.ckpt"
trainer.fit(Classifier(classes), train, val, ckpt_path=checkpoint if checkpoint.exists() else None)
