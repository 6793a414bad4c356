"""One file per method. Every `Trainer` subclass in this folder is registered under its class name."""

from atprompt.engine import models
from atprompt.releases.models import read_release

models.foreign_readers.append(read_release)  # these trainers also open the checkpoints of their authors' code
